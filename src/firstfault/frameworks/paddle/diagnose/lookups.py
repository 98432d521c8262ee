"""Indices outside their tables. Some lookups raise; others read past the end in silence."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from paddle import Tensor, nn

from firstfault.findings import Finding
from firstfault.frameworks.paddle.base import private, values
from firstfault.frameworks.paddle.base.kernels import Kind
from firstfault.frameworks.paddle.program.records import Program
from firstfault.frameworks.paddle.record.recorder import Failure, Recorder
from firstfault.frameworks.paddle.record.tape import Call
from firstfault.observations.index import BadIndex, Use
from firstfault.observations.misuse import UnboundedScores
from firstfault.rules.index import judge_index
from firstfault.rules.misuse import judge_unbounded
from firstfault.training.run import Run
from firstfault.watched import sites

SILENT = ("embedding", "embedding_with_scaled_gradient", "index", "index_put")

_UNNOTICED = (
    "Paddle does not check this index: it reached outside the tensor, and the program went on."
)
_NO_PADDING = -1
# For kernels that take a table, an index and perhaps an axis: the place of the axis.
_ALONG_AXIS = {
    "gather": 2,
    "index_select": 2,
    "take_along_axis": 2,
    "put_along_axis": 3,
    "index_add": 3,
    "scatter": None,
    "index_sample": None,
}
_SELECTIONS = ("gather", "index_select")
_BASIC = frozenset(map(type, (0, slice(0), None, ...)))


class Lookup(NamedTuple):
    use: Use
    index: Any  # A tensor, an array or a number.
    size: int
    table: Tensor | None = None
    dim: int | None = None
    lowest: int = 0
    ignored: int | None = None

    def numbers(self) -> Any:
        """None for a mask, or for soft labels."""
        index = self.index
        if isinstance(index, Tensor):
            index = (
                index.numpy() if private.is_plain(index) and not values.is_float(index) else None
            )
        return index if index is not None and index.dtype.kind in "iu" and index.size else None


class Lookups:
    def __init__(self, run: Run, recorder: Recorder, program: Program) -> None:
        self._run = run
        self._recorder = recorder
        self._program = program
        self._found: dict[object, Finding] = {}  # By the place of the lookup.

    def check(self, call: Call, args: Any) -> None:
        """Before the lookup, which may well end in a crash."""
        for lookup in _lookups(call.kernel.name, args):
            if not _is_silent(lookup, args) or (numbers := lookup.numbers()) is None:
                continue
            if lookup.lowest <= numbers.min() and numbers.max() < lookup.size:
                continue
            if (mask := _outside(lookup, numbers)).any():
                call.reads_out_of_bounds = True
                if (place := _place(call)) not in self._found:
                    self._found[place] = self._judge(call, lookup, numbers, mask, None)
                self._run.reporter.publish(self._found[place], _UNNOTICED)

    def behind(self, calls: Sequence[Call]) -> Finding | None:
        """What a lookup read in error can be anything, a NaN too."""
        return next((self._found[_place(c)] for c in calls if c.reads_out_of_bounds), None)

    def explains(self, failure: Failure, error: BaseException, aftermath: str) -> bool:
        frames = [entry.tb_frame for entry in sites.traceback_entries(error.__traceback__)]
        for lookup in _lookups(failure.call.kernel.name, failure.args):
            numbers = lookup.numbers()
            if numbers is not None and (mask := _outside(lookup, numbers)).any():
                finding = self._judge(failure.call, lookup, numbers, mask, frames)
                self._run.reporter.publish(finding, aftermath)
                return True
        if failure.call.kernel.name == "bce_loss":
            low, high = values.finite_range(values.array(failure.args[0]))
            if low is not None and high is not None and (low < 0 or high > 1):
                loss, step = failure.call.maker(), self._run.step
                seen = UnboundedScores(step=step, loss=loss, is_target=False, span=(low, high))
                self._run.reporter.publish(judge_unbounded(seen), aftermath)
                return True
        return False

    def _judge(self, call: Call, lookup: Lookup, numbers: Any, mask: Any, frames: Any) -> Finding:
        from firstfault.frameworks.paddle.base.names import Names
        from firstfault.frameworks.paddle.fixes.preparing import with_larger_table
        from firstfault.frameworks.paddle.replay.first_operation import place_of
        from firstfault.training import arrays

        names = Names(frames)
        table = lookup.table
        maker = (
            self._recorder.tape.maker_of(lookup.index) if isinstance(lookup.index, Tensor) else None
        )
        is_own = maker is not None and maker.site is call.site  # A reshape inside the function.
        data = None if lookup.use is Use.OTHER else self._data_behind(lookup)
        is_whole = data is not None and data.size >= arrays.FEWEST_BATCHES * numbers.size
        bad = BadIndex(
            step=self._run.step,
            use=lookup.use,
            size=lookup.size,
            count=int(mask.sum()),
            population=arrays.extent(data, lookup.ignored) if is_whole else None,
            is_whole=is_whole,
            dim=lookup.dim,
            ignore_index=lookup.ignored if lookup.use is Use.CLASS else None,
            table=None if table is None or lookup.use is Use.CLASS else names.label(table),
            table_shape=() if table is None else tuple(table.shape),
            table_created_at=sites.location_of(self._creation(table)),
            maker=maker.maker() if maker and not is_own else None,
            has_sibling=lookup.use is Use.EMBEDDING and _has_outputs(names.roots(), lookup.size),
            **arrays.of_index(numbers, values.first_true(mask), lookup.ignored),
            **place_of(call, names),
        )
        return with_larger_table(judge_index(bad), bad, self._creation(table))

    def _data_behind(self, lookup: Lookup) -> Any:
        """The numbers from which the indices were selected."""
        tape = self._recorder.tape
        slot = tape.find(lookup.index) if isinstance(lookup.index, Tensor) else None
        for call in reversed(tape.select([], [slot]) if slot else []):
            selects = call.kernel.kind is Kind.VIEW or call.kernel.name in _SELECTIONS
            if slot and slot in call.outputs and selects and call.inputs:
                slot = call.inputs[0]
        data = None if slot is None else slot.ref()
        return None if data is None else lookup._replace(index=data).numbers()

    def _creation(self, table: Tensor | None) -> sites.Site | None:
        """For class scores, that of the last weight that they passed through."""
        creations, tape = self._program.creations, self._recorder.tape
        if table is None:
            return None
        if created := creations.get(table):
            return created.site
        slot = tape.find(table)
        for call in reversed(tape.select([], [slot]) if slot else []):
            for weight in (
                s.pinned for s in call.inputs if s.is_parameter and s.pinned is not None
            ):
                created = creations.get(weight)
                fits = set(weight.shape) & set(table.shape[1:])
                return created.site if created and fits else None
        maker = tape.maker_of(table)
        return maker.site if maker else None


def _has_outputs(models: Sequence[Any], size: int) -> bool:
    layers = (layer for model in models for layer in model.sublayers(include_self=True))
    return any(isinstance(layer, nn.Linear) and layer.weight.shape[1] == size for layer in layers)


def _place(call: Call) -> object:
    return call.site, id(call.layer.layer) if call.layer else None


def _outside(lookup: Lookup, numbers: Any) -> Any:
    return ((numbers < lookup.lowest) | (numbers >= lookup.size)) & (numbers != lookup.ignored)


def _is_silent(lookup: Lookup, args: Any) -> bool:
    """Where Paddle raises, the program may catch that, so only the exception is judged."""
    if lookup.use is not Use.EMBEDDING:
        return bool(lookup.index.ndim)
    has_padding = len(args) > 2 and args[2] != _NO_PADDING
    return has_padding or not args[1].place.is_cpu_place()


def _lookups(kernel: str, args: Any) -> Iterator[Lookup]:
    name = kernel.rstrip("_")
    if len(args) < 2 or not isinstance(args[0], Tensor):
        return
    first, second = args[:2]
    if name in ("index", "index_put"):
        yield from _subscripts(first, second if type(second) is tuple else (second,))
    elif name == "one_hot":
        yield Lookup(Use.CLASS, first, int(second))
    elif not isinstance(second, Tensor):
        return
    elif name.startswith("embedding"):
        # Paddle takes -1 for the padding id, where there is none, and gives zeros for it.
        ignored = _NO_PADDING if len(args) > 2 and args[2] == _NO_PADDING else None
        yield Lookup(Use.EMBEDDING, first, second.shape[0], second, ignored=ignored)
    elif name == "cross_entropy_with_softmax":
        yield Lookup(Use.CLASS, second, first.shape[args[6]], first, ignored=args[5])
    elif name == "nll_loss":
        yield Lookup(Use.CLASS, second, first.shape[1], first, ignored=args[3])
    elif name == "gather_nd":
        for dim in range(min(second.shape[-1], first.ndim)):
            size = first.shape[dim]
            yield Lookup(Use.OTHER, second[..., dim], size, first, dim, -size)
    elif name in _ALONG_AXIS:
        place = _ALONG_AXIS[name]
        dim = int(args[place]) if place and place < len(args) else int(name == "index_sample")
        size = first.shape[dim]
        yield Lookup(Use.OTHER, second, size, first, dim, 0 if place is None else -size)


def _subscripts(table: Tensor, items: tuple[Any, ...]) -> Iterator[Lookup]:
    if _BASIC.issuperset(map(type, items)):
        return
    shape = table.shape
    widths = [_width(item) for item in items]
    spare = len(shape) - sum(widths)
    starts = itertools.accumulate(
        (spare if item is ... else width for item, width in zip(items, widths, strict=True)),
        initial=0,
    )
    for item, dim in zip(items, starts, strict=False):
        if hasattr(item, "ndim") and 0 <= dim < len(shape) and math.prod(shape):
            yield Lookup(Use.OTHER, item, shape[dim], table, dim, -shape[dim])


def _width(item: Any) -> int:
    """How many dimensions one part of a subscript takes up."""
    if item is None or item is ... or type(item) is bool:
        return 0
    return int(item.ndim) if str(getattr(item, "dtype", "")).endswith("bool") else 1
