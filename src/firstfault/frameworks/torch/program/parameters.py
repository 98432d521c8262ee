"""Which line created each parameter, and which last wrote to it outside an update."""

from __future__ import annotations

import sys
from types import FrameType
from typing import NamedTuple

from torch import Tensor, nn

from firstfault.frameworks.torch.base.operations import Ops
from firstfault.frameworks.torch.record.recorder import Recorder
from firstfault.frameworks.torch.record.tape import Call
from firstfault.observations.common import Maker
from firstfault.watched import sites
from firstfault.watched.identity import IdentityMap


class Touch(NamedTuple):
    """The creation of a parameter, or a write to it."""

    op: str
    site: sites.Site | None
    time: int
    caller: sites.Site | None = None  # The user's next line out.

    def maker(self) -> Maker:
        return Maker(self.op, sites.location_of(self.site))


class Parameters:
    def __init__(self) -> None:
        self._created: IdentityMap[dict[str, Touch]] = IdentityMap()
        self._written: IdentityMap[Touch] = IdentityMap()
        self._unfrozen: IdentityMap[Touch] = IdentityMap()
        self.learnt: IdentityMap[bool] = IdentityMap()  # Loaded, or updated by an optimizer.
        self.writes = 0
        self._time = 0

    def tick(self) -> int:
        self._time += 1
        return self._time

    def created(self, module: nn.Module, name: str, recorder: Recorder, frame: FrameType) -> None:
        if recorder.is_replaying:
            return
        site, calls = sites.user_site(frame), recorder.tape.calls
        # The tensor that the parameter wraps was, as a rule, made a moment ago on the same line.
        recent = (call for call in calls[:-3:-1] if call.function.name != "detach")
        last = next(recent, None)
        same_line = last and last.site and site and last.site.line == site.line
        touches = self._created.get(module) or self._created.put(module, {})
        touches[name] = Touch(last.function.name if last and same_line else "", site, self.tick())

    def on_write(self, recorder: Recorder, call: Call, written: list[Tensor], _: object) -> None:
        for parameter in written:
            self._note_write(parameter, call)

    def _note_write(self, parameter: Tensor, call: Call) -> None:
        self.writes += 1
        name, caller = call.function.name, None
        if self.learnt.get(parameter) and name in Ops.INITIALISER:
            lines = (
                sites.site_of(f) for f in sites.frames_from(sys._getframe()) if sites.is_users(f)
            )
            caller = next((site for site in lines if site is not call.site), None)
        self._written.put(parameter, Touch(name, call.site, self.tick(), caller))
        if name == "copy_":
            self.learnt.put(parameter, True)

    def on_unfreezing(self, call: Call, parameter: Tensor) -> None:
        self._unfrozen.put(parameter, Touch(call.function.name, call.site, self.tick()))

    def unfreezing(self, parameter: Tensor) -> Touch | None:
        return self._unfrozen.get(parameter)

    def creating(self, module: nn.Module | None, name: str) -> Touch | None:
        return (self._created.get(module) or {}).get(name)

    def writing(self, parameter: Tensor) -> Touch | None:
        return self._written.get(parameter)

    def was_initialised(self, parameter: Tensor) -> bool:
        touch = self._written.get(parameter)
        return bool(touch and touch.op in Ops.INITIALISER)

    def was_set_since(self, parameter: Tensor, time: int) -> bool:
        write = self._written.get(parameter)
        is_set = write and (write.op in ("copy_", "data") or self.was_initialised(parameter))
        return bool(write and is_set and write.time > time)

    def creation(self, module: nn.Module | None, name: str) -> Maker | None:
        touch = self.creating(module, name)
        return touch.maker() if touch else None

    def last_write(self, parameter: Tensor) -> Maker | None:
        touch = self._written.get(parameter)
        return touch.maker() if touch else None

    def forget_tensors(self) -> None:
        self._written.clear()
        self._unfrozen.clear()
        self.learnt.clear()
