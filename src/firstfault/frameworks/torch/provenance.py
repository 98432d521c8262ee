"""Which line created each parameter, and which last wrote to it outside an update."""

from __future__ import annotations

from types import FrameType
from typing import TYPE_CHECKING, NamedTuple

from torch import Tensor, nn

from firstfault.frameworks.torch.identity import IdentityMap
from firstfault.frameworks.torch.tape import Call
from firstfault.observations.common import Maker
from firstfault.watch import sites

if TYPE_CHECKING:
    from firstfault.frameworks.torch.recorder import Recorder


class Deed(NamedTuple):
    op: str
    site: sites.Site | None

    def maker(self) -> Maker:
        return Maker(self.op, sites.location_of(self.site))


class Provenance:
    def __init__(self) -> None:
        self._created: IdentityMap[dict[str, Deed]] = IdentityMap()
        self._written: IdentityMap[Deed] = IdentityMap()
        self.writes = 0

    def created(self, module: nn.Module, name: str, recorder: Recorder, frame: FrameType) -> None:
        if recorder.depth:
            return
        site, calls = sites.user_site(frame), recorder.tape.calls
        # The tensor that the parameter wraps was, as a rule, made a moment ago on the same line.
        recent = (call for call in calls[:-3:-1] if call.function.name != "detach")
        last = next(recent, None)
        same_line = last and last.site and site and last.site.line == site.line
        deeds = self._created.get(module) or self._created.put(module, {})
        deeds[name] = Deed(last.function.name if last and same_line else "", site)

    def written(self, parameter: Tensor, call: Call) -> None:
        self.writes += 1
        self._written.put(parameter, Deed(call.function.name, call.site))

    def creation(self, module: nn.Module | None, name: str) -> Maker | None:
        deed = (self._created.get(module) or {}).get(name)
        return deed.maker() if deed else None

    def last_write(self, parameter: Tensor) -> Maker | None:
        deed = self._written.get(parameter)
        return deed.maker() if deed else None

    def forget_tensors(self) -> None:
        self._written.clear()
