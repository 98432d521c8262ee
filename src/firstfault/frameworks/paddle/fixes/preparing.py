"""Fixes in Paddle's terms and the user's names."""

from __future__ import annotations

import functools
from dataclasses import dataclass
from typing import Any, ClassVar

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
from firstfault.observations.candidates import AverageSafely, CandidateFix, ClipError, GrowTable
from firstfault.observations.dialect import PADDLE
from firstfault.observations.index import BadIndex
from firstfault.rules.choosing import for_index
from firstfault.rules.proof import with_edits
from firstfault.training import pasting, rewrites
from firstfault.training.pasting import edits_or_none
from firstfault.training.rewrites import Key
from firstfault.training.trials import PreparedFix
from firstfault.watched.sites import Site
from firstfault.watched.source_file import SourceFile, Unpastable, name_of

_SEQUENCE_LENGTH = 3  # Its place among the arguments of the fused loop.


class Rewrite(rewrites.Rewrite):
    """Its `op` is the name of a kernel."""

    names: ClassVar = {"paddle": paddle, "clip_gradient": remedies.clip_gradient}

    def matches(self, call: Call) -> bool:
        return call.kernel.name == self.op and bool(call.site and call.site.span() == self.span)

    def run(self, call: Call, args: Any, kwargs: Any) -> Any:
        return self.evaluate(call.kernel.function, args, kwargs, call.kernel.reflected)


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


class Expression(rewrites.Expression):
    dialect = PADDLE

    def __init__(self, step: Step, site: Site) -> None:
        super().__init__(site.span(), step.call.op)
        self._call = step.call
        self._given: dict[Key, Any] = dict(enumerate(step.operands[: len(step.args)]))
        self._is_scalar = bool(step.outputs) and not step.outputs[0].tensor.shape

    @classmethod
    def at(cls, step: Step | None) -> Expression | None:
        if step is None or step.call.site is None or step.call.library:
            return None  # It is not the user's to change.
        kernel = step.call.kernel
        if kernels.neutral(step.call.op) != kernel.neutral or kernel.kind is not kernels.Kind.PLAIN:
            return None  # The kernel is one of several inside the function that the user wrote.
        return cls(step, step.call.site)

    def operand(self, key: Key) -> Any:
        return self._given.get(key)

    def is_count(self, operand: Any) -> bool:
        return isinstance(operand, Value) and not values.is_float(operand.tensor)

    def fixed_by(self, candidate: CandidateFix) -> PreparedFix | None:
        is_mean = self._call.kernel.neutral == "mean" and self._is_scalar
        if isinstance(candidate, AverageSafely) and is_mean:
            return self.rewritten(rewrites.SAFE_MEAN, result="({0}.sum() / max({0}.size, 1))")
        return super().fixed_by(candidate)

    def rewritten(self, summary: str, **changes: Any) -> PreparedFix | None:
        rewrite = Rewrite(self.span, self._call.kernel.name, **changes)
        if not self._given.keys() >= {0, *rewrite.operands}:
            return None
        return self.as_fix(summary, Change((rewrite,)), edits_or_none(self._edit, rewrite))

    def _edit(self, rewrite: Rewrite) -> Edit:
        source = SourceFile(self.span.file)
        node = source.operation(self.span, self.op)
        lacks_import = rewrite.result.startswith("paddle.") and not source.imports("paddle")
        if lacks_import or not self._call.is_direct or name_of(node) != self.op:
            raise Unpastable
        operands = pasting.operand_nodes(node, not source.is_module(getattr(node, "func", None)))
        return source.replacing(pasting.changes_of(rewrite, source, node, operands))


def with_larger_table(finding: Finding, bad: BadIndex, created_at: Site | None) -> Finding:
    """The line that sizes the embedding, where the ids show what size it needs."""
    match for_index(bad).ladders:
        case ((GrowTable(rows),),):
            return with_edits(finding, edits_or_none(pasting.with_rows, created_at, rows))
    return finding


def error_clipping(
    clip: ClipError, amplifier: Amplifier, graph: Graph, names: Names
) -> PreparedFix | None:
    step = amplifier.step
    layer = step.call.layer.layer if step.call.layer else None
    is_fused = step.call.kernel.name == FUSED_LOOP
    if is_fused and not (remedies.runs_one_way(layer) and step.args[_SEQUENCE_LENGTH] is None):
        return None
    if not (is_fused or amplifier.is_cell):
        return _clip_variable(clip, step, graph)
    reach = functools.partial(_expression_for, layer)
    edits = edits_or_none(pasting.before_the_loop, names.frames, reach, clip.call)
    change = Change((_Chunked(layer, clip.threshold),) if is_fused else (), layer, clip.threshold)
    subject = f"`{names.layer(layer)}`'s {'state' if is_fused else 'output'}"
    return PreparedFix(clip.summary(subject), change, edits)


def _clip_variable(clip: ClipError, step: Step, graph: Graph) -> PreparedFix | None:
    """For a loop that is written by hand: hook the variable that this line assigns."""
    assignment = pasting.Assignment(step.call.site if step.call.is_direct else None)
    span = assignment.span_of_value()
    last = None
    for later in graph.steps[step.number :]:  # The kernel that gives the statement its value.
        if later.call.site and later.call.site.span() == span:
            last = later
        elif last:
            break
    if last is None:
        return None
    rewrite = Rewrite(span, last.call.kernel.name, result=clip.template)
    summary = clip.summary(f"`{assignment.variables[0]}`")
    return PreparedFix(summary, Change((rewrite,)), assignment.error_clipping(PADDLE, clip))


def _expression_for(layer: Any, name: str, root: Any) -> str | None:
    if not issubclass(type(root), nn.Layer):
        return None
    for path, other in Names.STRUCTURE.named_modules(root, repeats=True):
        steps = path.split(".") if path else []
        if other is layer and all(step.isdecimal() or step.isidentifier() for step in steps):
            return name + "".join(f"[{s}]" if s.isdecimal() else f".{s}" for s in steps)
    return None
