"""One-shot iterators over parameters, which are empty the second time that they are used."""

from __future__ import annotations

import types
from collections.abc import Iterator
from types import FrameType
from typing import Any

from firstfault.frameworks.torch.program.optimizers import Optimizers
from firstfault.observations.ineffective import UsedUp
from firstfault.watched import bytecode, sites


def describe(optimizers: Optimizers, iterator: object, frame: FrameType) -> UsedUp:
    histories = (history for _, history in optimizers.items() if history.used_up is iterator)
    consumer = next((history.created_at for history in histories), None)
    for caller, name, value in _variables(frame):
        if value is iterator:
            made_at = bytecode.last_assignment(caller, name)
            return UsedUp(name=name, made_at=made_at, consumed_at=sites.location_of(consumer))
    return UsedUp(name=None, consumed_at=sites.location_of(consumer))


def used_up_in(optimizers: Optimizers, frame: FrameType) -> Iterator[tuple[FrameType, str, object]]:
    """The user's variables that hold such an iterator with nothing left."""
    consumed = {id(history.used_up) for _, history in optimizers.items() if history.used_up}
    for caller, name, value in _variables(frame):
        is_finished = type(value) is types.GeneratorType and value.gi_frame is None
        if id(value) in consumed or (is_finished and "parameters" in value.__qualname__):
            yield caller, name, value


def _variables(frame: FrameType) -> Iterator[tuple[FrameType, str, Any]]:
    for caller in filter(sites.is_users, sites.frames_from(frame)):
        scope = sites.variables_of(caller)
        fields = getattr(scope.get("self"), "__dict__", {})
        for name, value in (*scope.items(), *fields.items(), *caller.f_globals.items()):
            yield caller, name, value
