"""Pair a tensor with the slice of another that it should equal.

A padded or batched tensor holds the plain one, and one step of decoding is a row of the full pass.
"""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from firstfault.compare import metrics
from firstfault.compare.metrics import Array
from firstfault.observations.common import Shape

_MOST_CUTS = 3  # The batch, and both axes of a matrix of attention scores.
_MOST_OFFSETS = {0: 1, 1: 512, 2: 24, 3: 8}  # On each axis, by the number of axes that are cut.
SAMPLE = 32

Frame = Mapping[tuple[int, int], Sequence[int]]  # The offsets seen for two sizes of an axis.


@dataclass(frozen=True)
class Window:
    """On each axis the shorter tensor lies in the longer one, from an offset on."""

    theirs: Shape  # The reference's shape. Both have one rank.
    ours: Shape
    offsets: Shape
    added: int | None = None  # The axis of size 1 that the tensor of lower rank was given.

    @property
    def overlap(self) -> Shape:
        return tuple(map(min, self.theirs, self.ours))

    @property
    def cuts(self) -> list[int]:
        return [axis for axis, size in enumerate(self.ours) if size != self.theirs[axis]]

    @property
    def has_rest(self) -> bool:
        """Whether the candidate's tensor holds more than the slice."""
        return self.overlap != self.ours

    @property
    def is_nested(self) -> bool:
        """Whether one holds the other whole, but for the batch. Other overlaps come by chance."""
        start = int(self.added is None)
        return self.overlap[start:] in (self.theirs[start:], self.ours[start:])

    def at(self, offsets: Iterable[int]) -> Window:
        return Window(self.theirs, self.ours, tuple(offsets), self.added)

    def index(self, shape: Shape) -> tuple[slice, ...]:
        """Into the tensor of this shape, which is `theirs` or `ours`."""
        return tuple(
            slice(offset, offset + size) if size < whole else slice(None)
            for offset, size, whole in zip(self.offsets, self.overlap, shape, strict=True)
        )

    def of_reference(self, array: Array) -> Array:
        return array.reshape(self.theirs)[self.index(self.theirs)]

    def of_candidate(self, array: Array) -> Array:
        return array.reshape(self.ours)[self.index(self.ours)]

    def shown(self, shape: Shape, rank: int) -> str:
        """As Python writes it, for a tensor of that rank. Empty for the whole tensor."""
        parts = [
            ":" if part.stop is None else f"{part.start}:{part.stop}"
            for axis, part in enumerate(self.index(shape))
            if rank == len(shape) or axis != self.added
        ]
        while parts[-1:] == [":"]:
            parts.pop()
        return f"[{', '.join(parts)}]" if parts else ""


@functools.lru_cache(maxsize=4096)
def layouts(theirs: Shape, ours: Shape) -> tuple[Window, ...]:
    """The ways to lay the axes side by side with the fewest cut. All offsets are 0."""
    extra = len(theirs) - len(ours)
    if abs(extra) > 1 or not math.prod(theirs) * math.prod(ours):
        return ()
    found: dict[tuple[Shape, Shape], Window] = {}
    for axis in range(max(len(theirs), len(ours))) if extra else [None]:
        a, b = (
            (*shape[:axis], 1, *shape[axis:]) if is_short else shape
            for shape, is_short in ((theirs, extra < 0), (ours, extra > 0))
        )
        found.setdefault((a, b), Window(a, b, (0,) * len(a), axis))
    fewest = min(len(window.cuts) for window in found.values())
    return tuple(w for w in found.values() if 0 < len(w.cuts) == fewest <= _MOST_CUTS)


@functools.lru_cache(maxsize=4096)
def all_offsets(layout: Window) -> Array:
    """One row for each. On a long axis, only those near its ends and at whole blocks."""
    most, axes = _MOST_OFFSETS[len(layout.cuts)], []
    for size, whole in zip(layout.overlap, map(max, layout.theirs, layout.ours), strict=True):
        offsets: Sequence[int] = range(whole - size + 1)
        if len(offsets) > most:
            part = most // 3
            offsets = sorted({*offsets[:part], *offsets[-part:], *offsets[::size][:part]})
        axes.append(offsets)
    return np.array(list(itertools.product(*axes)))


def sampled(array: Array, layout: Window, shape: Shape) -> Array:
    """The same few elements of the slice at each offset. Masks count as 0."""
    values = array.reshape(-1)[_places(layout, shape)].real.astype(np.float64)
    return np.where(np.isfinite(values) & (values > metrics.MASK), values, 0.0)


@functools.lru_cache(maxsize=1024)
def _places(layout: Window, shape: Shape) -> Array:
    size = math.prod(layout.overlap)
    picks = np.random.default_rng(0).integers(size, size=SAMPLE) if size > SAMPLE else range(size)
    inner = np.ravel_multi_index(np.unravel_index(picks, layout.overlap), shape)
    if shape == layout.overlap:
        return np.asarray(inner[None])
    starts = all_offsets(layout) * np.greater(shape, layout.overlap)
    return np.asarray(np.ravel_multi_index(tuple(starts.T), shape)[:, None] + inner)


def every(theirs: Shape, ours: Shape) -> Iterator[Window]:
    for layout in layouts(theirs, ours):
        yield from map(layout.at, all_offsets(layout).tolist())


def frame_of(windows: Iterable[Window]) -> Frame:
    frame: dict[tuple[int, int], dict[int, None]] = {}
    for window in windows:
        for axis in window.cuts:
            sizes = window.theirs[axis], window.ours[axis]
            frame.setdefault(sizes, {})[window.offsets[axis]] = None
    return {sizes: list(offsets) for sizes, offsets in frame.items()}


def fits(window: Window | None, frame: Frame) -> bool:
    """Whether it lies where the frame has the data, on the axes that the frame knows."""
    own = frame_of(filter(None, [window]))
    return all(set(offsets) <= set(frame.get(sizes, offsets)) for sizes, offsets in own.items())


def within(frame: Frame, theirs: Shape, ours: Shape) -> Iterator[Window]:
    """The windows that lie where the frame's do. An axis that it does not know goes to an end."""
    for layout in layouts(theirs, ours):
        axes = [
            frame.get((a, b)) or dict.fromkeys([0, abs(a - b)])
            for a, b in zip(layout.theirs, layout.ours, strict=True)
        ]
        yield from map(layout.at, itertools.product(*axes))


def following(window: Window, ours: Shape) -> Window | None:
    """That of the next step of decoding: it goes on where this one ends, unless the axis grows."""
    layout = next((w for w in layouts(window.theirs, ours) if w.theirs == window.theirs), None)
    if layout is None:
        return None
    offsets = []
    for whole, before, size, offset in zip(
        window.theirs, window.ours, layout.ours, window.offsets, strict=True
    ):
        moves = size <= before and offset + before + size <= whole
        offsets.append(offset + before if moves else min(offset, abs(whole - size)))
    return layout.at(offsets)


def frame_between(reference: Mapping[str, Array], candidate: Mapping[str, Array]) -> Frame:
    """Where one side's first input lies in one of the other's. Empty if it is no part of any."""
    theirs = next((a for a in reference.values() if a.size and (a != a.flat[0]).any()), None)
    if theirs is None or any(ours.size == theirs.size for ours in candidate.values()):
        return {}
    return frame_of(
        window
        for ours in candidate.values()
        for window in every(theirs.shape, ours.shape)
        if window.overlap in (window.theirs, window.ours)
        and np.array_equal(
            window.of_reference(theirs).astype(ours.dtype), window.of_candidate(ours)
        )
    )


def cropped(
    reference: metrics.Outputs, candidate: metrics.Outputs, frame: Frame
) -> dict[str, tuple[str, Window]]:
    """For each output whose shapes differ as the inputs' do: the candidate's name, the window."""
    found = {}
    for name, other in zip(reference, candidate, strict=False):
        other = name if name in candidate else other
        theirs, ours = reference[name], candidate[other]
        fitting = [
            window
            for window in within(frame, theirs.shape, ours.shape)
            if frame_of([window]).keys() <= frame.keys() or len(window.cuts) == 1
        ]
        if fitting and theirs.squeeze().shape != ours.squeeze().shape:
            errors = [
                metrics.difference(w.of_reference(theirs), w.of_candidate(ours)).error
                for w in fitting
            ]
            found[name] = other, fitting[errors.index(min(errors))]
    return found
