"""Why one allocation was so large."""

from __future__ import annotations

import ast
import itertools
import math
import re
import statistics
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

from firstfault.findings import Edit, Location
from firstfault.observations.common import Shape
from firstfault.observations.memory import Broadcast, Marker, Operand, Outsized, Sized
from firstfault.training.memory.keepers import Spot
from firstfault.training.memory.scene import Scene
from firstfault.training.memory.shapes import broadcast, is_elementwise, operands_of
from firstfault.training.size_trails import trail_of
from firstfault.watched import expressions, sites, trees
from firstfault.watched.source_file import Unpastable, binds, name_of

_ROUNDING = 0.01  # A device's allocator gives sizes to three digits.
_BLOWN_UP = 16  # Times the larger operand. A bias or a mask is broadcast, and adds nothing.
_LEAST_MARKER = 9999  # The smallest that people write.
_SPARSE = 20  # Times the number of distinct values. Classes are numbered without such gaps.
_MOST_READ = 8  # Arrays of integers; a cap on time.
_MOST_SIZES, _LONGEST_TEXT = 6, 120  # Caps on time, and on a sentence.
_UNUSUAL = 1.5  # Times the median. Attention then takes over twice its memory.
_OUTLIER = 8  # The same where there are only the batch's own samples to go by.
_PADS = re.compile(r"pad|stack|zeros|full|max")
_TOKENISES = re.compile(r"tok|encode", re.IGNORECASE)


def fills(shape: Shape, requested: int | None) -> bool:
    """Whether a tensor of this shape, in some type, is as large as that."""
    sizes = (math.prod(shape) * width for width in (1, 2, 4, 8, 16))
    return bool(requested) and any(abs(n / (requested or 1) - 1) <= _ROUNDING for n in sizes)


def find_broadcast(scene: Scene, *, could_fit: bool) -> Broadcast | None:
    """If a result of that size `could_fit`, an operand that is gone may have been as large."""
    for pair, nodes, spot in _pairs(scene):
        with suppress(ValueError):
            shape = broadcast(*(operand.shape for operand in pair))
            largest = max(math.prod(operand.shape) for operand in pair)
            if math.prod(shape) >= _BLOWN_UP * largest and fills(shape, scene.refusal.requested):
                return _broadcast(pair, shape, nodes, spot)
    return _square(scene) if is_elementwise(scene.expression) and not could_fit else None


def _square(scene: Scene) -> Broadcast | None:
    """An operand is gone. An elementwise result of n * n elements still shows what it was."""
    nodes = [node for node in operands_of(scene.expression) if not scene.shapes.is_module(node)]
    known = [scene.shapes.operand(node) for node in nodes]
    shapes = [o.shape for o in known if o] or [scene.meter.shape(t)[:1] for t in scene.inputs()[:1]]
    if len(nodes) != 2 or len(shapes) != 1 or not shapes[0] or shapes[0][1:] not in ((), (1,)):
        return None
    length = shapes[0][0]
    if length < _BLOWN_UP or not fills((length, length), scene.refusal.requested):
        return None
    if not any(known):
        return Broadcast(operands=None, shape=(length, length), column=None)
    other = (length,) if shapes[0][1:] else (length, 1)
    first, second = (
        scene.with_maker(node, found) if found else Operand(ast.unparse(node), "", other)
        for node, found in zip(nodes, known, strict=True)
    )
    return _broadcast((first, second), (length, length), nodes, scene.statement)


def _pairs(scene: Scene) -> Iterator[tuple[tuple[Operand, Operand], list[Any], Spot | None]]:
    """Those of the failing call. Then those of what it was given, which has fitted once."""
    statement, op = scene.statement, scene.op() or ""
    if not re.search(r"matmul|mm$|linear|conv|einsum|cdist|outer", op, re.IGNORECASE):
        for pair in itertools.combinations(scene.operands(), 2):
            yield pair, operands_of(scene.expression), statement
    if statement is None:
        return
    names = {node.id for node in ast.walk(statement.node) if isinstance(node, ast.Name)}
    body = getattr(statement.parent, "body", [])
    before = [
        s for s in body if s.lineno < statement.node.lineno and any(binds(s, n) for n in names)
    ]
    for each in [statement.node, *before[::-1]]:
        for nodes in map(operands_of, filter(is_elementwise, ast.walk(each))):
            found = [scene.with_maker(n, o) for n in nodes if (o := scene.shapes.operand(n))]
            if len(found) == 2:
                yield (found[0], found[1]), nodes, statement.at(each)


def _broadcast(
    pair: tuple[Operand, Operand], shape: Shape, nodes: list[Any], spot: Spot | None
) -> Broadcast:
    columns = (a for a, b in (pair, pair[::-1]) if a.shape == (*b.shape, 1))
    column, edit = next(columns, None), None
    if any(re.search(r"None|newaxis|unsqueeze|\.(m?T|t\()", each.name or "") for each in pair):
        column = None  # The line itself asks for all pairs.
    if column and spot:
        node = next((node for node in nodes if ast.unparse(node) == column.name), None)
        edit = _squeezed(spot, node) if node else None
    return Broadcast(operands=pair, shape=shape, column=column, edit=edit)


def _squeezed(spot: Spot, node: Any) -> Edit | None:
    with suppress(Unpastable):
        return spot.file.replacing([spot.file.change(node, f"{spot.file.atom(node)}.squeeze(-1)")])
    return None


def find_marker(scene: Scene) -> Marker | None:
    """A size of one more than the largest of some integers, as `one_hot` and `bincount` take."""
    requested, statement = scene.refusal.requested, scene.statement
    reads = [*map(scene.shapes.value, expressions.reads(statement.node))] if statement else []
    sizes = {*(scene.refusal.shape or ()), *(value for value in reads if type(value) is int)}
    for frame in scene.frames[
        : next((n for n, f in enumerate(scene.frames) if sites.is_users(f)), 0)
    ]:
        sizes |= {value for value in sites.variables_of(frame).values() if type(value) is int}
    arrays = {id(a): a for a in (*scene.arrays, *reads, *scene.batch(), *scene.scope.values())}
    integers = (a for a in arrays.values() if scene.census.is_array(a))
    integers = (a for a in integers if _is_integer(scene, a) or any(a is b for b in reads))
    for array in itertools.islice(integers, _MOST_READ):
        rows = scene.numbers(array)
        distinct = sorted(set(_flat(rows))) if rows and requested else [0]
        top, shape = distinct[-1], scene.census.describe(array).shape
        is_whole = all(type(n) is int or (type(n) is float and n.is_integer()) for n in distinct)
        if not (rows and requested and is_whole) or top < max(
            _LEAST_MARKER, _SPARSE * len(distinct)
        ):
            continue
        top = int(top)
        if top + 1 in sizes or requested % (top + 1) == 0 or fills((*shape, top + 1), requested):
            position = next(n for n, row in enumerate(rows) if top in _flat([row]))
            return Marker(
                operand=scene.described(array),
                value=top,
                runner_up=int(distinct[-2]) if len(distinct) > 1 else None,
                distinct=len(distinct),
                sample=scene.sample(position, len(rows)),
                written_at=tuple(_where_written(scene, top)),
            )
    return None


def _is_integer(scene: Scene, array: Any) -> bool:
    return "int" in scene.census.describe(array).dtype


def _flat(rows: list[Any]) -> list[Any]:
    while rows and type(rows[0]) is list:
        rows = list(itertools.chain.from_iterable(rows))
    return rows


def _where_written(scene: Scene, value: int) -> Iterator[Location]:
    """Where a constant of this value is used, and then where it is defined."""
    spots = [s for s in scene.sources.spots(ast.Constant) if type(s.node.value) is int]
    scope = {
        name: held for name, held in scene.scope.items() if type(held) is int and held == value
    }
    names = [s for s in scene.sources.spots(ast.Name) if s.node.id in scope]
    uses = [spot for spot in names if isinstance(spot.node.ctx, ast.Load)]
    literals = [spot for spot in spots if spot.node.value == value]
    return (spot.location() for spot in (*uses[:1], *literals, *names))


def find_sized(scene: Scene) -> Sized | None:
    """A factory or a constructor, whose arguments multiply to the request."""
    call, statement = scene.expression, scene.statement
    if not (isinstance(call, ast.Call) and statement):
        return None
    given = [(node, size) for node, size in scene.shapes.sizes(call) if size > 1][:_MOST_SIZES]
    choices = (c for n in range(len(given), 0, -1) for c in itertools.combinations(given, n))
    for chosen in (*choices, *((one, one) for one in given)):  # As for `eye`.
        if fills(shape := tuple(size for _, size in chosen), scene.refusal.requested):
            node, largest = max(chosen, key=lambda pair: pair[1])
            origins = scene.sources.origins
            spots = origins.sources.nodes(statement.path, type(node))
            start = next(
                n for n in spots if (n.lineno, n.col_offset) == (node.lineno, node.col_offset)
            )
            users = (e for e in scene.entries if sites.is_users(e.tb_frame))
            lines = (sites.site_at(e.tb_frame.f_code, e.tb_lasti, e.tb_lineno) for e in users)
            callers = [*filter(None, map(origins.call_at, lines))]
            trail = trail_of(origins, statement.at(start).origin, largest, callers, None)
            links = tuple(
                spot.link()
                for spot in trail
                if not isinstance(spot.node, ast.Constant) or spot.name
            )
            text = ast.unparse(statement.node if isinstance(statement.node, ast.Assign) else call)
            return Sized(shape=shape, statement=text[:_LONGEST_TEXT], trail=links)
    return None


def find_outsized(scene: Scene) -> Outsized | None:
    inputs = scene.inputs()
    if not inputs:
        return _unpadded(scene)
    tensor, shape = inputs[0], scene.meter.shape(inputs[0])
    earlier = [other for other in scene.usual_shapes() if len(other) == len(shape)]
    usual = tuple(map(statistics.median_low, zip(*earlier, strict=True)))
    axes = [
        axis
        for axis in range(len(usual))
        if shape[axis] >= _UNUSUAL * usual[axis] and shape[axis] > max(s[axis] for s in earlier)
    ]
    axis = max(axes, key=lambda n: shape[n] / max(1, usual[n]), default=None)
    is_batch = axis == 0 and (
        len(shape) == 1
        or scene.sample(0, shape[0]) is not None
        or len({other[0] for other in earlier}) <= 2  # A full batch, and the last.
    )
    along = 1 if axis is None else axis
    lengths = [] if is_batch or along >= len(shape) else _lengths(scene, tensor, along)
    longest = max(range(len(lengths)), key=lengths.__getitem__, default=0)
    others = lengths[:longest] + lengths[longest + 1 :]
    stands_out = bool(others) and lengths[longest] >= _UNUSUAL * statistics.median(others)
    if axis is None and not (
        others and lengths[longest] >= _OUTLIER * statistics.median(others) > 0
    ):
        return None
    operand = scene.described(tensor)
    return Outsized(
        operand=operand,
        axis=along,
        usual=statistics.median_low(others) if axis is None else usual[axis],
        usual_shape=None if axis is None else usual,
        others=max(others) if stands_out else None,
        sample=scene.sample(longest, len(lengths)) if stands_out or len(lengths) == 1 else None,
        made_at=tuple(
            filter(None, _batch_lines(scene) if is_batch else _data_lines(scene, operand))
        ),
        is_batch=is_batch,
    )


def _unpadded(scene: Scene) -> Outsized | None:
    """The batch itself could not be made."""
    for frame in scene.frames[
        : 1 + next((n for n, f in enumerate(scene.frames) if sites.is_users(f)), 0)
    ]:
        for value in sites.variables_of(frame).values():
            items = trees.contents(value) if type(value) in (list, tuple) else ()
            if len(items) > 1 and all(map(scene.census.is_array, items)):
                lengths = [(scene.census.describe(item).shape or (1,))[0] for item in items]
                *others, longest = sorted(lengths)
                if longest >= _OUTLIER * statistics.median(others):
                    position = lengths.index(longest)
                    return Outsized(
                        operand=scene.described(items[position]),
                        axis=0,
                        usual=statistics.median_low(others),
                        usual_shape=None,
                        others=others[-1],
                        sample=scene.sample(position, len(items)),
                    )
    return None


def _lengths(scene: Scene, tensor: Any, axis: int) -> list[int]:
    """Of each sample along this axis, without the padding at either end."""
    shape = scene.meter.shape(tensor)
    across = int(axis == 0)
    if len(shape) < 2:
        return [shape[0]]
    if axis > 1 or len(shape) > 2:
        tensor = tensor[tuple(slice(None) if n in (across, axis) else 0 for n in range(len(shape)))]
    rows = scene.numbers(tensor) or []
    return [_unpadded_length(row) for row in (zip(*rows, strict=True) if across else rows)]


def _unpadded_length(row: Any) -> int:
    ends = (next(itertools.groupby(end))[1] for end in (row, reversed(row)))
    padding = max(sum(1 for _ in run) for run in ends)
    return len(row) - padding if padding > 1 else len(row)


def _batch_lines(scene: Scene) -> list[Location | None]:
    return [scene.loader_line() if scene.batch() else None, scene.call_line()]


def _data_lines(scene: Scene, operand: Operand) -> list[Location | None]:
    """Where a sample could be cut."""
    found: list[Location | None] = []
    for code in scene.data_code():
        spots = scene.sources.spots((ast.Call, ast.Return), code.co_filename)
        lines = {line for *_, line in code.co_lines()}
        own = [spot for spot in spots if spot.node.lineno in lines]
        pads = [
            s for s in own if isinstance(s.node, ast.Call) and _PADS.match(name_of(s.node) or "")
        ]
        pads.sort(key=lambda spot: name_of(spot.node) == "max")
        found += [
            spot.location()
            for spot in (pads or [s for s in own if isinstance(s.node, ast.Return)] or own)[:1]
        ]
    for call in scene.sources.spots(ast.Call):
        name, words = name_of(call.node) or "", {keyword.arg for keyword in call.node.keywords}
        if (
            _TOKENISES.match(name)
            and name.islower()
            and call.node.args
            and "truncation" not in words
        ):
            found.append(call.location())
            break
    made = operand.maker.location if operand.maker else None
    is_loaded = any(map(scene.census.is_tensor, scene.batch()))
    return found or [made, scene.loader_line() if is_loaded else None, scene.call_line()]
