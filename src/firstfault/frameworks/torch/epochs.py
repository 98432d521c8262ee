"""Count the passes over PyTorch's loaders."""

from __future__ import annotations

from contextlib import suppress
from typing import TYPE_CHECKING

from firstfault.watched.audit_schedule import is_sampled
from firstfault.watched.epochs import FIRST_BATCHES, EpochCounter
from firstfault.watched.epochs import Epoch as Epoch

if TYPE_CHECKING:
    from firstfault.frameworks.torch.loaders import Batch, Feed
    from firstfault.frameworks.torch.watcher import Watcher

_FIRST_INDICES = 16


class Epochs(EpochCounter):
    def __init__(self, watcher: Watcher) -> None:
        super().__init__(
            lambda: watcher.audit.backward_passes + watcher.process.pulse.updates,
            lambda: watcher.saver.expect_end_of_epoch(),
            self._after_epoch,
        )
        self._watcher = watcher

    def on_batch(self, batch: Batch) -> None:
        epoch = batch.feed.epoch or self._begin(batch.feed)
        self.count_batch(epoch)
        if epoch.batches <= FIRST_BATCHES:
            if len(epoch.order) < _FIRST_INDICES and batch.indices:
                epoch.order += batch.indices[: _FIRST_INDICES - len(epoch.order)]
            if epoch.trains and is_sampled(epoch.batches, 1):
                audit = self._watcher.audit
                audit.tell(audit.streams, lambda: audit.streams.on_training_batch(batch, epoch))

    def on_end_of(self, feed: Feed, *, in_users_loop: bool) -> None:
        if feed.epoch:
            self.end(feed.epoch, is_trained_on=in_users_loop)

    def _begin(self, feed: Feed) -> Epoch:
        length = None
        if feed.is_sized:
            with suppress(TypeError):  # A sampler need have no length.
                length = len(feed.loader())
        epoch = feed.epoch = self.begin(feed.data, length, feed.iterator)
        return epoch

    def _after_epoch(self, epochs: int) -> None:
        watcher = self._watcher
        if watcher.manual.in_progress:
            watcher.manual.finish(watcher.local.recorder)
        if watcher.process.settings.checkpoint_dir:
            watcher.latch.settle()
        watcher.metrics.end_epoch()
        watcher.saver.after_epoch(epochs)
