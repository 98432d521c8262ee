"""In which module an operation runs, and which of the user's lines built it and set its mode."""

from __future__ import annotations

import sys
from types import FrameType
from typing import Any

from torch import nn

from firstfault.frameworks.torch.base import private, settings, structure
from firstfault.training import describing
from firstfault.training.diffing.log import users_lines
from firstfault.training.diffing.statements import Statements
from firstfault.watched import sites
from firstfault.watched.identity import IdentityMap

Origin = dict[str, Any]  # The user's lines, and the statement that was running.


class Modules:
    def __init__(self, statements: Statements) -> None:
        self._statements = statements
        self.made: IdentityMap[Origin] = IdentityMap()  # Of loaders and optimizers too.
        self.switched: IdentityMap[Origin] = IdentityMap()
        self.loader: dict[str, Any] | None = None  # While one chooses its samples.
        self._names: IdentityMap[str] = IdentityMap()  # Of parameters too.

    def here(self) -> Origin:
        return {"at": users_lines(sys._getframe()), "statement": self._statements.current}

    def name_of(self, thing: object) -> str | None:
        return self._names.get(thing)

    def context(self, frame: FrameType) -> dict[str, Any]:
        """For the record of an operation that this frame has called."""
        calls, library, via, is_inside_users = list[nn.Module](), None, None, False
        is_own = False
        for each in sites.frames_from(frame):
            code = each.f_code
            if code is private.CALL_CODE:
                calls.append(each.f_locals["self"])
            elif is_inside_users:
                continue
            elif (owner := sites.owner(code.co_filename)) == sites.USER:
                is_inside_users, is_own = True, not calls
            elif owner == sites.LIBRARY and library is None:
                library = sites.library_line(code.co_filename, each.f_lineno)
            elif not code.co_filename.startswith(sites.OURS):
                via = code.co_name
        found: dict[str, Any] = {"origin": self.here(), "library": library}
        if not calls:
            return {**found, "via": via, "loader": self.loader}
        if self._names.get(calls[0]) is None:
            self._learn_names(calls[-1])
        module = calls[0]
        found["module"] = {
            "name": self._names.get(module),
            "class": type(module).__name__,
            "settings": describing.settings_in(vars(module), words=True),
            "defaults": settings.defaults_of(type(module)),
            "made": self.made.get(module),
            "switched": self.switched.get(module),
            "is_users": is_own,
        }
        return found

    def _learn_names(self, root: nn.Module) -> None:
        for name, module in structure.named_modules(root, names_wrappers=False):
            self._names.put(module, name)
            for own, parameter in structure.own_parameters(module).items():
                self._names.put(parameter, f"{name}.{own}".lstrip("."))
