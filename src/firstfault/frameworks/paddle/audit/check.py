"""What the auditor tells each check, and what checks share."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from contextlib import ExitStack
from typing import Any

from paddle import Tensor

from firstfault.frameworks.paddle.base import private
from firstfault.frameworks.paddle.base.names import Names
from firstfault.frameworks.paddle.program.optimizers import Update
from firstfault.frameworks.paddle.program.records import Program
from firstfault.frameworks.paddle.record.recorder import Recorder
from firstfault.frameworks.paddle.record.tape import Call
from firstfault.observations.dialect import PADDLE
from firstfault.training import audits
from firstfault.training.run import Run

Listening = tuple[Any, str, Callable[[Any, Any, Any], None]]
Heard = list[tuple[Any, Any]]  # The arguments and the result of each call.
Step = audits.Step[Update]


class Check(audits.Check[Update]):
    audit: AuditContext

    def __init__(self, audit: AuditContext) -> None:
        super().__init__(audit)
        self.program = audit.program

    def listeners(self) -> Iterable[Listening]:
        return ()

    def on_optimizer(self, optimizer: Any) -> None: ...

    def before_subtraction(self, call: Call, args: Any) -> None: ...


class AuditContext(audits.Audits[Check]):
    """What a check may ask of the audit, and say to it."""

    _listening: ExitStack  # Ends with the update that is being audited.

    def __init__(self, run: Run, recorder: Recorder, program: Program) -> None:
        framework = audits.Framework(
            PADDLE, program.optimizers, private.parameters, private.rate, _labels
        )
        super().__init__(run, framework)
        self.recorder, self.program = recorder, program

    def held(self) -> list[Tensor]:
        """By any optimizer."""
        return [p for one, _ in self.program.optimizers.items() for p in private.parameters(one)]

    def used(self) -> list[Tensor]:
        """The parameters that this step has computed with."""
        return [slot.pinned for slot in self.recorder.tape.now.slots.values() if slot.is_parameter]

    def overhear(self, owner: Any, name: str) -> Heard:
        """Take down the calls of one object's function until this update ends."""
        function = getattr(owner, name)
        state = vars(owner)
        heard = Heard()

        def overheard(*args: Any, **kwargs: Any) -> Any:
            result = function(*args, **kwargs)
            heard.append((args, result))
            return result

        if name in state:
            self._listening.callback(state.update, {name: function})
        else:
            self._listening.callback(state.pop, name)
        state[name] = overheard
        return heard


def _labels(parameters: list[Tensor]) -> tuple[str, ...]:
    return Names().labels(parameters)
