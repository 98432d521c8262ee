"""The reference's tensors, on the disk, and found again by their values."""

from __future__ import annotations

import functools
import itertools
import math
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from firstfault.compare import metrics
from firstfault.compare.alignment.program import Node
from firstfault.compare.metrics import Array
from firstfault.errors import UsageError
from firstfault.observations.common import Shape
from firstfault.observations.divergence import Difference

_SMALL_BYTES = 4096
_SAMPLE = 256
_MOST_AXES = 5


@dataclass(frozen=True)
class Link:
    """A tensor of the reference, with its axes in the order that the candidate has them."""

    index: int
    axes: Shape | None = None


class Archive:
    def __init__(self, file: Path) -> None:
        self.nodes: list[Node] = []
        self._path = file
        self._places: list[Array | tuple[int, np.dtype[np.generic], Shape]] = []
        self._by_size: dict[int, list[tuple[int, float]]] = defaultdict(list)
        self._samples: dict[Link, Array] = {}
        self._end = 0
        file.write_bytes(b"")

    def add(self, node: Node, array: Array) -> None:
        self.nodes.append(node)
        is_weight = node.operation.is_stored and not node.is_input
        if not is_weight:
            self._by_size[array.size].append((node.index, _magnitude(array)))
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
        return metrics.difference(self.value(link, array.shape), array)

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

    def _arranged(self, link: Link) -> Array:
        array = self.array(link.index)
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
