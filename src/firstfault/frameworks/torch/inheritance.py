"""Which NaNs only repeat those of a ruined model, and which optimizers start a new trial."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence

from torch import Tensor, nn

from firstfault.frameworks.torch import private, values
from firstfault.frameworks.torch.encoding import Ref, Weak, modules_in
from firstfault.frameworks.torch.functions import Kind
from firstfault.frameworks.torch.provenance import INITIALISER, Provenance
from firstfault.frameworks.torch.structure import modules_of, own_parameters
from firstfault.frameworks.torch.tape import Call, Tape, dependencies
from firstfault.watched.identity import IdentityMap
from firstfault.watched.ruins import Ruins


class Inheritance:
    def __init__(self, ruins: Ruins, provenance: Provenance) -> None:
        self._ruins, self._provenance = ruins, provenance
        self._trained_since: IdentityMap[int] = IdentityMap()
        self.ruined_at = 0  # On the clock of `Provenance`.

    def forget_tensors(self) -> None:
        self._trained_since.clear()

    def carries_on(self, parameters: list[Tensor], now: int) -> bool:
        """Whether a new optimizer takes over weights as another has left them."""
        taken_over = False
        for parameter in parameters:
            since, write = self._trained_since.get(parameter), self._provenance.writing(parameter)
            is_set = write and (write.op in ("copy_", "data") or INITIALISER.fullmatch(write.op))
            taken_over |= since is not None and not (write and is_set and write.time > since)
            self._trained_since.put(parameter, now)
        return taken_over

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
        kinds = values.kinds_in(weight)
        if not kinds or self._ruins.holds(weight):
            return bool(kinds)
        birth = self._provenance.birth(module, name)
        is_own = birth and birth.time > self.ruined_at and not self._provenance.learnt.get(weight)
        return values.NAN in kinds and not is_own


def _weights_of(call: Call) -> Iterator[tuple[nn.Module | None, str, Tensor]]:
    for ref in call.inputs:
        if (tensor := ref()) is not None and values.is_trained_leaf(tensor):
            yield None, "", tensor
    for root in modules_in(call.args):
        for module in modules_of(root):
            for name, weight in own_parameters(module).items():
                yield module, name, weight
