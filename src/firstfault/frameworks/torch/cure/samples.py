"""Leave a bad sample out of its batch."""

from __future__ import annotations

import ast
import math
import re
from typing import Any, NamedTuple

import torch
from torch import Tensor

from firstfault.findings import Edit
from firstfault.frameworks.torch import values
from firstfault.frameworks.torch.cure import pasting
from firstfault.frameworks.torch.cure.changes import KeepRows, Treatment
from firstfault.frameworks.torch.cure.rewriting import is_reflected
from firstfault.frameworks.torch.encoding import Ref, modules_in
from firstfault.frameworks.torch.functions import GRADIENT_KINDS, Kind
from firstfault.frameworks.torch.names import Names
from firstfault.frameworks.torch.remedies import sound_rows
from firstfault.frameworks.torch.replay import Replay
from firstfault.frameworks.torch.tape import Call
from firstfault.watched.source_file import SourceFile, Unpastable, binds, name_of

_KEEPS_ROWS = re.compile(r"to|cuda|cpu|float|long|contiguous|(un)?squeeze")


class Entry(NamedTuple):
    """Data, where it meets a model or a model's results."""

    call: Call
    ref: Ref
    tensor: Tensor


def entries_of(replay: Replay) -> list[Entry]:
    derived: set[int] = set()
    found = []
    for call in replay.calls:
        given = [(ref, t) for ref in call.inputs if (t := replay.made(ref)) is not None]
        data = [
            Entry(call, ref, tensor.detach())
            for ref, tensor in given
            if id(ref) not in derived and not values.is_trained_leaf(tensor)
        ]
        is_model = any(next(m.parameters(), None) is not None for m in modules_in(call.args[:1]))
        if is_model or len(data) < len(given) or call.function.kind is Kind.GET_GRAD:
            derived.update(map(id, (*call.outputs, *call.writes)))
            if call.function.kind not in GRADIENT_KINDS:
                found += [e for e in data if values.is_dense(e.tensor) and e.tensor.dim()]
    return found


def dropping(
    entries: list[Entry], limit: float | None, names: Names, reaches_loss: bool
) -> Treatment | None:
    """Short of a loss, the replay has not met the targets, which would have to be cut too."""
    sound = {
        id(entry): sound_rows(entry.tensor, limit or math.inf).cpu()
        for entry in entries
        if entry.tensor.is_floating_point()
    }
    spoiled = [entry for entry in entries if id(entry) in sound and not sound[id(entry)].all()]
    if len({len(entry.tensor) for entry in spoiled}) != 1:
        return None
    keep = torch.stack([sound[id(entry)] for entry in spoiled]).all(0)
    dropped = len(keep) - int(keep.sum())
    if 2 * dropped > len(keep):
        return None  # The fault is in the data as a whole.
    batch = [entry for entry in entries if len(entry.tensor) == len(keep)]
    change = KeepRows(
        tuple(keep.nonzero().flatten().tolist()), frozenset((id(e.call), id(e.ref)) for e in batch)
    )
    flaw = "a non-finite value" if limit is None else f"a value beyond {limit:g}"
    summary = f"drop each sample that holds {flaw} ({dropped} of these {len(keep)})"
    edits = pasting.edits_or_none(lambda: _lines(batch, spoiled, limit, names))
    return Treatment(summary, change, edits if reaches_loss else (), lasts=False)


def _lines(batch: list[Entry], spoiled: list[Entry], limit: float | None, names: Names) -> Edit:
    files = {entry.call.site.span().file if entry.call.site else None for entry in batch}
    if len(files) > 1 or (file := files.pop()) is None:
        raise Unpastable
    source = SourceFile(file)
    nodes = {id(entry): _variable(source, entry, names) for entry in batch}
    if len({source.scope(node) for node in nodes.values()}) > 1:
        raise Unpastable
    variables = {source.text(node): node for node in nodes.values()}
    statement = _first_use(source, list(nodes.values()))
    keep = "sound_samples" if binds(source.scope(statement), "keep") else "keep"
    tests = dict.fromkeys(_test(source.text(nodes[id(e)]), limit) for e in spoiled)
    selected = ", ".join(f"{name}[{keep}]" for name in variables)
    lines = [f"{keep} = {' & '.join(tests)}", f"{', '.join(variables)} = {selected}"]
    return source.adding("before", statement, lines)


def _test(name: str, limit: float | None) -> str:
    test = f"{name}.isfinite()" if limit is None else f"({name}.abs() <= {limit:g})"
    return f"{test}.reshape(len({name}), -1).all(1)"


def _variable(source: SourceFile, entry: Entry, names: Names) -> Any:
    call = entry.call
    assert call.site
    node = source.operation(call.site.span())
    args, kwargs = list(call.args), call.kwargs if type(call.kwargs) is dict else {}
    if call.function.kind is Kind.MODULE:
        module, args = next(iter(modules_in(args[:1])), None), args[1:]
        if not pasting.calls_module(node, module, names):
            raise Unpastable
        operands = pasting.operand_nodes(node, None, ())
    elif name_of(node) == call.function.name:
        args = args[::-1] if is_reflected(call.callee) else args
        operands = pasting.operand_nodes(node, call.callee, args)
    else:
        raise Unpastable
    given = [*zip(args, operands, strict=False)]
    given += [(kwargs.get(k.arg), k.value) for k in getattr(node, "keywords", ())]
    found = next((written for value, written in given if value is entry.ref), None)
    while isinstance(found, ast.Call) and isinstance(found.func, ast.Attribute):
        if not _KEEPS_ROWS.fullmatch(found.func.attr):
            raise Unpastable
        found = found.func.value
    is_field = isinstance(found, ast.Subscript) and isinstance(
        getattr(found.slice, "value", None), str
    )
    if not (isinstance(found, ast.Name) or is_field):
        raise Unpastable
    return found


def _first_use(source: SourceFile, nodes: list[Any]) -> Any:
    """The statement before which each of these variables holds this batch's tensor."""
    first = source.statement(min(nodes, key=lambda node: node.lineno))
    last = max(node.lineno for node in nodes)
    loop = next((n for n in source.ancestors(first) if isinstance(n, ast.For | ast.While)), None)
    roots = {name_of(node) or name_of(node.value) or "" for node in nodes}
    stores = [
        node
        for node in ast.walk(source.scope(first))
        if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store) and node.id in roots
    ]
    if any(first.lineno <= node.lineno < last for node in stores):
        raise Unpastable
    # One that is made once, such as a first hidden state, would stay short for every later batch.
    if loop and len({binds(loop, root) for root in roots}) > 1:
        raise Unpastable
    return first
