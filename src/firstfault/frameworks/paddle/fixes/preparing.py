"""Remedies in Paddle's terms and the user's names.

A change to an expression is a template of Python source. The same template is evaluated in the
trial and pasted into the user's line, so that what is verified is what is printed.
"""

from __future__ import annotations

import ast
import functools
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import paddle
from paddle import nn

from firstfault.findings import Edit, Finding
from firstfault.frameworks.paddle import remedies
from firstfault.frameworks.paddle.base import kernels, values
from firstfault.frameworks.paddle.base.names import Names
from firstfault.frameworks.paddle.record.tape import Call
from firstfault.frameworks.paddle.replay.graph import Graph, Step, Value
from firstfault.frameworks.paddle.replay.growth import FUSED_LOOP, Amplifier
from firstfault.frameworks.paddle.replay.playback import Change
from firstfault.observations import candidates as plans
from firstfault.observations.dialect import PADDLE
from firstfault.observations.index import BadIndex
from firstfault.rules.choosing import for_index
from firstfault.rules.proof import with_edits
from firstfault.training.pasting import before_the_loop, edits_or_none, filled, with_rows
from firstfault.watched.sites import Site, Span
from firstfault.watched.source_file import SourceFile, Unpastable, literal, merged, name_of

_SAFE_MEAN = "({0}.sum() / max({0}.size, 1))"
_SEQUENCE_LENGTH = 3  # Its place among the arguments of the fused loop.


@dataclass(frozen=True)
class PreparedFix:
    summary: str
    change: Change
    edits: tuple[Edit, ...] = ()


@dataclass(frozen=True)
class Rewrite:
    """One expression of the program, as if its source had been changed."""

    span: Span
    kernel: str
    place: int = 0
    template: str = "{0}"  # For the operand at `place`,
    is_whole: bool = False  # or for the whole expression.
    threshold: float | None = None  # For the gradient of its result.

    def matches(self, call: Call) -> bool:
        return call.kernel.name == self.kernel and bool(call.site and call.site.span() == self.span)

    def run(self, call: Call, args: Any, kwargs: Any) -> Any:
        order = -1 if call.kernel.reflected else 1
        written = list(args[::order])
        written[self.place] = _compiled(self.template)(written[self.place])
        if self.is_whole:
            return written[self.place]
        result = call.kernel.function(*written[::order], **kwargs)
        return remedies.clip_gradient(result, self.threshold) if self.threshold else result


@dataclass(frozen=True)
class _Chunked:
    """What `clip_error` does to a recurrent layer, done to its fused kernel."""

    layer: Any
    threshold: float

    def matches(self, call: Call) -> bool:
        is_own = call.layer is not None and call.layer.layer is self.layer
        return is_own and call.kernel.name == FUSED_LOOP

    def run(self, call: Call, args: Any, kwargs: Any) -> Any:
        def run(chunk: Any, state: Any) -> tuple[Any, Any]:
            output, _, state = call.kernel.function(chunk, state, *args[2:])
            return output, state

        output, state = remedies.in_chunks(run, args[0], args[1], 0, self.threshold)
        return output, args[_SEQUENCE_LENGTH + 1], state


@functools.cache
def _compiled(template: str) -> Any:
    """Templates are our own text, and numbers."""
    return eval(f"lambda operand: {template.format('operand')}", {"paddle": paddle})


def of_operations(candidate: plans.CandidateFix, steps: list[Step]) -> PreparedFix | None:
    """The same remedy in each place."""
    parts = [part for step in steps if (part := _of_operation(candidate, step))]
    if len(parts) < max(2, len(steps)):
        return parts[0] if len(steps) == len(parts) == 1 else None
    rewrites = tuple(part.change.rewrites[0] for part in parts)
    edits: tuple[Edit, ...] = ()
    if len({rewrite.span.file for rewrite in rewrites}) == 1 and all(p.edits for p in parts):
        with suppress(Unpastable):
            edits = merged([part.edits[0] for part in parts], rewrites[0].span.file)
    lines = " and ".join(dict.fromkeys(str(rewrite.span.line) for rewrite in rewrites))
    deeds = " and ".join(dict.fromkeys(part.summary for part in parts))
    return PreparedFix(f"{deeds}, in {len(parts)} places (line {lines})", Change(rewrites), edits)


def _of_operation(candidate: plans.CandidateFix, step: Step) -> PreparedFix | None:
    call, kernel = step.call, step.call.kernel
    if kernels.neutral(call.op) != kernel.neutral or kernel.kind is not kernels.Kind.PLAIN:
        return None  # The kernel is one of several inside the function that the user wrote.
    if call.library:
        return None  # It is not the user's to change.
    match candidate:
        case plans.UseLogSoftmax(dim):
            summary = "take `log_softmax` of the scores, in place of `log`"
            template = f"paddle.nn.functional.log_softmax({{0}}, {dim})"
            return _rewritten(step, summary, 0, template, is_whole=True)
        case plans.Clamp(int(place), low, high):
            return _clamp(step, place, low, high)
        case plans.AddEpsilon(int(place), epsilon) if place < len(step.args):
            divisor = step.operands[place]
            is_count = isinstance(divisor, Value) and not values.is_float(divisor.tensor)
            if kernel.neutral == "div" and is_count:
                return _clamp(step, place, 1, None)
            summary = f"add an epsilon of {literal(epsilon)} to {_role(call, place)}"
            return _rewritten(step, summary, place, f"({{0}} + {literal(epsilon)})")
        case plans.AverageSafely() if kernel.neutral == "mean" and not step.outputs[0].tensor.shape:
            summary = "divide the sum by a count of at least 1, so that an empty mean is 0"
            return _rewritten(step, summary, 0, _SAFE_MEAN, is_whole=True)
    return None


def _role(call: Call, place: int) -> str:
    if call.kernel.neutral == "div" and place == 1:
        return "the divisor"
    return f"the {'exponent' if call.op.startswith('exp') else 'operand'} of `{call.op}`"


def _clamp(step: Step, place: int, low: float | None, high: float | None) -> PreparedFix | None:
    if place >= len(step.args):
        return None
    bounds = {name: literal(n) for name, n in (("min", low), ("max", high)) if n is not None}
    limits = " and ".join(f"at {'least' if k == 'min' else 'most'} {n}" for k, n in bounds.items())
    template = f"{{0}}.clip({', '.join(f'{name}={n}' for name, n in bounds.items())})"
    if not isinstance(step.operands[place], Value):
        if abs(step.operands[place]) != float("inf"):
            return None
        template = f"({next(iter(bounds.values()))})"
    return _rewritten(step, f"clamp {_role(step.call, place)} to {limits}", place, template)


def _rewritten(
    step: Step, summary: str, place: int, template: str, *, is_whole: bool = False
) -> PreparedFix | None:
    call = step.call
    if call.site is None:
        return None
    span = call.site.span()

    def word() -> Edit:
        if not call.is_direct:
            raise Unpastable
        source = SourceFile(span.file)
        if template.startswith("paddle.") and not source.imports("paddle"):
            raise Unpastable
        node = source.operation(span, call.op)
        operand = _operand_node(source, node, call.op, place)
        text = filled(source, template, [operand])
        return source.replacing([source.change(node if is_whole else operand, text)])

    edits = edits_or_none(word)
    rewrite = Rewrite(span, call.kernel.name, place, template, is_whole)
    where = "" if edits else f" (reached from line {span.line})"
    return PreparedFix(summary + where, Change((rewrite,)), edits)


def _operand_node(source: SourceFile, node: Any, op: str, place: int) -> Any:
    operands: list[Any] = []
    if name_of(node) != op:
        raise Unpastable
    if isinstance(node, ast.BinOp):
        operands = [node.left, node.right]
    elif isinstance(node, ast.AugAssign):
        operands = [None, node.value]
    elif isinstance(node, ast.Call) and not any(isinstance(a, ast.Starred) for a in node.args):
        is_method = isinstance(node.func, ast.Attribute) and not source.is_module(node.func)
        operands = [*([node.func.value] if is_method else []), *node.args]  # type: ignore[attr-defined]
    if place >= len(operands) or operands[place] is None:
        raise Unpastable
    return operands[place]


def with_larger_table(finding: Finding, bad: BadIndex, created_at: Site | None) -> Finding:
    """The line that sizes the embedding, where the ids show what size it needs."""
    match for_index(bad).ladders:
        case ((plans.GrowTable(rows),),):
            return with_edits(finding, edits_or_none(lambda: with_rows(created_at, rows)))
    return finding


def error_clipping(
    amplifier: Amplifier, threshold: float, graph: Graph, names: Names
) -> PreparedFix | None:
    step, bound = amplifier.step, f"to ±{threshold:g} (error clipping)"
    layer = step.call.layer.layer if step.call.layer else None
    is_fused = step.call.kernel.name == FUSED_LOOP
    if is_fused and not (remedies.runs_one_way(layer) and step.args[_SEQUENCE_LENGTH] is None):
        return None
    if is_fused or amplifier.is_cell:

        def lines(expression: str) -> list[str]:
            return ["import firstfault", f"firstfault.clip_error({expression}, {threshold:g})"]

        reach = functools.partial(_expression_for, layer)
        edits = edits_or_none(lambda: before_the_loop(names.frames, reach, lines))
        change = Change((_Chunked(layer, threshold),) if is_fused else (), layer, threshold)
        what = f"`{names.layer(layer)}`'s {'state' if is_fused else 'output'}"
        return PreparedFix(f"clamp the gradient of {what} {bound}", change, edits)
    try:
        return _clip_variable(step, threshold, graph, bound)
    except Unpastable:
        return None


def _clip_variable(step: Step, threshold: float, graph: Graph, bound: str) -> PreparedFix:
    """For a loop that is written by hand: hook the variable that this line assigns."""
    site = step.call.site
    if site is None or not step.call.is_direct:
        raise Unpastable
    source = SourceFile(site.span().file)
    statement = source.statement_at(site.line)
    targets = statement.targets if isinstance(statement, ast.Assign) else []
    if len(targets) != 1 or not isinstance(targets[0], ast.Name | ast.Attribute):
        raise Unpastable
    span = source.span(statement.value, site.span())
    last = None
    for later in graph.steps[step.number :]:  # The kernel that gives the statement its value.
        if later.call.site and later.call.site.span() == span:
            last = later
        elif last:
            break
    if last is None:
        raise Unpastable
    variable = source.text(targets[0])
    return PreparedFix(
        f"clamp the gradient of `{variable}` {bound}",
        Change((Rewrite(span, last.call.kernel.name, threshold=threshold),)),
        (source.adding("after", statement, PADDLE.error_clipping(variable, threshold)),),
    )


def _expression_for(layer: Any, name: str, root: Any) -> str | None:
    if not issubclass(type(root), nn.Layer):
        return None
    for path, other in Names.STRUCTURE.named_modules(root, repeats=True):
        steps = path.split(".") if path else []
        if other is layer and all(step.isdecimal() or step.isidentifier() for step in steps):
            return name + "".join(f"[{s}]" if s.isdecimal() else f".{s}" for s in steps)
    return None
