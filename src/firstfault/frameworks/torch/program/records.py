"""All that is known of what the program owns. A diagnosis or an audit reads these."""

from __future__ import annotations

from dataclasses import dataclass

from firstfault.frameworks.torch.program.inheritance import Inheritance
from firstfault.frameworks.torch.program.loaders import Loaders
from firstfault.frameworks.torch.program.optimizers import Optimizers
from firstfault.frameworks.torch.program.parameters import Parameters
from firstfault.frameworks.torch.program.set_up import SetUp
from firstfault.watched.numpy_errors import ShownWarnings


@dataclass(frozen=True)
class Program:
    parameters: Parameters
    optimizers: Optimizers
    loaders: Loaders
    inheritance: Inheritance
    set_up: SetUp
    numpy_warnings: ShownWarnings

    def forget_tensors(self) -> None:
        self.parameters.forget_tensors()
        self.optimizers.forget_tensors()
        self.inheritance.forget_tensors()
        self.loaders.batches.clear()
