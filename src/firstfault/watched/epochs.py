"""Passes over loaders: which of them are training, and when one of those ends."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

FIRST_BATCHES = 64  # A pass that has not trained by then is an evaluation.
_MOST_DATA_SETS = 64


@dataclass(eq=False)
class Epoch:
    data: tuple[str, int]
    work_before: int
    length: int | None = None
    batches: int = 0
    trains: bool = False  # Backward or an update came between two of its batches.
    is_exhausted: bool = False
    order: list[Any] = field(default_factory=list)


class EpochCounter:
    def __init__(
        self,
        work: Callable[[], int],
        on_exhausted: Callable[[], None],
        on_closed: Callable[[int], None],
    ) -> None:
        """`work` counts backward passes and updates. `on_closed` gets the epochs that are done."""
        self._work, self._on_exhausted, self._on_closed = work, on_exhausted, on_closed
        self._open: Epoch | None = None  # Of two loaders that are zipped, the first.
        self.counts: Counter[tuple[str, int]] = Counter()  # Training passes, by data set.
        self.length: int | None = None  # Of the latest, in batches.
        self.number: int | None = None  # Counts from 0, once a loader has been seen.

    def begin(self, data: tuple[str, int], length: int | None) -> Epoch:
        if self._open and (self._open.is_exhausted or self._open.data == data):
            self._close()
        self.number = self.number or 0
        return Epoch(data, self._work(), length)

    def count_batch(self, epoch: Epoch) -> None:
        epoch.batches += 1
        if epoch.batches <= FIRST_BATCHES:
            self._classify(epoch)
        if epoch.batches == epoch.length:
            self._exhaust(epoch)

    def end(self, epoch: Epoch, *, is_trained_on: bool) -> None:
        """A library may fetch ahead, and so meet the end before the last batch is trained on."""
        if is_trained_on and epoch.batches == 1:
            self._classify(epoch)
        self._exhaust(epoch)
        if is_trained_on and epoch is self._open:
            self.settle()

    def settle(self) -> None:
        """The program has moved on: if the training loader had run out, its epoch is over."""
        if self._open and self._open.is_exhausted:
            self._close()

    def _classify(self, epoch: Epoch) -> None:
        if not epoch.trains and self._work() > epoch.work_before:
            epoch.trains, self.length = True, epoch.length
            self._open = self._open or epoch
            if epoch.data in self.counts or len(self.counts) < _MOST_DATA_SETS:
                self.counts[epoch.data] += 1

    def _exhaust(self, epoch: Epoch) -> None:
        if epoch is self._open and not epoch.is_exhausted:
            self._on_exhausted()
        epoch.is_exhausted = True

    def _close(self) -> None:
        self._open, self.number = None, (self.number or 0) + 1
        self._on_closed(self.number)
