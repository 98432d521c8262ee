"""Passes over loaders: which of them are training, and when one of those ends."""

from __future__ import annotations

from collections import Counter
from contextlib import suppress
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from firstfault.watch.audit_schedule import is_sampled

if TYPE_CHECKING:
    from firstfault.frameworks.torch.loaders import Batch, Feed
    from firstfault.frameworks.torch.watcher import Watcher

_FIRST_INDICES = 16
_FIRST_BATCHES = 64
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


class Epochs:
    def __init__(self, watcher: Watcher) -> None:
        self._watcher = watcher
        self._open: Epoch | None = None  # Of two loaders that are zipped, the first.
        self.counts: Counter[tuple[str, int]] = Counter()  # Training passes, by data set.
        self.length: int | None = None  # Of the latest, in batches.
        self.number: int | None = None  # Counts from 0, once a loader has been seen.

    def on_batch(self, batch: Batch) -> None:
        epoch = batch.feed.epoch or self._begin(batch.feed)
        epoch.batches += 1
        if epoch.batches <= _FIRST_BATCHES:
            if len(epoch.order) < _FIRST_INDICES and batch.indices:
                epoch.order += batch.indices[: _FIRST_INDICES - len(epoch.order)]
            self._classify(epoch)
            if epoch.trains and is_sampled(epoch.batches, 1):
                audit = self._watcher.audit
                audit.tell(audit.streams, lambda: audit.streams.on_training_batch(batch, epoch))
        if epoch.batches == epoch.length:
            self._exhaust(epoch)

    def on_end_of(self, feed: Feed, *, in_users_loop: bool) -> None:
        """A library may fetch ahead, and so meet the end before the last batch is trained on."""
        if epoch := feed.epoch:
            if in_users_loop and epoch.batches == 1:
                self._classify(epoch)
            self._exhaust(epoch)
            if in_users_loop and epoch is self._open:
                self.settle()

    def settle(self) -> None:
        """The program has moved on: if the training loader had run out, its epoch is over."""
        if self._open and self._open.is_exhausted:
            self._close()

    def _work(self) -> int:
        return self._watcher.audit.backward_passes + self._watcher.process.pulse.updates

    def _begin(self, feed: Feed) -> Epoch:
        data = (feed.dataset_name, id(feed.dataset()))
        if self._open and (self._open.is_exhausted or self._open.data == data):
            self._close()
        epoch = feed.epoch = Epoch(data, self._work())
        if feed.is_sized:
            with suppress(TypeError):  # A sampler need have no length.
                epoch.length = len(feed.loader())
        self.number = self.number or 0
        return epoch

    def _classify(self, epoch: Epoch) -> None:
        if not epoch.trains and self._work() > epoch.work_before:
            epoch.trains, self.length = True, epoch.length
            self._open = self._open or epoch
            if epoch.data in self.counts or len(self.counts) < _MOST_DATA_SETS:
                self.counts[epoch.data] += 1

    def _exhaust(self, epoch: Epoch) -> None:
        if epoch is self._open and not epoch.is_exhausted:
            self._watcher.saver.expect_end_of_epoch()
        epoch.is_exhausted = True

    def _close(self) -> None:
        self._open, self.number = None, (self.number or 0) + 1
        watcher = self._watcher
        if watcher.manual.in_progress:
            watcher.manual.finish(watcher.local.recorder)
        watcher.metrics.end_epoch()
        watcher.saver.after_epoch(self.number)
