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
_MOST_SHIFTS = {0: 1, 1: 512, 2: 24, 3: 8}  # On each axis, by the number of axes that are cut.
_SAMPLE = 32

Frame = Mapping[tuple[int, int], Sequence[int]]  # The shifts seen for two sizes of an axis.


@dataclass(frozen=True)
class Window:
    """On each axis, the reference's element `i` is to equal the candidate's `i + shift`."""

    theirs: Shape  # The reference's shape. Both have one rank.
    ours: Shape
    shifts: Shape
    added: int | None = None  # The axis of size 1 that the tensor of lower rank was given.

    @property
    def overlap(self) -> Shape:
        axes = zip(self.theirs, self.ours, self.shifts, strict=True)
        return tuple(min(a + min(shift, 0), b - max(shift, 0)) for a, b, shift in axes)

    @property
    def cuts(self) -> list[int]:
        axes = enumerate(zip(self.theirs, self.ours, self.shifts, strict=True))
        return [axis for axis, (a, b, shift) in axes if a != b or shift]

    @property
    def has_rest(self) -> bool:
        """Whether the candidate's tensor holds more than the slice."""
        return self.overlap != self.ours

    @property
    def is_nested(self) -> bool:
        """Whether one holds the other whole, but for the batch. Other overlaps come by chance."""
        start = int(self.added is None)
        return self.overlap[start:] in (self.theirs[start:], self.ours[start:])

    @property
    def in_reference(self) -> tuple[slice, ...]:
        return self._index(self.theirs, -1)

    @property
    def in_candidate(self) -> tuple[slice, ...]:
        return self._index(self.ours, 1)

    def at(self, shifts: Iterable[int]) -> Window:
        return Window(self.theirs, self.ours, tuple(shifts), self.added)

    def of_reference(self, array: Array) -> Array:
        return array.reshape(self.theirs)[self.in_reference]

    def of_candidate(self, array: Array) -> Array:
        return array.reshape(self.ours)[self.in_candidate]

    def shown(self, index: Sequence[slice], rank: int) -> str:
        """As Python writes it, for a tensor of that rank. Empty for the whole tensor."""
        parts = [
            ":" if part.stop is None else f"{part.start}:{part.stop}"
            for axis, part in enumerate(index)
            if rank == len(index) or axis != self.added
        ]
        while parts[-1:] == [":"]:
            parts.pop()
        return f"[{', '.join(parts)}]" if parts else ""

    def _index(self, shape: Shape, sign: int) -> tuple[slice, ...]:
        starts = (max(sign * shift, 0) for shift in self.shifts)
        return tuple(
            slice(start, start + size) if size < whole else slice(None)
            for start, size, whole in zip(starts, self.overlap, shape, strict=True)
        )


@functools.lru_cache(maxsize=4096)
def layouts(theirs: Shape, ours: Shape) -> tuple[Window, ...]:
    """The ways to lay the axes side by side with the fewest cut. All shifts are 0."""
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
def all_shifts(layout: Window) -> Array:
    """Those that keep the shorter side in the longer. On a long axis, the ends and whole blocks."""
    most, axes = _MOST_SHIFTS[len(layout.cuts)], []
    for a, b in zip(layout.theirs, layout.ours, strict=True):
        starts: Sequence[int] = range(abs(a - b) + 1)
        if len(starts) > most:
            part = most // 3
            starts = sorted({*starts[:part], *starts[-part:], *starts[:: min(a, b)][:part]})
        axes.append([start if a < b else -start for start in starts])
    return np.array(list(itertools.product(*axes)))


def sampled(array: Array, layout: Window, *, is_reference: bool) -> Array:
    """The same few elements of the slice at each shift. Masks count as 0."""
    values = array.reshape(-1)[_places(layout, is_reference)].real.astype(np.float64)
    return np.where(np.isfinite(values) & (values > metrics.MASK), values, 0.0)


@functools.lru_cache(maxsize=1024)
def _places(layout: Window, is_reference: bool) -> Array:
    shape, size = layout.theirs if is_reference else layout.ours, math.prod(layout.overlap)
    picks = np.random.default_rng(0).integers(size, size=_SAMPLE) if size > _SAMPLE else range(size)
    inner = np.ravel_multi_index(np.unravel_index(picks, layout.overlap), shape)
    if shape == layout.overlap:
        return np.asarray(inner[None])
    starts = np.maximum(-all_shifts(layout) if is_reference else all_shifts(layout), 0)
    return np.asarray(np.ravel_multi_index(tuple(starts.T), shape)[:, None] + inner)


def every(theirs: Shape, ours: Shape) -> Iterator[Window]:
    for layout in layouts(theirs, ours):
        yield from map(layout.at, all_shifts(layout).tolist())


def frame_of(windows: Iterable[Window]) -> Frame:
    frame: dict[tuple[int, int], dict[int, None]] = {}
    for window in windows:
        for axis in window.cuts:
            sizes = window.theirs[axis], window.ours[axis]
            frame.setdefault(sizes, {})[window.shifts[axis]] = None
    return {sizes: list(shifts) for sizes, shifts in frame.items()}


def fits(window: Window | None, frame: Frame) -> bool:
    """Whether it lies where the frame has the data, on the axes that the frame knows."""
    own = frame_of(filter(None, [window]))
    return all(set(shifts) <= set(frame.get(sizes, shifts)) for sizes, shifts in own.items())


def within(frame: Frame, theirs: Shape, ours: Shape) -> Iterator[Window]:
    """The windows that lie where the frame's do. An axis that it does not know goes to an end."""
    same = [Window(theirs, ours, (0,) * len(ours))] if theirs == ours else []
    for layout in same or layouts(theirs, ours):
        axes = [
            frame.get((a, b)) or dict.fromkeys([0, b - a])
            for a, b in zip(layout.theirs, layout.ours, strict=True)
        ]
        yield from (w for w in map(layout.at, itertools.product(*axes)) if w.cuts)


def following(window: Window, ours: Shape) -> Window | None:
    """That of the next step of decoding: it goes on where this one ends, unless the axis grows."""
    layout = next((w for w in layouts(window.theirs, ours) if w.theirs == window.theirs), None)
    if layout is None:
        return None
    axes = zip(window.theirs, window.ours, layout.ours, window.shifts, strict=True)
    found = layout.at(
        shift - before if size <= before and before - shift + size <= whole else shift
        for whole, before, size, shift in axes
    )
    return found if min(found.overlap) > 0 else None


def without_padding(array: Array, amounts: Iterable[int]) -> Iterator[tuple[Array, Shape]]:
    """The tensor less so many positions at the start of an axis, or of both of the last two."""
    rank = array.ndim
    choices = [*({axis} for axis in range(rank)), *([{rank - 2, rank - 1}] if rank > 2 else [])]
    for amount, axes in itertools.product(amounts, choices):
        if all(array.shape[axis] > amount for axis in axes):
            starts = tuple(amount * (axis in axes) for axis in range(rank))
            yield array[tuple(slice(start, None) for start in starts)], starts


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
        fitting = [window for window in within(frame, theirs.shape, ours.shape) if window.is_nested]
        if fitting and theirs.squeeze().shape != ours.squeeze().shape:
            errors = [
                metrics.difference(w.of_reference(theirs), w.of_candidate(ours)).error
                for w in fitting
            ]
            found[name] = other, fitting[errors.index(min(errors))]
    return found
