"""What the auditor tells each check, and what checks share."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from torch import Tensor, nn

from firstfault.findings import Location
from firstfault.frameworks.torch.audit.scores import Score
from firstfault.frameworks.torch.base import values
from firstfault.frameworks.torch.program.optimizers import OptimizerHistory, Update
from firstfault.frameworks.torch.program.records import Program
from firstfault.frameworks.torch.record.tape import Call
from firstfault.frameworks.torch.replay.replayer import Replayer
from firstfault.frameworks.torch.trace.graph import Trace
from firstfault.training.audit_schedule import is_sampled, taking_turns
from firstfault.training.audits import Audits
from firstfault.watched import sites
from firstfault.watched.process import Shield

FREE_TRACES = 64
_TRACES_AFTER_A_CHANGE = 4
_MOST_PASSES = 32  # Of backward, per update.


@dataclass
class Step:
    """An audited update, just before it is made."""

    update: Update
    parameters: list[Tensor]
    norms: dict[int, float]  # Of the gradients that there are, by the parameter's id.
    passes: list[Call]  # Of backward, since the last update by any optimizer.
    reached: dict[int, Tensor] | None  # The leaves of those passes, if a trace saw them.

    @property
    def history(self) -> OptimizerHistory:
        return self.update.history

    @property
    def optimizer(self) -> Any:
        return self.update.optimizer

    @property
    def location(self) -> Location | None:
        return sites.location_of(self.update.site)

    @property
    def created_at(self) -> Location | None:
        return sites.location_of(self.history.created_at)


class Check:
    """Each event runs aside from the program. A check that raises is switched off."""

    rules: tuple[str, ...] = ()

    def __init__(self, audit: AuditContext) -> None:
        self.audit, self.run, self.program = audit, audit.run, audit.program

    def on_model_call(self, call: Call, module: nn.Module) -> None:
        """While an audit is due, or after `AuditContext.await_model_call`."""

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


class AuditContext(Audits[Check]):
    """What a check may ask of the audit, and say to it."""

    def __init__(self, replayer: Replayer, program: Program) -> None:
        super().__init__(replayer.run)
        self.replayer, self.program = replayer, program
        self._recorders, self.recorder = replayer.recorders, replayer.recorders.main
        self.shield = Shield(lambda error: self.give_up(error, self._checks))
        self.last_backward: sites.Site | None = None
        self.last_clearing: sites.Site | None = None
        self.is_due = True
        self.is_finishing = False
        self.follows_leak = False  # Its figures are still to come, so every audit needs a trace.
        self._passes: list[Call] = []
        self._traces_left = _TRACES_AFTER_A_CHANGE
        self._asks, self._asked_at = 0, -1

    @property
    def has_unseen_passes(self) -> bool:
        return len(self._passes) > _MOST_PASSES

    @property
    def _optimizers(self) -> int:
        return taking_turns(len(self.program.optimizers))

    def changed(self, *, is_new_run: bool = False) -> None:
        """There is a new optimizer, new weights or the like: audit the next updates."""
        if self._checks and self.schedule.changed(self._optimizers, is_new_run=is_new_run):
            self.is_due = True
            self.await_model_call()
            self._traces_left = _TRACES_AFTER_A_CHANGE * self._optimizers
            if is_new_run:
                self._met.clear()
                self._each(lambda check: check.on_new_run())

    def look_again(self) -> None:
        """A suspicion wants another trace. One that never settles gets them ever more rarely."""
        if self._asked_at != self.schedule.updates:
            self._asked_at, self._asks = self.schedule.updates, self._asks + 1
            if is_sampled(self._asks, FREE_TRACES):
                self.schedule.stay()
                self.is_due = True
                self.await_model_call()
                self._traces_left = max(self._traces_left, self._optimizers)

    def await_model_call(self) -> None:
        self._want_calls(bool(self._checks))

    def _want_calls(self, wants: bool) -> None:
        """To hear of every model call, and not only of new kinds."""
        self._wants_calls = wants
        self._recorders.want_calls(self, wants)

    def _each(self, event: Callable[[Check], None], chosen: Sequence[Check] | None = None) -> None:
        if self._checks and self.run.active:
            with self.run.process.shield, self._recorders.unseen():
                super()._each(event, chosen)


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


def gradient_norms(parameters: list[Tensor]) -> dict[int, float]:
    """In one wait for the device."""
    readable = [p for p in parameters if p.grad is not None and values.floats(p.grad) is not None]
    norms = values.start_norms(p.grad for p in readable if p.grad is not None)
    return dict(zip(map(id, readable), values.read(norms), strict=True))
