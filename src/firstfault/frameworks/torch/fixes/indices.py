"""Fixes for a bad index, in PyTorch's terms and the user's names."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor, nn

from firstfault.findings import Finding
from firstfault.frameworks.torch.base import structure
from firstfault.frameworks.torch.base.encoding import decode, modules_in
from firstfault.frameworks.torch.base.names import Names
from firstfault.frameworks.torch.base.operations import Kind
from firstfault.frameworks.torch.base.places import Place
from firstfault.frameworks.torch.fixes import pasting
from firstfault.frameworks.torch.fixes.changes import Address, Grow
from firstfault.frameworks.torch.fixes.numeric import Expression
from firstfault.frameworks.torch.fixes.rewriting import RewriteInputs, Seen
from firstfault.frameworks.torch.fixes.trials import StepBench
from firstfault.frameworks.torch.program.parameters import Parameters
from firstfault.frameworks.torch.record.tape import Call
from firstfault.frameworks.torch.replay.plan import ReplayPlan
from firstfault.frameworks.torch.replay.playback import Replay
from firstfault.observations import candidates
from firstfault.observations.candidates import CandidateFix, IndexChange
from firstfault.observations.index import BadIndex, Use
from firstfault.rules import choosing, proof
from firstfault.training.pasting import edits_or_none, with_rows
from firstfault.training.rewrites import Key
from firstfault.training.trials import PreparedFix, besides_diagnosis


class IndexBench(StepBench):
    def __init__(
        self, bad: BadIndex, plan: ReplayPlan, place: Place, parameters: Parameters, names: Names
    ) -> None:
        super().__init__(None, None, Expression.at(place, place.op, names))
        self.plan = plan
        self._bad = bad
        self._parameters = parameters
        self._names = names
        self._call: Call | None = None
        self._inputs: dict[Key, Any] = {}

    def prove(self, finding: Finding) -> Finding:
        to_try = choosing.for_index(self._bad)
        with besides_diagnosis(self.plan.replayer.process):
            self.run(to_try)
        return proof.with_trials(finding, to_try, self.done)

    def look_at(self, replay: Replay) -> None:
        """Note the model's call in which a plain replay met the index."""
        call = replay.failed
        if call and call.function.kind is Kind.MODULE and call.site:
            args, kwargs = decode(call.args, replay.resolve), decode(call.kwargs, replay.resolve)
            self._call = call
            self._inputs = {**dict(enumerate(args[1:])), **(kwargs or {})}

    def prepared(self, candidate: CandidateFix) -> PreparedFix | None:
        argument = self._bad.argument
        expression = next(iter(self.expressions), None)
        match candidate:
            case candidates.Truncate(length, to):
                tensors = ((k, v) for k, v in self._inputs.items() if isinstance(v, Tensor))
                cut = f"{{0}}[:, :{to}].contiguous()"
                long = {key: cut for key, tensor in tensors if tensor.shape[1:2] == (length,)}
                # Targets that are used after this call would have to be cut too.
                is_whole = "labels" in long or not (self._call and self._call.grad)
                summary = f"truncate each sequence to {to} tokens, special tokens included"
                return self._on_inputs(summary, long, is_whole)
            case candidates.ZeroIndices() if argument and argument in self._inputs:
                return self._on_inputs(f"set `{argument}` to 0", {argument: "({0} * 0)"}, True)
            case candidates.GrowTable(rows, is_least):
                return self._grown(rows, is_least)
            case IndexChange() if expression and expression.seen:
                return self._on_index(candidate, expression, expression.seen)
        return self.rewritten(candidate)

    def _on_inputs(
        self, summary: str, templates: dict[Key, str], pastes: bool
    ) -> PreparedFix | None:
        if not templates or self._call is None or self._call.site is None:
            return None
        span, model = self._call.site.span(), modules_in(self._call.args[:1])[0]
        edits = edits_or_none(pasting.of_inputs, span, model, templates, self._names)
        return PreparedFix(summary, RewriteInputs(span, "", templates), edits if pastes else ())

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
        if change is IndexChange.SUBTRACT_ONE:
            summary = f"subtract 1 from the {'labels' if bad.use is Use.CLASS else 'index'}"
            template = "({0} - 1)"
        elif change is IndexChange.CLAMP:
            summary = f"clamp the index to at most {bad.size - 1}"
            template = f"{{0}}.clamp(max={bad.size - 1})"
        else:
            summary = f"replace the marker {bad.value} with 0 for `{expression.op}`"
            template = f"{{0}}.masked_fill({{0}} == {bad.value}, 0)"
        operands = dict.fromkeys(keys, template)
        return expression.rewritten(summary, operands=operands) if keys else None

    def _grown(self, rows: int, is_least: bool) -> PreparedFix | None:
        names, name = self._names, self._bad.twin_table or self._bad.table
        tables = (module for module in names.modules if isinstance(module, nn.Embedding))
        table = next((table for table in tables if names.module(table) == name), None)
        if table is None:
            return None
        summary = f"grow the embedding `{name}` to {'at least ' * is_least}{rows} rows"
        model = next((root for root in names.roots() if _resizes(root, table)), None)
        if model is None:
            creation = self._parameters.creating(table, "weight")
            edits = edits_or_none(with_rows, creation and creation.site, rows)
            return PreparedFix(summary, Grow(Address(table), rows), edits)
        edits = pasting.of_set_up(model, names, f"{{}}.resize_token_embeddings({rows})")
        summary += " with `resize_token_embeddings`"
        return PreparedFix(summary, Grow(Address(table), rows, Address(model)), edits)


def _is_mask(part: Any) -> bool:
    return isinstance(part, Tensor) and part.dtype is torch.bool


def _resizes(model: Any, table: nn.Embedding) -> bool:
    holds = any(module is table for module in structure.modules_of(model))
    is_resizable = holds and hasattr(type(model), "resize_token_embeddings")
    return is_resizable and model.get_input_embeddings() is table
