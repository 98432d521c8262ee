"""Where the source puts one array in another order, and not the one that goes with it.

This only says where. That the labels do not belong to their inputs has been measured by then.
"""

from __future__ import annotations

import ast
from collections.abc import Iterator
from typing import Any, NamedTuple

from firstfault.observations.learning import LABELS, Reordering
from firstfault.watched.origins import Origins, Spot
from firstfault.watched.source_file import name_of

_OF_DATA = ("shuffle", "permutation", "permuted", "sorted", "sort", "sort_values", "sample")
_OF_INDICES = ("randperm", "permutation", "argsort", "randint", "integers", "choice", "sample")
_COUNTING = ("range", "arange")
_KEEPING = ("tolist", "split", "chunk", "to", "long", "list", "tensor", "from_numpy", "enumerate")


class _Lone(NamedTuple):
    spot: Spot
    name: str
    scope: Any


def lone_reorderings(origins: Origins) -> list[Reordering]:
    """Two that reorder a pair of arrays separately, or one that leaves its partner as it is."""
    for file in origins.files:
        if (source := origins.sources.file(file)) is None:
            continue
        calls = origins.sources.nodes(file, ast.Call)
        lone = [one for call in calls for one in _lone(file, source, call)]
        for one in lone:
            others = [o for o in lone if o.scope is one.scope and o.name != one.name]
            partners = _partners(source, one.name)
            pair = next((o for o in others if o.name in partners or _is_pair(one, o)), None)
            if pair:
                return [_told(one, pair.name), _told(pair, one.name)]
        for one in lone:
            if partners := _partners(source, one.name) or _sliced_beside(source, one):
                return [_told(one, partners[0])]
    return []


def _told(one: _Lone, partner: str) -> Reordering:
    is_sort = str(name_of(one.spot.node)).startswith("sort")
    return Reordering(one.spot.link(), one.name, partner, is_random=not is_sort)


def _is_pair(one: _Lone, other: _Lone) -> bool:
    is_alike = name_of(one.spot.node) == name_of(other.spot.node)
    return is_alike and abs(one.spot.node.lineno - other.spot.node.lineno) <= 1


def _lone(file: str, source: Any, call: ast.Call) -> Iterator[_Lone]:
    function, scope = name_of(call), source.scope(call)
    subject = None
    if function in _OF_DATA:
        is_method = function in ("sort", "sort_values", "sample") and not call.args
        given = [getattr(call.func, "value", None)] if is_method else call.args
        names = filter(None, map(_name, given))
        arrays = [name for name in names if not name.isupper() or name in ("X", "Y")]
        if len(arrays) > 1 and function == "shuffle":
            return  # scikit-learn's shuffles them together.
        subject = arrays[0] if arrays else None
    elif function not in _OF_INDICES:
        return
    statement, parent = source.statement(call), source.parent(call)
    holders = {subject} if subject and isinstance(statement, ast.Expr) else set()
    if not isinstance(parent, ast.Subscript) or parent.value is call:
        holders |= _assigned(statement, call)
    uses = _indexed(source, scope, call, holders)
    if len({name for name, _ in uses}) == 1 and uses[0][0]:
        yield _Lone(Spot(file, uses[0][1]), uses[0][0], scope)
    elif not uses and subject and not _counts(source, subject):
        yield _Lone(Spot(file, call), subject, scope)


def _indexed(source: Any, scope: Any, call: Any, holders: set[str]) -> list[tuple[str, Any]]:
    """The arrays that are indexed with this call's result, each with the expression."""
    holders = set(holders)
    is_attribute = any(
        isinstance(n, ast.Attribute) for n in getattr(source.statement(call), "targets", ())
    )
    nodes = [
        n
        for n in (source.nodes() if is_attribute else ast.walk(scope))
        if hasattr(n, "lineno") or isinstance(n, ast.comprehension)
    ]
    uses = []

    def holds(node: Any) -> bool:
        while isinstance(node, ast.Subscript | ast.Call) and node is not call:
            if isinstance(node, ast.Subscript):
                node = node.value
            elif name_of(node) in _KEEPING:
                node = (
                    node.args[0]
                    if node.args and holds(node.args[0])
                    else getattr(node.func, "value", None)
                )
            else:
                return False
        return node is call or _name(node) in holders

    for _ in range(2):  # `order`, then `chosen = order[a:b]`, then `for i in chosen`.
        for node in nodes:
            value = getattr(node, "iter", None) or getattr(node, "value", None)
            if isinstance(node, ast.Assign | ast.For | ast.comprehension) and holds(value):
                holders |= _assigned(node, value)
    for node in nodes:
        if isinstance(node, ast.Subscript) and not holds(node.value):
            index = node.slice.elts[0] if isinstance(node.slice, ast.Tuple) else node.slice
            if holds(index):
                uses.append((_name(node.value) or "", node))
    return uses


def _assigned(statement: Any, value: Any) -> set[str]:
    targets = getattr(statement, "targets", None) or [getattr(statement, "target", None)]
    whole = getattr(statement, "value", None)
    if isinstance(whole, ast.Tuple) and isinstance(targets[0], ast.Tuple):
        pairs = zip(targets[0].elts, whole.elts, strict=False)
        targets = [target for target, part in pairs if value in ast.walk(part)]
    parts = (part for target in targets for part in getattr(target, "elts", [target]))
    return set(filter(None, map(_name, parts)))


def _counts(source: Any, name: str) -> bool:
    """Whether it holds indices, or a number of them."""
    for node in source.nodes():
        if isinstance(node, ast.Assign) and name in _assigned(node, node.value):
            calls = {name_of(n) for n in ast.walk(node.value) if isinstance(n, ast.Call)}
            is_number = isinstance(node.value, ast.Constant)
            if is_number or (calls and calls <= {*_COUNTING, "list", "len"}):
                return True
    return False


def _partners(source: Any, name: str) -> list[str]:
    """Arrays that stand beside this one: in a pair, a data set or `zip`."""
    found = []
    for node in source.nodes():
        function = str(name_of(node)) if isinstance(node, ast.Call) else ""
        is_zipped = function in ("zip", "TensorDataset")
        parts = getattr(node, "args", ()) if is_zipped or function.endswith("Dataset") else ()
        parts = node.elts if isinstance(node, ast.Tuple) else parts
        names = [_array(part) for part in parts]
        if name in names:
            is_indexed = all(any(isinstance(n, ast.Subscript) for n in ast.walk(p)) for p in parts)
            others = [other for other in names if other and other != name]
            if len(others) == 1 and (
                is_zipped or is_indexed or any(map(LABELS.search, [name, *others]))
            ):
                found += others
    if not found and LABELS.search(name):
        return ["the inputs"]
    return found


def _sliced_beside(source: Any, one: _Lone) -> list[str]:
    """In `x = inputs[order]`, the array that the next or the last statement takes a part of."""
    own = source.statement(one.spot.node)
    if not (isinstance(one.spot.node, ast.Subscript) and isinstance(own, ast.Assign)):
        return []
    used = {_name(node) for node in ast.walk(own)}
    nearby = (n for n in source.nodes() if isinstance(n, ast.Assign) and n is not own)
    parts = (
        n.value
        for n in nearby
        if abs(n.lineno - own.lineno) == 1 and _name(n.targets[0]) not in used
    )
    names = (_array(part) for part in parts if isinstance(part, ast.Subscript))
    return [name for name in names if name and name not in used]


def _array(node: Any) -> str | None:
    """Under subscripts and conversions."""
    while isinstance(node, ast.Subscript | ast.Call):
        if isinstance(node, ast.Subscript):
            node = node.value
        else:
            is_method = isinstance(node.func, ast.Attribute) and not node.args
            node = getattr(node.func, "value", None) if is_method else next(iter(node.args), None)
    return _name(node)


def _name(node: Any) -> str | None:
    """`self.labels` and `labels` are taken to be the same."""
    return node.attr if isinstance(node, ast.Attribute) else getattr(node, "id", None)
