"""The reference's tensors, on the disk, and found again by their values."""

from __future__ import annotations

import functools
import itertools
import math
from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from firstfault.compare import metrics
from firstfault.compare.alignment import windows
from firstfault.compare.alignment.program import Node
from firstfault.compare.alignment.windows import Frame, Window
from firstfault.compare.metrics import Array
from firstfault.errors import UsageError
from firstfault.observations.common import Shape
from firstfault.observations.divergence import Difference

_SMALL_BYTES = 4096
_SAMPLE = 256
_MOST_AXES = 5
_SMALLEST_SLICE = 4  # Fewer values may agree by chance.
_MOST_SLICES = 64


@dataclass(frozen=True)
class Link:
    """A tensor of the reference, with its axes in the order that the candidate has them."""

    index: int
    axes: Shape | None = None
    window: Window | None = None  # If only a slice of one is to equal the other.
    clears: bool = False  # Whether putting the slice in leaves zeros around it.
    earlier: Link | None = None  # Another slice of the same tensor, to put in too.


class Archive:
    def __init__(self, file: Path) -> None:
        self.nodes: list[Node] = []
        self.written: set[object] = set()  # The expressions of its source.
        self._path = file
        self._places: list[Array | tuple[int, np.dtype[np.generic], Shape]] = []
        self._by_size: dict[int, list[tuple[int, float]]] = defaultdict(list)
        self._samples: dict[Link, Array] = {}
        self._by_shape: dict[tuple[Shape, bool], list[int]] = defaultdict(list)
        self._slices: dict[tuple[Shape, bool, Window], tuple[Array, Array]] = {}
        self._fed: set[int] = set()
        self._widths: set[int] = set()  # The sizes of the weight matrices.
        self._end = 0
        file.write_bytes(b"")

    def add(self, node: Node, array: Array) -> None:
        self.nodes.append(node)
        if node.operation.location:
            self.written.add(node.operation.expression)
        is_weight = node.operation.is_stored and not node.is_input
        if not is_weight:
            self._by_size[array.size].append((node.index, _magnitude(array)))
        elif array.ndim > 1:
            self._widths.update(n for n in array.shape if n > 1)
        if node.is_input or not self._fed.isdisjoint(node.parents):
            self._fed.add(node.index)
            self._by_shape[array.shape, metrics.is_float(array)].append(node.index)
        if is_weight or array.nbytes <= _SMALL_BYTES:
            self._places.append(array if is_weight else array.copy())
            return
        try:
            with self._path.open("ab") as file:
                np.ascontiguousarray(array).tofile(file)
        except OSError as error:
            raise UsageError(
                f"the reference's activations do not fit in {self._path.parent} ({error}); "
                "use a shorter input, or set TMPDIR"
            ) from None
        self._places.append((self._end, array.dtype, array.shape))
        self._end += array.nbytes

    def array(self, index: int) -> Array:
        place = self._places[index]
        if not isinstance(place, tuple):
            return place
        offset, dtype, shape = place
        return np.asarray(np.memmap(self._path, dtype, "r", offset, shape))

    def value(self, link: Link, shape: Shape) -> Array:
        return self._arranged(link).reshape(shape)

    def fits(self, link: Link, array: Array) -> bool:
        size = self.array(link.index).size
        if link.window is None:
            return size == array.size
        return (math.prod(link.window.theirs), math.prod(link.window.ours)) == (size, array.size)

    def paired(self, link: Link, array: Array, whole: Array | None = None) -> tuple[Array, Array]:
        """What of the reference's tensor, or of `whole` in its place, is to equal what of this."""
        whole = self.array(link.index) if whole is None else whole
        if link.window:
            return link.window.of_reference(whole), link.window.of_candidate(array)
        return _arranged(link, whole).reshape(array.shape), array

    def put_in(self, link: Link, array: Array) -> Array:
        """This tensor, with the reference's values wherever that has some for it."""
        if link.window is None:
            return self.value(link, array.shape)
        result = np.array(np.zeros_like(array) if link.clears else array, order="C")
        part: Link | None = link
        while part:
            expected, got = self.paired(part, result)
            got[...], part = expected, part.earlier
        return result

    def within(self, frame: Frame, index: int, shape: Shape) -> list[Link]:
        """Each way in which this tensor, or a slice in that frame, could be one of that shape."""
        own = self.nodes[index].operation.shape
        found = [w for w in windows.within(frame, own, shape) if self._may_cut(w)]
        is_known = [windows.frame_of([w]).keys() <= frame.keys() for w in found]
        found = list(itertools.compress(found, is_known)) or found
        whole = [] if any(is_known) else list(self.links(index, shape))
        return whole or [Link(index, window=window) for window in found]

    def links(self, index: int, shape: Shape) -> Iterator[Link]:
        """Each way in which this tensor could be one of that shape."""
        own = tuple(n for n in self.nodes[index].operation.shape if n != 1)
        wanted = tuple(n for n in shape if n != 1)
        if math.prod(own) != math.prod(wanted):
            return
        if own == wanted:
            yield Link(index)
        if sorted(own) == sorted(wanted) and len(own) <= _MOST_AXES:
            for axes in itertools.islice(itertools.permutations(range(len(own))), 1, None):
                if tuple(own[axis] for axis in axes) == wanted:
                    yield Link(index, axes)
        if own != wanted:
            yield Link(index)

    def estimate(self, link: Link, array: Array) -> float:
        """The error on a sample of the elements."""
        if link not in self._samples:
            self._samples[link] = _sample(self._arranged(link))
        return metrics.error(self._samples[link], _sample(array))

    def difference(self, link: Link, array: Array) -> Difference:
        found = metrics.difference(*self.paired(link, array))
        if (window := link.window) and len(found.where) == len(window.ours) == array.ndim:
            starts = (part.start or 0 for part in window.in_candidate)
            return replace(found, where=tuple(map(sum, zip(starts, found.where, strict=True))))
        return found

    def matches(self, array: Array, limit: float) -> tuple[list[Link], Difference | None]:
        """The tensors that have these values, nearest first, and the difference from that one."""
        size, near = _magnitude(array), []
        for index, other in self._by_size.get(array.size, ()):
            if abs(size - other) <= limit * other:
                scored = [(self.estimate(k, array), k) for k in self.links(index, array.shape)]
                error, link = min(scored, key=lambda pair: pair[0])
                near += [(error, link)] if error <= 2 * limit else []
        links = [link for _, link in sorted(near, key=lambda pair: pair[0])]
        for n, link in enumerate(links[:3]):
            if (found := self.difference(link, array)).error <= limit:
                return links[n:], found
        return [], None

    def slices(self, array: Array, limit: float) -> list[Link]:
        """The tensors that hold this one, or that it holds, as far as a sample tells."""
        found, is_float, array = [], metrics.is_float(array), np.ascontiguousarray(array)
        for (shape, kind), indices in self._by_shape.items():
            for layout in windows.layouts(shape, array.shape) if kind == is_float else ():
                is_telling = layout.is_nested and math.prod(layout.overlap) >= _SMALLEST_SLICE
                if not (is_telling and self._may_cut(layout)):
                    continue
                if (key := (shape, kind, layout)) not in self._slices:
                    made = [
                        windows.sampled(self.array(n), layout, is_reference=True) for n in indices
                    ]
                    stack = np.stack(made)
                    # All ones or all zeros would be found anywhere.
                    self._slices[key] = stack, np.square(stack).sum(-1) * (np.ptp(stack, -1) > 0)
                theirs, energy = self._slices[key]
                gaps = np.square(theirs - windows.sampled(array, layout, is_reference=False)).sum(
                    -1
                )
                for n, at in np.argwhere(gaps < (3 * limit) ** 2 * energy)[:_MOST_SLICES]:
                    window = layout.at(windows.all_shifts(layout)[at].tolist())
                    found.append(Link(indices[n], window=window))
        return found

    def overlaps(self, array: Array, limit: float, paddings: Iterable[int]) -> list[Link]:
        """A padded prompt has padding that the full pass lacks, and lacks the later tokens."""
        for part, starts in windows.without_padding(array, paddings):
            whole = Window(part.shape, part.shape, (0,) * part.ndim)
            found = []
            for link in (*self.slices(part, limit), *self.matches(part, limit)[0]):
                window, shape = link.window or whole, self.nodes[link.index].operation.shape
                if (window.theirs, window.ours, link.axes) == (shape, part.shape, None):
                    shifts = tuple(map(sum, zip(window.shifts, starts, strict=True)))
                    is_start = all(shifts[axis] == n for axis, n in enumerate(starts) if n)
                    found += [
                        Link(link.index, window=Window(shape, array.shape, shifts))
                    ] * is_start
            if found and part.size >= _SMALLEST_SLICE:
                return found
        return []

    def _may_cut(self, window: Window) -> bool:
        """One layer's features are no slice of a wider layer's."""
        sizes = {window.theirs[-1], window.ours[-1]}
        return len(sizes) == 1 or not sizes <= self._widths

    def _arranged(self, link: Link) -> Array:
        return _arranged(link, self.array(link.index))


def _arranged(link: Link, array: Array) -> Array:
    return array if link.axes is None else array.squeeze().transpose(link.axes)


@functools.lru_cache(maxsize=256)
def _sampled_places(size: int) -> Array:
    return (
        np.random.default_rng(0).integers(size, size=_SAMPLE) if size > _SAMPLE else np.arange(size)
    )


def _sample(array: Array) -> Array:
    places = _sampled_places(array.size)
    return np.asarray(array.reshape(-1)[places] if array.flags.c_contiguous else array.flat[places])


def _magnitude(array: Array) -> float:
    """The norm, which no rearrangement changes. Masks and non-finite values are left out."""
    flat, total = array.ravel(order="K"), 0.0
    with np.errstate(all="ignore"):
        for start in range(0, flat.size, 2**16):
            part = flat[start : start + 2**16].real.astype(np.float64)
            energy = float(part @ part)
            if not energy < 3e9:
                part = part[np.isfinite(part) & (part > -6e4)]
                energy = float(part @ part)
            total += energy
    return math.sqrt(total)
