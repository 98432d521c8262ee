"""What the auditor tells each check, and what checks share."""

from __future__ import annotations

import sys
from collections import Counter
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from torch import Tensor, nn

from firstfault.findings import Location
from firstfault.frameworks.torch import values
from firstfault.frameworks.torch.ledger import Ledger, Update
from firstfault.frameworks.torch.tape import Call
from firstfault.watched import sites

if TYPE_CHECKING:
    from firstfault.frameworks.torch.audit.auditor import Auditor
    from firstfault.frameworks.torch.audit.scores import Score
    from firstfault.frameworks.torch.names import Names
    from firstfault.frameworks.torch.trace.graph import Trace


@dataclass
class Step:
    """An audited update, just before it is made."""

    update: Update
    parameters: list[Tensor]
    norms: dict[int, float]  # Of the gradients that there are, by the parameter's id.
    passes: list[Call]  # Of backward, since the last update by any optimizer.
    reached: dict[int, Tensor] | None  # The leaves of those passes, if a trace saw them.

    @property
    def ledger(self) -> Ledger:
        return self.update.ledger

    @property
    def optimizer(self) -> Any:
        return self.update.optimizer

    @property
    def location(self) -> Location | None:
        return sites.location_of(self.update.site)

    @property
    def created_at(self) -> Location | None:
        return sites.location_of(self.ledger.created_at)


class Check:
    """Each event runs aside from the program. A check that raises is switched off."""

    rules: tuple[str, ...] = ()

    def __init__(self, auditor: Auditor) -> None:
        self.auditor = auditor
        self.watcher = auditor.watcher

    def on_model_call(self, call: Call, module: nn.Module) -> None:
        """While an audit is due, or after `Auditor.await_model_call`."""

    def on_score(self, trace: Trace, score: Score) -> None:
        """As soon as the outermost call that computed it has returned."""

    def before_backward(self, call: Call) -> None: ...

    def after_backward(self, call: Call) -> None: ...

    def before_update(self, step: Step) -> None: ...

    def after_update(self, update: Update) -> None: ...

    def on_trace(self, trace: Trace, step: Step | None) -> None:
        """A trace has ended: at an update, or in an evaluation."""

    def on_new_run(self) -> None:
        """There is a new optimizer, and the same lines may now run another model."""

    def on_rest(self) -> None:
        """An audit is over, and nothing is seen until the next."""

    def finish(self) -> None:
        """The program has come to its end without an exception."""

    def forget_tensors(self) -> None: ...


class Streaks:
    """How many times in a row something was seen."""

    def __init__(self) -> None:
        self._counts: Counter[object] = Counter()

    def count(self, key: object, seen: bool = True) -> int:
        if seen:
            self._counts[key] += 1
        else:
            self._counts.pop(key, None)
        return self._counts[key]

    def clear(self) -> None:
        self._counts.clear()


def find_names() -> Names:
    """Walks the heap, so call it only for a finding."""
    from firstfault.frameworks.torch.names import Names

    return Names(sites.frames_from(sys._getframe()))


def labels(names: Names, parameters: list[Tensor]) -> tuple[str, ...]:
    return tuple(names.label(p) or f"a tensor of shape {list(p.shape)}" for p in parameters)


def gradient_norms(parameters: list[Tensor]) -> dict[int, float]:
    """In one wait for the device."""
    readable = [p for p in parameters if p.grad is not None and values.floats(p.grad) is not None]
    norms = values.start_norms(p.grad for p in readable if p.grad is not None)
    return dict(zip(map(id, readable), values.read(norms), strict=True))
