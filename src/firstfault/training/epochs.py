"""Passes over loaders: which of them are training, and when one of those ends."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field
from enum import Enum, auto
from typing import Any

# A pass that has not trained by then is an evaluation: a loop runs backward on every batch, and
# libraries fetch only a few ahead.
FIRST_BATCHES = 64
_MOST_DATA_SETS = 64  # A cap on memory, for a program that makes a new one for every pass.

Data = tuple[str, int]  # A data set's class and id.


class Next(Enum):
    """Whether a pass that is about to begin is the next epoch."""

    NO = auto()
    MAYBE = auto()
    YES = auto()


@dataclass(eq=False)
class Epoch:
    data: Data
    place: object  # The user's lines that made its iterator.
    work_before: int
    iterator: Callable[[], object]  # A weak reference.
    length: int | None = None
    batches: int = 0
    trains: bool = False  # Backward or an update came between two of its batches.
    is_exhausted: bool = False
    order: list[Any] = field(default_factory=list)


class EpochCounter:
    def __init__(self, work: Callable[[], int]) -> None:
        """`work` counts backward passes and updates."""
        self._work = work
        self.on_exhausted: list[Callable[[], None]] = []  # The training loader has run out.
        self.on_closed: list[Callable[[], None]] = []  # Its epoch is over, and counted.
        self.reset()

    def reset(self) -> None:
        self._open: Epoch | None = None  # Of two loaders that are zipped, the first.
        self.counts: Counter[Data] = Counter()  # Training passes, by data set.
        self.length: int | None = None  # Of the latest, in batches.
        self.number: int | None = None  # Counts from 0, once a loader has been seen.
        self.exhaustions = 0  # Of any loader.
        self._places: dict[Data, object] = {}  # Of the latest iterator over each.
        self._trained: Epoch | None = None  # The latest that was open.
        self._evaluations: set[tuple[Data, object]] = set()

    def announce(self, data: Data, place: object) -> Next:
        """An iterator is about to be made. Only its batches will show for sure what it is for."""
        if len(self._places) >= _MOST_DATA_SETS:
            self._places.clear()
        self._places[data], last = place, self._trained
        if last and (data, place) == (last.data, last.place):
            return Next.YES
        is_alike = last and (data == last.data or place == last.place)
        return Next.MAYBE if is_alike and (data, place) not in self._evaluations else Next.NO

    def make_way(self, data: Data) -> None:
        epoch = self._open
        if epoch and (epoch.is_exhausted or epoch.data == data or epoch.iterator() is None):
            self._close()

    def begin(self, data: Data, length: int | None, iterator: Callable[[], object]) -> Epoch:
        self.make_way(data)
        self.number = self.number or 0
        epoch = Epoch(data, self._places.get(data), self._work(), iterator, length)
        if len(self._evaluations) >= _MOST_DATA_SETS:
            self._evaluations.clear()
        self._evaluations.add((data, epoch.place))  # Until it trains.
        return epoch

    def resume(self, epochs: int) -> None:
        self._open, self._trained, self.number = None, None, epochs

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
            self._open = self._trained = self._open or epoch
            self._evaluations.discard((epoch.data, epoch.place))
            if epoch.data in self.counts or len(self.counts) < _MOST_DATA_SETS:
                self.counts[epoch.data] += 1

    def _exhaust(self, epoch: Epoch) -> None:
        if epoch is self._open and not epoch.is_exhausted:
            for listener in self.on_exhausted:
                listener()
        self.exhaustions += not epoch.is_exhausted
        epoch.is_exhausted = True

    def _close(self) -> None:
        self._open, self.number = None, (self.number or 0) + 1
        for listener in self.on_closed:
            listener()
