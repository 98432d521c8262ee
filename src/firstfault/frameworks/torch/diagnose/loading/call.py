"""The program's call that loaded a state, and the lines that lead to it."""

from __future__ import annotations

import ast
import re
from collections.abc import Sequence
from dataclasses import replace
from itertools import takewhile
from types import FrameType
from typing import Any

from torch import nn

from firstfault.findings import Location
from firstfault.frameworks.torch.base import private
from firstfault.frameworks.torch.base.names import Names
from firstfault.frameworks.torch.diagnose import sizes
from firstfault.frameworks.torch.diagnose.loading import state_keys
from firstfault.frameworks.torch.diagnose.loading.state_keys import Shapes
from firstfault.frameworks.torch.diagnose.loading.states import shapes_of
from firstfault.frameworks.torch.program.records import Program
from firstfault.frameworks.torch.replay.replayer import Replayer
from firstfault.observations.loading import (
    Cure,
    Load,
)
from firstfault.watched import expressions, sites
from firstfault.watched.origins import Origins, Spot, argument_of
from firstfault.watched.source_file import name_of

LOAD = "load_state_dict"


class LoadCall:
    def __init__(self, replayer: Replayer, program: Program, entries: list[Any]) -> None:
        self.replayer, self.parameters = replayer, program.parameters
        self.frames: list[FrameType] = [entry.tb_frame for entry in entries]
        self.origins = origins = Origins(self.frames)
        entry = next((entry for entry in entries if sites.is_users(entry.tb_frame)), None)
        site = entry and sites.site_at(entry.tb_frame.f_code, entry.tb_lasti, entry.tb_lineno)
        self.call = origins.call_at(site, LOAD) if site else None
        self.location = sites.location_of(site)
        # A library between the two may have changed the state on its way.
        inner = takewhile(lambda frame: not sites.is_users(frame), self.frames)
        is_direct = all(sites.owner(f.f_code.co_filename) != sites.LIBRARY for f in inner)
        is_direct = is_direct and getattr(self.call and self.call.node.func, "attr", None) == LOAD
        self.given = (
            argument_of(self.call, ["state_dict"], "state_dict")
            if self.call and is_direct
            else None
        )

    def load(self, target: Any) -> Load:
        built = self.building(target)
        return Load(
            step=self.replayer.run.step,
            function=(self.call and name_of(self.call.node)) or LOAD,
            target=type(target).__name__,
            given=self.given.link().text if self.given else None,
            loaded_at=self.location,
            saved_at=self._saving(),
            built_at=built.location() if built else None,
        )

    def building(self, target: Any) -> Spot | None:
        """The call that made it, or else the last assignment to the variable that holds it."""
        if isinstance(target, nn.Module):
            model = private.innermost(target)
            calls = self.creating(model)
            if own := [call for call in calls if name_of(call.node) == type(model).__name__]:
                return own[-1]
        owner = getattr(self.call.node.func, "value", None) if self.call and self.given else None
        trail = self.back(Spot(self.call.file, owner)) if self.call and owner else []
        return trail[-1] if len(trail) > 1 else None

    def back(self, spot: Spot) -> list[Spot]:
        return self.origins.trail(spot, lambda node, _: expressions.root_of(node) and node)

    def _saving(self) -> Location | None:
        """The only `torch.save`, or the only one to the path that is loaded."""
        saves = [call for call in self.origins.calls("save") if len(call.node.args) == 2]
        saves = [call for call in saves if ast.unparse(call.node.func) == "torch.save"]
        nodes = (
            n for spot in (self.back(self.given) if self.given else ()) for n in ast.walk(spot.node)
        )
        loads = [n for n in nodes if isinstance(n, ast.Call) and name_of(n) == "load" and n.args]
        paths = {ast.unparse(load.args[0]) for load in loads}
        same = [call for call in saves if ast.unparse(call.node.args[1]) in paths] or saves
        return same[0].location() if len(same) == 1 else None

    def changed(
        self, load: Load, *calls: str, layer: str | None = None, but: Sequence[Spot] = ()
    ) -> Load:
        """With the first such call, or the first line outside a class that replaces this layer."""
        found = self.origins.calls(*calls)
        for spot in self.origins.everywhere(ast.Assign) if layer else ():
            target = spot.node.targets[0]
            if (
                ast.unparse(target).partition(".")[2] == layer
                and expressions.root_of(target) != "self"
            ):
                found.append(Spot(spot.file, spot.node.value, ast.unparse(target)))
        lines = [spot.location() for spot in but]
        change = next((spot for spot in found if spot.location() not in lines), None)
        return replace(load, change=change.link() if change else None)

    def cure(self, template: str, fits: bool) -> Cure:
        given, call = self.given, self.call
        source = given and self.origins.sources.file(given.file)
        if not (given and call and source):
            return Cure(
                expression=template.replace("STATE", "state").replace("MODEL", "model"), fits=fits
            )
        texts = {"STATE": source.atom(given.node), "MODEL": source.atom(call.node.func.value)}
        text = re.sub("STATE|MODEL", lambda match: texts[match[0]], template)
        edits = (source.replacing([source.change(given.node, text)]),) if fits else ()
        return Cure(expression=text, fits=fits, edits=edits)

    def creating(self, module: nn.Module) -> list[Spot]:
        return sizes.creating_calls(self.origins, self.parameters, module)

    def fitting(self, saved: Shapes) -> str | None:
        """Another of the program's models, whose keys and shapes these are."""
        names = Names(self.frames)
        for other in names.roots():
            if (name := names.variable(other)) and state_keys.fits(saved, shapes_of(other)):
                return f"`{name}` (a `{type(other).__name__}`)"
        return None
