"""Remedies for a bad index, in PyTorch's terms and the user's names."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor, nn

from firstfault.frameworks.torch.base import structure
from firstfault.frameworks.torch.base.encoding import decode, modules_in
from firstfault.frameworks.torch.base.names import Names
from firstfault.frameworks.torch.base.operations import Kind
from firstfault.frameworks.torch.fixes import numeric, pasting
from firstfault.frameworks.torch.fixes.changes import Address, Grow, PreparedFix
from firstfault.frameworks.torch.fixes.numeric import Expression
from firstfault.frameworks.torch.fixes.rewriting import Key, RewriteInputs, Seen
from firstfault.frameworks.torch.program.parameters import Parameters
from firstfault.frameworks.torch.record.tape import Call
from firstfault.frameworks.torch.replay.playback import Replay
from firstfault.observations import candidates
from firstfault.observations.candidates import CandidateFix, IndexChange
from firstfault.observations.index import BadIndex
from firstfault.training.pasting import with_rows


class IndexFixes:
    def __init__(
        self, bad: BadIndex, expression: Expression | None, names: Names, provenance: Parameters
    ) -> None:
        self._bad = bad
        self._expression = expression
        self._names = names
        self._provenance = provenance
        self._call: Call | None = None
        self._inputs: list[tuple[Key, Any]] = []

    def look_at(self, replay: Replay) -> None:
        """Note the model's call in which a plain replay met the index."""
        call = replay.failed
        if call and call.function.kind is Kind.MODULE and call.site:
            args, kwargs = decode(call.args, replay.resolve), decode(call.kwargs, replay.resolve)
            self._call, self._inputs = call, [*enumerate(args[1:]), *(kwargs or {}).items()]

    def prepared(self, candidate: CandidateFix) -> PreparedFix | None:
        argument, expression = self._bad.argument, self._expression
        match candidate:
            case candidates.Truncate(length, to):
                long = [
                    k
                    for k, v in self._inputs
                    if isinstance(v, Tensor) and v.shape[1:2] == (length,)
                ]
                # Targets that are used after this call would have to be cut too.
                is_whole = "labels" in long or not (self._call and self._call.grad)
                summary = f"truncate each sequence to {to} tokens, special tokens included"
                return self._on_inputs(
                    summary, dict.fromkeys(long, f"{{0}}[:, :{to}].contiguous()"), is_whole
                )
            case candidates.ZeroIndices() if argument and argument in dict(self._inputs):
                return self._on_inputs(f"set `{argument}` to 0", {argument: "({0} * 0)"}, True)
            case candidates.GrowTable(rows, is_least):
                return self._grown(rows, is_least)
            case IndexChange() if expression and expression.seen:
                return self._on_index(candidate, expression, expression.seen)
        return numeric.of_operation(candidate, expression) if expression else None

    def _on_inputs(
        self, summary: str, templates: dict[Key, str], pastes: bool
    ) -> PreparedFix | None:
        if not templates or self._call is None or self._call.site is None:
            return None
        span, model = self._call.site.span(), modules_in(self._call.args[:1])[0]
        edits = pasting.edits_or_none(
            lambda: pasting.of_inputs(span, model, templates, self._names)
        )
        return PreparedFix(summary, RewriteInputs(span, templates), edits if pastes else ())

    def _on_index(
        self, change: IndexChange, expression: Expression, seen: Seen
    ) -> PreparedFix | None:
        bad = self._bad
        given = seen.items()
        if expression.op.startswith("index") and len(seen.args) > 1 and type(seen.args[1]) is tuple:
            given = [((1, place), part) for place, part in enumerate(seen.args[1])]
        elif expression.op != "one_hot":
            given = given[not expression.op.startswith("embedding") :]  # The first is the table.
        indices = [(k, v) for k, v in given if isinstance(v, Tensor) and not v.is_floating_point()]
        keys = [key for key, value in indices if (value == bad.value).any()][:1]
        if keys and isinstance(keys[0], tuple):
            if any(part is None or part is ... or _is_mask(part) for _, part in given):
                return None  # The parts do not match the dimensions one to one.
            # The row and the column of a square grid meet its edge in the same way.
            sizes = seen.args[0].shape if change is IndexChange.CLAMP else ()
            dims = {bad.dim, *(dim for dim, size in enumerate(sizes) if size == bad.size)}
            keys = [key for key, _ in indices if isinstance(key, tuple) and key[1] in dims]
        noun = "labels" if bad.use.value == "class" else "index"
        summary, template = {
            IndexChange.SUBTRACT_ONE: (f"subtract 1 from the {noun}", "({0} - 1)"),
            IndexChange.CLAMP: (
                f"clamp the index to at most {bad.size - 1}",
                f"{{0}}.clamp(max={bad.size - 1})",
            ),
            IndexChange.MARKER_TO_ZERO: (
                f"replace the marker {bad.value} with 0 for `{expression.op}`",
                f"{{0}}.masked_fill({{0}} == {bad.value}, 0)",
            ),
        }[change]
        return (
            expression.rewritten(summary, operands=dict.fromkeys(keys, template)) if keys else None
        )

    def _grown(self, rows: int, is_least: bool) -> PreparedFix | None:
        names, name = self._names, self._bad.twin_table or self._bad.table
        tables = (
            m for m in names.modules if isinstance(m, nn.Embedding) and names.module(m) == name
        )
        table = next(tables, None)
        if table is None:
            return None
        summary = f"grow the embedding `{name}` to {'at least ' * is_least}{rows} rows"
        model = next((root for root in names.roots() if _resizes(root, table)), None)
        if model is None:
            deed = self._provenance.creating(table, "weight")
            edits = pasting.edits_or_none(lambda: with_rows(deed.site if deed else None, rows))
            return PreparedFix(summary, Grow(Address(table), rows), edits)
        edits = pasting.edits_or_none(
            lambda: pasting.of_set_up(
                model, names, lambda written: [f"{written}.resize_token_embeddings({rows})"]
            )
        )
        summary += " with `resize_token_embeddings`"
        return PreparedFix(summary, Grow(Address(table), rows, Address(model)), edits)


def _is_mask(part: Any) -> bool:
    return isinstance(part, Tensor) and part.dtype is torch.bool


def _resizes(model: Any, table: nn.Embedding) -> bool:
    is_resizable = hasattr(type(model), "resize_token_embeddings")
    return (
        is_resizable
        and any(m is table for m in structure.modules_of(model))
        and model.get_input_embeddings() is table
    )
