"""Where in the program an operation ran."""

from __future__ import annotations

import sys
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from torch import nn

from firstfault.frameworks.torch.base import private
from firstfault.frameworks.torch.base.names import Names
from firstfault.observations.common import Maker
from firstfault.observations.nonfinite import Waypoint
from firstfault.watched import sites

_MOST_LINES = 3  # A line and two of its callers: as many as a finding shows.


@dataclass(frozen=True, slots=True)
class Place:
    op: str
    lines: tuple[sites.Site, ...]  # The user's, innermost first.
    module: nn.Module | None = None
    call: int = 1
    library: sites.Site | None = None
    backward: bool = False
    hand_written: bool = False

    def maker(self) -> Maker:
        return Maker(self.op, self.lines[0].location() if self.lines else None)

    def waypoint(self, names: Names) -> Waypoint:
        module = None if self.module is None else names.module(self.module)
        return Waypoint(
            op=self.op, module=module, location=self.maker().location, backward=self.backward
        )

    def is_like(self, other: Place) -> bool:
        """In the same module or, outside any, on the same line; and in the same pass."""
        if self.backward != other.backward or self.module is not other.module:
            return False
        lines = [place.lines[0].line if place.lines else None for place in (self, other)]
        return self.module is not None or lines[0] == lines[1]

    def describe(self, names: Names) -> dict[str, Any]:
        locations = list(dict.fromkeys(site.location() for site in self.lines))
        library = self.library
        return {
            "op": self.op,
            "module": None if self.module is None else names.module(self.module),
            "location": locations[0] if locations else None,
            "callers": tuple(locations[1:]),
            "library_line": library and sites.library_line(library.code.co_filename, library.line),
        }


def invoke(
    callee: Callable[..., Any],
    args: Any,
    kwargs: Any,
    site: sites.Site | None = None,
    library: sites.Site | None = None,
) -> Any:
    """A replay calls through this, which marks where its stack ends and the live one begins.

    `site` and `library`, the lines that made the call at first, are for whoever walks the stack.
    """
    return callee(*args, **kwargs)


def running_lines() -> tuple[list[sites.Site], sites.Site | None]:
    """The user's lines, and the library's line if that lies further in."""
    lines: list[sites.Site] = []
    library = None
    for frame in sites.frames_from(sys._getframe(2)):
        code = frame.f_code
        if code is invoke.__code__ or code is private.ENGINE_CODE or len(lines) == _MOST_LINES:
            break
        owner = sites.owner(code.co_filename)
        if owner != sites.PLUMBING and not sites.is_relay(code):
            if owner == sites.USER:
                lines.append(sites.site_of(frame))
            elif not lines and library is None:
                library = sites.site_of(frame)
    return lines, library
