"""Remedies for a non-finite value, in PyTorch's terms and the user's names."""

from __future__ import annotations

import ast
import math
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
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
from firstfault.frameworks.torch.fixes.changes import (
    Address,
    ClipGradientNorm,
    Fill,
    OnModule,
    PreparedFix,
    Several,
)
from firstfault.frameworks.torch.fixes.rewriting import Key, Rewrite, Seen
from firstfault.frameworks.torch.program.parameters import Parameters
from firstfault.frameworks.torch.replay.growth import Amplifier
from firstfault.observations import candidates
from firstfault.observations.candidates import CandidateFix
from firstfault.watched.source_file import SourceFile, Unpastable, literal, merged, name_of

_HALVES = (torch.float16, torch.bfloat16)
_DIVISOR = "the divisor"


@dataclass
class Expression:
    """The operation that a remedy is about, and what it was given in a replay."""

    place: Place
    probe: Rewrite
    names: Names

    @classmethod
    def at(cls, place: Place, op: str, names: Names) -> Expression | None:
        """None inside a library, which is not the user's to change."""
        if place.library or not place.lines:
            return None
        return cls(place, Rewrite(place.lines[0].span(), op, seen=[]), names)

    @property
    def seen(self) -> Seen | None:
        return self.probe.seen[0] if self.probe.seen else None

    @property
    def op(self) -> str:
        return self.probe.op

    def rewritten(self, summary: str, **changes: Any) -> PreparedFix | None:
        seen, rewrite = self.seen, replace(self.probe, seen=None, **changes)
        if seen is None or any(seen.get(key) is None for key in rewrite.operands):
            return None
        if classify(seen.function).kind is Kind.WRITE and 0 in rewrite.operands:
            return None  # It would write to a copy.
        edits = pasting.edits_or_none(
            lambda: pasting.of_rewrite(rewrite, seen, self.place, self.names)
        )
        if not edits and pasting.is_in_library(rewrite, self.place, self.names):
            return None
        where = "" if edits else f" (reached from line {rewrite.span.line})"
        return PreparedFix(summary + where, rewrite, edits)


def of_operations(candidate: CandidateFix, expressions: Sequence[Expression]) -> PreparedFix | None:
    """The same remedy in each place."""
    parts = [part for e in expressions if (part := of_operation(candidate, e))]
    if len(parts) < max(2, len(expressions)):
        return parts[0] if len(expressions) == len(parts) == 1 else None
    edits: tuple[Edit, ...] = ()
    files = {expression.probe.span.file for expression in expressions}
    if len(files) == 1 and all(part.edits for part in parts):
        with suppress(Unpastable):
            edits = merged([edit for part in parts for edit in part.edits], files.pop())
    lines = " and ".join(dict.fromkeys(str(e.probe.span.line) for e in expressions))
    deeds = " and ".join(dict.fromkeys(part.summary for part in parts))
    summary = f"{deeds}, in {len(parts)} places (line {lines})"
    return PreparedFix(summary, Several(tuple(part.change for part in parts)), edits)


def of_operation(candidate: CandidateFix, expression: Expression) -> PreparedFix | None:
    seen, op = expression.seen, expression.op
    if seen is None:
        return None
    match candidate:
        case candidates.Clamp(operand, low, high):
            return _clamp(expression, seen, operand, low, high)
        case candidates.AddEpsilon(operand, epsilon):
            role = _role(op, operand)
            if role == _DIVISOR and _is_count(seen.get(operand)):
                return _clamp(expression, seen, operand, 1, None)
            return expression.rewritten(
                f"add an epsilon of {literal(epsilon)} to {role}",
                operands={operand: f"({{0}} + {literal(epsilon)})"},
            )
        case candidates.PassArgument(name, value):
            return expression.rewritten(f"pass `{name}={value}` to `{op}`", keywords={name: value})
        case candidates.AverageSafely(ignored):
            return _average(expression, seen, ignored)
        case candidates.UnmaskEmptyRows():
            mask = seen.get("key_padding_mask")
            template = "{0}.masked_fill({0}.bool().all(-1, keepdim=True), 0)"
            summary = "leave a sequence that is all padding unmasked"
            is_given = isinstance(mask, Tensor)
            return (
                expression.rewritten(summary, operands={"key_padding_mask": template})
                if is_given
                else None
            )
        case candidates.SpreadDiagonal(gap):
            ramp = f"{{0}}.new_full({{0}}.shape[-1:], {literal(gap)}).cumsum(0).diag()"
            summary = f"part repeated values by adding steps of {literal(gap)} along the diagonal"
            return expression.rewritten(summary, operands={0: f"({{0}} + {ramp})"})
        case candidates.UseLogSoftmax(dim):
            summary = "take `log_softmax` of the scores, in place of `log`"
            return expression.rewritten(summary, result=f"{{0}}.log_softmax({dim})")
        case candidates.WidenOperation(dtype):
            return _widen(expression, seen, dtype)
    return None


def _is_count(value: Any) -> bool:
    if isinstance(value, Tensor):
        return not (value.is_floating_point() or value.is_complex() or (value < 0).any())
    return type(value) is int and value >= 0


def _role(op: str, operand: Key) -> str:
    if op.rstrip("_") in ("div", "true_divide", "divide") and operand == 1:
        return _DIVISOR
    return f"the {'exponent' if op.startswith('exp') else 'operand'} of `{op}`"


def _clamp(
    expression: Expression, seen: Seen, operand: Key, low: float | None, high: float | None
) -> PreparedFix | None:
    bounds = {name: literal(n) for name, n in (("min", low), ("max", high)) if n is not None}
    template = f"{{0}}.clamp({', '.join(f'{name}={n}' for name, n in bounds.items())})"
    if not isinstance(seen.get(operand), Tensor):
        template = "{0}"
        for function, bound in (("max", bounds.get("min")), ("min", bounds.get("max"))):
            template = f"{function}({template}, {bound})" if bound else template
        if seen.get(operand) in (-math.inf, math.inf):
            template = f"({next(iter(bounds.values()))})"
    limits = " and ".join(f"at {'least' if k == 'min' else 'most'} {n}" for k, n in bounds.items())
    summary = f"clamp {_role(expression.op, operand)} to {limits}"
    if "softmax" in expression.op:
        summary += ", so that a fully masked row gets equal weights"
    return expression.rewritten(summary, operands={operand: template})


def _average(expression: Expression, seen: Seen, ignored: int | None) -> PreparedFix | None:
    summary = "divide the sum by a count of at least 1, so that an empty mean is 0"
    if expression.op == "mean":
        is_of_all = len(seen.args) == 1 and not seen.kwargs
        result = "({0}.sum() / max({0}.numel(), 1))"
        return expression.rewritten(summary, result=result) if is_of_all else None
    if expression.op == "div":  # A mean that is taken by hand.
        template = "{0}.clamp(min=1)" if isinstance(seen.get(1), Tensor) else "max({0}, 1)"
        return expression.rewritten(summary, operands={1: template})
    if seen.get("reduction") != "mean" or seen.get("weight") is not None:
        return None
    count = "max({1}.numel(), 1)" if ignored is None else f"({{1}} != {ignored}).sum().clamp(min=1)"
    return expression.rewritten(
        summary, keywords={"reduction": "sum"}, result=f"({{call}} / {count})"
    )


def _widen(expression: Expression, seen: Seen, dtype: str) -> PreparedFix | None:
    is_double = dtype == "float64"
    narrow = (torch.float32,) if is_double else (*_HALVES, *([torch.float32] * bool(seen.autocast)))
    operands = {
        key: "{0}.double()" if is_double else "{0}.float()"
        for key, value in seen.items()
        if isinstance(value, Tensor) and value.dtype in narrow
    }
    prepared = expression.rewritten(
        f"compute `{expression.op}` in {dtype}{', with autocast off' if seen.autocast else ''}",
        operands=operands,
        result="{call}.float()" if is_double else "{call}",
        without_autocast=seen.autocast,
    )
    # A module in float32 is the next rung, and that can always be pasted.
    is_usable = prepared and operands and (prepared.edits or expression.place.module is None)
    return prepared if is_usable else None


def wider_module(module: nn.Module | None, levels_up: int, names: Names) -> PreparedFix | None:
    for _ in range(levels_up):
        holders = (
            m for m in names.modules if any(c is module for c in private.children_of(m).values())
        )
        module = next(holders, None)
    if module is None or isinstance(module, nn.ModuleList | nn.ModuleDict):
        return None
    summary = f"run `{names.module(module)}` in float32"
    edits = _by_api(module, names, "run_in_float32({})")
    return PreparedFix(summary, OnModule(api.run_in_float32, Address(module)), edits)


def _by_api(module: nn.Module, names: Names, call: str) -> tuple[Edit, ...]:
    def lines(expression: str) -> list[str]:
        return ["import firstfault", f"firstfault.{call.format(expression)}"]

    return pasting.edits_or_none(lambda: pasting.of_set_up(module, names, lines))


def norm_clipping(limit: float) -> PreparedFix:
    return PreparedFix(f"clip the gradient norm to {limit:g}", ClipGradientNorm(limit), lasts=False)


def error_clipping(amplifier: Amplifier, threshold: float, names: Names) -> PreparedFix | None:
    place = amplifier.place
    module, bound = place.module, f"to ±{threshold:g} (error clipping)"
    try:
        source, statement, variables = _assignment(place)
    except Unpastable:
        source, statement, variables = None, None, []
    hooks = [
        line
        for name in variables
        for line in (
            f"if {name}.requires_grad:",
            f"    {name}.register_hook(lambda grad: grad.clamp(-{threshold:g}, {threshold:g}))",
        )
    ]
    if module is not None and (amplifier.is_cell or isinstance(module, nn.RNNBase)):
        edits = _by_api(module, names, f"clip_error({{}}, {threshold:g})")
        if source and statement and pasting.calls_module(statement.value, module, names):
            edits = (source.adding("after", statement, hooks),)
        change = OnModule(api.clip_error, Address(module), (threshold,))
        what = "state" if isinstance(module, nn.RNNBase) else "output"
        return PreparedFix(
            f"clamp the gradient of `{names.module(module)}`'s {what} {bound}", change, edits
        )
    if source is None or statement is None or len(variables) != 1:
        return None
    try:
        span = source.span(statement.value, place.lines[0].span())
    except Unpastable:
        return None
    result = f"clip_gradient({{call}}, {threshold:g})"
    return PreparedFix(
        f"clamp the gradient of `{variables[0]}` {bound}",
        Rewrite(span, name_of(statement.value) or "", result=result),
        (source.adding("after", statement, hooks),),
    )


def _assignment(place: Place) -> tuple[SourceFile, ast.Assign, list[str]]:
    """The statement at this place, if it gives its result a name or, for a cell, several."""
    if place.library or not place.lines:
        raise Unpastable
    source = SourceFile(place.lines[0].span().file)
    statement = source.statement_at(place.lines[0].line)
    if not isinstance(statement, ast.Assign) or len(statement.targets) != 1:
        raise Unpastable
    target = statement.targets[0]
    is_pair = isinstance(place.module, nn.LSTMCell)
    parts = target.elts if isinstance(target, ast.Tuple) and is_pair else [target]
    is_tensor = not isinstance(place.module, nn.RNNBase) and len(parts) == 1 + is_pair
    if not is_tensor or not all(isinstance(part, ast.Name | ast.Attribute) for part in parts):
        raise Unpastable
    return source, statement, [source.text(part) for part in parts]


def initialisation(named: Named | None, bound: float, provenance: Parameters) -> PreparedFix | None:
    if named is None or values.floats(named.tensor) is not named.tensor:
        return None
    deed = provenance.creating(named.module, named.attribute)

    def word() -> Edit:
        if deed is None or deed.site is None:
            raise Unpastable
        source = SourceFile(deed.site.span().file)
        statement = source.statement_at(deed.site.line)
        if (
            not isinstance(statement, ast.Assign)
            or name_of(statement.targets[0]) != named.attribute
        ):
            raise Unpastable
        line = f"torch.nn.init.uniform_({source.text(statement.targets[0])}, -{bound}, {bound})"
        return source.adding("after", statement, pasting.importing_torch(source, line))

    change = Fill(Address(named.tensor), bound)
    summary = f"initialise `{named.name}`, as `torch.empty` does not"
    is_empty = deed is not None and "empty" in deed.op
    return PreparedFix(
        summary if is_empty else f"initialise `{named.name}`", change, pasting.edits_or_none(word)
    )
