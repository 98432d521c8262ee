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
        calls, found = list[nn.Module](), dict[str, Any](origin=self.here())
        is_outside = is_own = False  # Whether the walk has left PyTorch; and for the user's layer.
        for each in sites.frames_from(frame):
            code, owner = each.f_code, sites.owner(each.f_code.co_filename)
            if code is private.CALL_CODE:
                calls.append(each.f_locals["self"])
            elif owner == sites.PLUMBING:
                is_in_place = code.co_name[-1] == "_" != code.co_name[0]  # As `xavier_normal_`.
                found |= {"via": code.co_name} if is_in_place and not is_outside else {}
            else:
                if owner == sites.LIBRARY and not is_outside:
                    line = sites.library_line(code.co_filename, each.f_lineno)
                    found |= {"library": line, "function": code.co_name}
                is_outside, is_own = True, is_own or (owner == sites.USER and not calls)
        if not calls:
            return {**found, "loader": self.loader}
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
