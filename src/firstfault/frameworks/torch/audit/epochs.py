"""Passes over loaders, and which of them are training."""

from __future__ import annotations

from collections import Counter
from contextlib import suppress
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from firstfault.frameworks.torch.audit.auditor import Auditor
    from firstfault.frameworks.torch.loaders import Batch

_FIRST_INDICES = 16
_FIRST_BATCHES = 64
_MOST_DATA_SETS = 64


@dataclass
class Epoch:
    data: tuple[str, int]
    passes_before: int  # Of backward.
    batches: int = 0
    trains: bool = False  # Backward ran between two of its batches.
    order: list[Any] = field(default_factory=list)


class Epochs:
    def __init__(self, auditor: Auditor) -> None:
        self._auditor = auditor
        self.counts: Counter[tuple[str, int]] = Counter()  # Training passes, by data set.
        self.length: int | None = None  # Of the latest, in batches.

    def on_batch(self, batch: Batch) -> None:
        auditor, feed = self._auditor, batch.feed
        if feed.epoch is None:
            data = (feed.dataset_name, id(feed.dataset()))
            feed.epoch = Epoch(data, auditor.backward_passes)
        epoch = feed.epoch
        epoch.batches += 1
        if epoch.batches > _FIRST_BATCHES:
            return
        if len(epoch.order) < _FIRST_INDICES and batch.indices:
            epoch.order += batch.indices[: _FIRST_INDICES - len(epoch.order)]
        if not epoch.trains and auditor.backward_passes > epoch.passes_before:
            epoch.trains = True
            if epoch.data in self.counts or len(self.counts) < _MOST_DATA_SETS:
                self.counts[epoch.data] += 1
            with suppress(TypeError):  # An iterable data set need have no length.
                self.length = len(feed.loader())
        if epoch.trains and epoch.batches & (epoch.batches - 1) == 0:
            auditor.tell(auditor.streams, lambda: auditor.streams.on_training_batch(batch, epoch))
