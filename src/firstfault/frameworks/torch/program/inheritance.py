"""Which NaNs only repeat those of a ruined model, or others that are accounted for."""

from __future__ import annotations

from collections import deque
from collections.abc import Iterable, Iterator, Sequence

from torch import Tensor, nn

from firstfault.frameworks.torch.base import private, values
from firstfault.frameworks.torch.base.encoding import Ref, Weak, modules_in
from firstfault.frameworks.torch.base.operations import Kind
from firstfault.frameworks.torch.base.structure import modules_of, own_parameters
from firstfault.frameworks.torch.program.parameters import Parameters
from firstfault.frameworks.torch.record.tape import Call, Tape, dependencies
from firstfault.training.ruins import Ruins

_RECENT_VALUES = 256  # A step has fewer live results than this between its modules.


class Inheritance:
    def __init__(self, ruins: Ruins, parameters: Parameters) -> None:
        self._ruins, self._parameters = ruins, parameters
        self._accounted: deque[Ref] = deque(maxlen=_RECENT_VALUES)

    def forget_tensors(self) -> None:
        self._accounted.clear()

    def account_for(self, values: Iterable[Ref]) -> None:
        """Their cause has been looked for."""
        self._accounted.extend(values)

    def is_accounted(self, calls: list[Call]) -> bool:
        accounted = set(map(id, self._accounted))
        return any(id(ref) in accounted for call in calls for ref in (*call.inputs, *call.outputs))

    def follows_ruin(self, tape: Tape, results: Sequence[Ref] = ()) -> bool:
        """Of these results or, with none, of this step's gradients."""
        if not self._ruins.ever:
            return False
        roots = [] if results else tape.of_kind(Kind.BACKWARD) or tape.calls[-1:]
        return self.is_in(dependencies(tape.everything(), roots, results))

    def is_in(self, calls: Iterable[Call]) -> bool:
        """Whether these calls use ruined weights, or a copy of some, or no weights that we see."""
        if not self._ruins.ever:
            return False
        has_weights = False
        with private.without_torch_function():
            for call in calls:
                if any(type(arg) is Weak and arg.ref() is None for arg in call.args[:1]):
                    return True
                for module, name, weight in _weights_of(call):
                    has_weights = True
                    if self._is_ruined(module, name, weight):
                        return True
        return not has_weights

    def _is_ruined(self, module: nn.Module | None, name: str, weight: Tensor) -> bool:
        creation = self._parameters.creating(module, name)
        is_own = creation and not self._parameters.learnt.get(weight)
        return self._ruins.includes(weight, creation.time if creation and is_own else None)


def _weights_of(call: Call) -> Iterator[tuple[nn.Module | None, str, Tensor]]:
    for ref in call.inputs:
        if (tensor := ref()) is not None and values.is_trained_leaf(tensor):
            yield None, "", tensor
    for root in modules_in(call.args):
        for module in modules_of(root):
            for name, weight in own_parameters(module).items():
                yield module, name, weight
