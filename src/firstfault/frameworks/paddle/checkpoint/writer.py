"""What a Paddle training holds."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from firstfault.frameworks.paddle.base import private
from firstfault.frameworks.paddle.checkpoint.state import FRAMEWORK
from firstfault.frameworks.paddle.program.records import Program
from firstfault.frameworks.paddle.record.recorder import Recorder
from firstfault.training.run import Run
from firstfault.training.state.inventory import Training
from firstfault.training.state.writer import Writer


class PaddleWriter(Writer):
    def __init__(self, run: Run, recorder: Recorder, program: Program) -> None:
        super().__init__(FRAMEWORK)
        self._run, self._recorder, self._program = run, recorder, program

    def training(self) -> Training:
        layers = {id(call.layer): call.layer for call in self._recorder.tape.calls}
        called = [list(call.outwards())[-1].layer for call in layers.values() if call]
        return Training(self.optimizers(), self._run.latest, [], called)

    def optimizers(self) -> list[tuple[Any, Any]]:
        return list(self._program.optimizers.items())

    @contextmanager
    def unrecorded(self) -> Iterator[None]:
        with self._recorder.unrecorded(), private.dynamic_mode():
            yield
