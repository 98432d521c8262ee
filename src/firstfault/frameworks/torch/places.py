"""Where in the program an operation ran."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from torch import nn

from firstfault.frameworks.torch.names import Names
from firstfault.observations.common import Maker
from firstfault.watch import sites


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
