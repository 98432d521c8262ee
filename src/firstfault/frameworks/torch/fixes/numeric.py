"""Fixes for a non-finite value, in PyTorch's terms and the user's names."""

from __future__ import annotations

import ast
from contextlib import suppress
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from firstfault import api
from firstfault.findings import Edit
from firstfault.frameworks.torch.base import private, values
from firstfault.frameworks.torch.base.names import Named, Names
from firstfault.frameworks.torch.base.operations import Kind, classify
from firstfault.frameworks.torch.base.places import Place
from firstfault.frameworks.torch.fixes import pasting
from firstfault.frameworks.torch.fixes.changes import Address, Fill, OnModule
from firstfault.frameworks.torch.fixes.rewriting import Rewrite, Seen
from firstfault.frameworks.torch.program.parameters import Parameters
from firstfault.frameworks.torch.replay.growth import Amplifier
from firstfault.observations import candidates
from firstfault.observations.candidates import CandidateFix, ClipError
from firstfault.observations.dialect import TORCH
from firstfault.training import rewrites
from firstfault.training.pasting import Assignment, edits_or_none, source_at
from firstfault.training.rewrites import SAFE_MEAN, Key
from firstfault.training.trials import PreparedFix
from firstfault.watched.source_file import Unpastable, literal, name_of

_HALVES = (torch.float16, torch.bfloat16)


class Expression(rewrites.Expression):
    """It learns its operands from a replay with its `probe`."""

    dialect = TORCH

    def __init__(self, place: Place, op: str, names: Names) -> None:
        super().__init__(place.lines[0].span(), op)
        self._place = place
        self._names = names
        self.probe = Rewrite(self.span, op, seen=[])

    @classmethod
    def at(cls, place: Place, op: str, names: Names) -> Expression | None:
        """None inside a library, which is not the user's to change."""
        return cls(place, op, names) if place.lines and not place.library else None

    @property
    def seen(self) -> Seen | None:
        return self.probe.seen[0] if self.probe.seen else None

    def operand(self, key: Key) -> Any:
        return self.seen and self.seen.get(key)

    def is_count(self, operand: Any) -> bool:
        if not isinstance(operand, Tensor):
            return False
        return not (operand.is_floating_point() or operand.is_complex() or (operand < 0).any())

    def rewritten(self, summary: str, **changes: Any) -> PreparedFix | None:
        seen, rewrite = self.seen, replace(self.probe, seen=None, **changes)
        if seen is None or any(seen.get(key) is None for key in rewrite.operands):
            return None
        if classify(seen.function).kind is Kind.WRITE and 0 in rewrite.operands:
            return None  # It would write to a copy.
        edits = edits_or_none(pasting.of_rewrite, rewrite, seen, self._place, self._names)
        if not edits and pasting.is_in_library(rewrite, self._place, self._names):
            return None
        return self.as_fix(summary, rewrite, edits)

    def fixed_by(self, candidate: CandidateFix) -> PreparedFix | None:
        match candidate:
            case candidates.PassArgument(name, value):
                summary = f"pass `{name}={value}` to `{self.op}`"
                return self.rewritten(summary, keywords={name: value})
            case candidates.AverageSafely(ignored) if self.seen:
                return self._averaged(self.seen, ignored)
            case candidates.UnmaskEmptyRows():
                template = "{0}.masked_fill({0}.bool().all(-1, keepdim=True), 0)"
                summary = "leave a sequence that is all padding unmasked"
                return self.rewritten(summary, operands={"key_padding_mask": template})
            case candidates.SpreadDiagonal(gap):
                step = literal(gap)
                ramp = f"{{0}}.new_full({{0}}.shape[-1:], {step}).cumsum(0).diag()"
                summary = f"part repeated values by adding steps of {step} along the diagonal"
                return self.rewritten(summary, operands={0: f"({{0}} + {ramp})"})
            case candidates.WidenOperation(dtype) if self.seen:
                return self._widened(self.seen, dtype)
        return super().fixed_by(candidate)

    def _averaged(self, seen: Seen, ignored: int | None) -> PreparedFix | None:
        if self.op == "mean" and len(seen.items()) == 1:
            return self.rewritten(SAFE_MEAN, result="({0}.sum() / max({0}.numel(), 1))")
        if self.op == "div":  # A mean that is taken by hand.
            template = "{0}.clamp(min=1)" if isinstance(seen.get(1), Tensor) else "max({0}, 1)"
            return self.rewritten(SAFE_MEAN, operands={1: template})
        if seen.get("reduction") != "mean" or seen.get("weight") is not None:
            return None
        counted = f"({{1}} != {ignored}).sum().clamp(min=1)"
        result = f"({{call}} / {'max({1}.numel(), 1)' if ignored is None else counted})"
        return self.rewritten(SAFE_MEAN, keywords={"reduction": "sum"}, result=result)

    def _widened(self, seen: Seen, dtype: str) -> PreparedFix | None:
        is_double = dtype == "float64"
        halves = (*_HALVES, torch.float32) if seen.autocast else _HALVES
        narrow = (torch.float32,) if is_double else halves
        operands = {
            key: "{0}.double()" if is_double else "{0}.float()"
            for key, value in seen.items()
            if isinstance(value, Tensor) and value.dtype in narrow
        }
        fix = self.rewritten(
            f"compute `{self.op}` in {dtype}{', with autocast off' if seen.autocast else ''}",
            operands=operands,
            result="{call}.float()" if is_double else "{call}",
            without_autocast=seen.autocast,
        )
        # A module in float32 is the next rung, and that can always be pasted.
        return fix if fix and operands and (fix.edits or self._place.module is None) else None


def wider_module(module: nn.Module | None, levels_up: int, names: Names) -> PreparedFix | None:
    for _ in range(levels_up):
        holders = (
            m for m in names.modules if any(c is module for c in private.children_of(m).values())
        )
        module = next(holders, None)
    if module is None or isinstance(module, nn.ModuleList | nn.ModuleDict):
        return None
    summary = f"run `{names.module(module)}` in float32"
    edits = pasting.of_set_up(module, names, "firstfault.run_in_float32({})")
    return PreparedFix(summary, OnModule(api.run_in_float32, Address(module)), edits)


def error_clipping(clip: ClipError, amplifier: Amplifier, names: Names) -> PreparedFix:
    place = amplifier.place
    module = amplifier.place.module
    site = place.lines[0] if place.lines and not place.library else None
    is_fused = isinstance(module, nn.RNNBase)
    if module is None or not (amplifier.is_cell or is_fused):  # The loop is written by hand.
        assignment = Assignment(site)
        op = name_of(assignment.statement.value) or ""
        rewrite = Rewrite(assignment.span_of_value(), op, result=clip.template)
        summary = clip.summary(f"`{assignment.variables[0]}`")
        return PreparedFix(summary, rewrite, assignment.error_clipping(TORCH, clip))
    edits = pasting.of_set_up(module, names, clip.call)
    with suppress(Unpastable):
        assignment = Assignment(site, 2 if isinstance(module, nn.LSTMCell) else 1)
        if not is_fused and pasting.calls_module(assignment.statement.value, module, names):
            edits = assignment.error_clipping(TORCH, clip)
    summary = clip.summary(f"`{names.module(module)}`'s {'state' if is_fused else 'output'}")
    return PreparedFix(summary, OnModule(api.clip_error, Address(module), (clip.threshold,)), edits)


def initialisation(named: Named | None, bound: float, parameters: Parameters) -> PreparedFix | None:
    if named is None or values.floats(named.tensor) is not named.tensor:
        return None
    creation = parameters.creating(named.module, named.attribute)

    def word() -> Edit:
        source, span = source_at(creation.site if creation else None)
        statement = source.statement_at(span.line)
        target = statement.targets[0] if isinstance(statement, ast.Assign) else None
        if target is None or name_of(target) != named.attribute:
            raise Unpastable
        line = f"torch.nn.init.uniform_({source.text(target)}, -{bound}, {bound})"
        return source.adding("after", statement, pasting.importing_torch(source, line))

    why = ", as `torch.empty` does not" if creation and "empty" in creation.op else ""
    change = Fill(Address(named.tensor), bound)
    return PreparedFix(f"initialise `{named.name}`{why}", change, edits_or_none(word))
