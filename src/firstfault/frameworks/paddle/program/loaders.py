"""Count the passes over Paddle's loaders, and know the tensors of their latest batches."""

from __future__ import annotations

import weakref
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from types import FrameType
from typing import Any, NamedTuple

from paddle import Tensor, io

from firstfault.frameworks.paddle.base import values
from firstfault.training.epochs import Data, Epoch, EpochCounter
from firstfault.watched import sites
from firstfault.watched.identity import IdentityMap

_RECENT_BATCHES = 8  # Of the loaders that one step draws from, and of those that fetch ahead.


class Feed:
    """One pass over a loader. It does not keep the data set alive."""

    def __init__(self, loader: Any, created_at: sites.Site | None, epoch: Epoch) -> None:
        self.created_at, self.epoch = created_at, epoch
        held = weakref.ref(loader)
        self.dataset: Callable[[], Any] = lambda: getattr(held(), "dataset", None)
        with suppress(TypeError):  # A list cannot be referred to weakly.
            self.dataset = weakref.ref(loader.dataset)
        self.collate, sampler = loader.collate_fn, loader.batch_sampler
        self.batched = sampler is not None
        own = getattr(sampler, "__dict__", {})
        self.size: int | None = own.get("batch_size")
        is_whole = type(sampler) is io.DistributedBatchSampler and own["nranks"] == 1
        is_plain = type(sampler) is io.BatchSampler and type(own["sampler"]) is io.SequenceSampler
        self.is_in_order = is_plain or (is_whole and not own["shuffle"])


class Batch(NamedTuple):
    feed: Feed
    number: int  # In its pass, from 1.
    tensors: list[weakref.ref[Tensor]]

    def field_of(self, tensor: Tensor) -> int | None:
        return next((n for n, ref in enumerate(self.tensors) if ref() is tensor), None)


class Loaders:
    def __init__(self, counter: EpochCounter) -> None:
        self._counter = counter
        self._feeds: IdentityMap[Feed] = IdentityMap()
        self._created_at: IdentityMap[sites.Site | None] = IdentityMap()
        self._batches: deque[Batch] = deque(maxlen=_RECENT_BATCHES)

    def on_loader(self, args: Any, kwargs: Any, result: None) -> None:
        self._created_at.put(args[0], sites.here())

    def on_start(self, args: Any, kwargs: Any, iterator: Any) -> None:
        loader, length = args[0], None
        if not isinstance(loader.dataset, io.IterableDataset):
            with suppress(TypeError, NotImplementedError):  # A sampler need have no length.
                length = len(loader)
        epoch = self._counter.begin(data_of(loader), length, weakref.ref(iterator))
        self._feeds.put(iterator, Feed(loader, self._created_at.get(loader), epoch))

    def on_batch(self, iterator: Any, batch: Any) -> None:
        if feed := self._feeds.get(iterator):
            self._counter.count_batch(feed.epoch)
            tensors = [*map(weakref.ref, values.leaves(batch))]
            self._batches.append(Batch(feed, feed.epoch.batches, tensors))

    def latest(self) -> list[Tensor]:
        """The last batch's tensors, if all are alive."""
        refs = self._batches[-1].tensors if self._batches else []
        alive = [tensor for ref in refs if (tensor := ref()) is not None]
        return alive if len(alive) == len(refs) else []

    def batch_of(self, tensor: Tensor) -> Batch | None:
        return next((b for b in self._batches if b.field_of(tensor) is not None), None)

    def on_end(self, iterator: Any, asking: FrameType) -> None:
        if feed := self._feeds.get(iterator):
            # `Model.fit` is a plain loop too; another library may fetch ahead.
            is_plain = sites.owner(asking.f_code.co_filename) != sites.LIBRARY
            self._counter.end(feed.epoch, is_trained_on=is_plain)


def data_of(loader: Any) -> Data:
    return type(loader.dataset).__name__, id(loader.dataset)
