"""Which samples of which data set each batch holds."""

from __future__ import annotations

import functools
import os
import sys
import weakref
from collections import deque
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from types import FrameType
from typing import TYPE_CHECKING, Any

from torch import Tensor
from torch.utils.data import (
    DataLoader,
    IterableDataset,
    RandomSampler,
    Subset,
    SubsetRandomSampler,
    WeightedRandomSampler,
)

from firstfault.frameworks.torch import private, values
from firstfault.frameworks.torch.audit import worker_streams
from firstfault.frameworks.torch.encoding import Ref
from firstfault.frameworks.torch.patching import put, replacing
from firstfault.frameworks.torch.private import in_compiled_code, never_compiled
from firstfault.observations.common import Sample, Shape
from firstfault.watched import sites
from firstfault.watched.identity import IdentityMap

if TYPE_CHECKING:
    from firstfault.frameworks.torch.epochs import Epoch
    from firstfault.frameworks.torch.watcher import Watcher

__tracebackhide__ = True  # For pytest.

RECENT_BATCHES = 128
_MOST_PREFETCHED = 4096
_FEED = "_firstfault_feed"
_RANDOM_SAMPLERS = (RandomSampler, SubsetRandomSampler, WeightedRandomSampler)

loader_sites: IdentityMap[sites.Site | None] = IdentityMap()


class Feed:
    """One pass over a loader. It keeps neither the loader nor its data set alive."""

    def __init__(self, loader: Any, iterator: Any) -> None:
        dataset = loader.dataset
        self.iterator = weakref.ref(iterator)
        self._loader = weakref.ref(loader)
        self._dataset: Ref | None = None
        with suppress(TypeError):  # A list cannot be referred to weakly.
            self._dataset = weakref.ref(dataset)
        self.collate = loader.collate_fn
        self.batched = loader.batch_sampler is not None
        self.dataset_name = type(dataset).__name__
        # Asking an iterable data set for its length makes the loader check it, and warn.
        self.is_sized = not isinstance(dataset, IterableDataset)
        self.knows_indices = self.is_sized and loader.in_order
        self.shuffles = _shuffles(loader)
        self.workers: int = loader.num_workers
        self.base_seed: int | None = None  # Tells this pass's workers from others.
        self.epoch: Epoch | None = None
        self.created_at = loader_sites.get(loader)
        self.requested: deque[Any] = deque(maxlen=_MOST_PREFETCHED)

    @property
    def data(self) -> tuple[str, int]:
        return self.dataset_name, id(self.dataset())

    def loader(self) -> Any:
        return self._loader()

    def dataset(self) -> Any:
        return self._dataset() if self._dataset else getattr(self._loader(), "dataset", None)

    def load(self, indices: list[Any]) -> Any:
        dataset = self.dataset()
        if not self.batched:
            return self.collate(dataset[indices[0]])
        fetch = getattr(dataset, "__getitems__", None)
        return self.collate(fetch(indices) if fetch else [dataset[index] for index in indices])


@dataclass
class Batch:
    feed: Feed
    indices: list[Any] | None
    tensors: list[Ref]
    site: sites.Site | None
    error_id: int | None = None

    def field_of(self, ref: Ref) -> int | None:
        return next((n for n, other in enumerate(self.tensors) if other is ref), None)

    def position_of(self, shape: Shape, element: Shape) -> int | None:
        if not self.feed.batched:
            return 0
        if self.indices is None:
            return element[0] if element else None
        return next(
            (at for size, at in zip(shape, element, strict=True) if size == len(self.indices)), None
        )

    def sample(self, position: int | None) -> Sample:
        dataset, index = self.feed.dataset(), None
        if self.indices is not None and position is not None:
            index = self.indices[position]
            while isinstance(dataset, Subset):  # The user knows the whole set's indices.
                index = dataset.indices[index]
                dataset = dataset.dataset
            index = (
                int(index)
                if hasattr(index, "__index__") and not isinstance(index, Tensor)
                else _plain(index)
            )
        return Sample(
            position=position if self.feed.batched else None,
            index=index,
            dataset=self.feed.dataset_name if dataset is None else type(dataset).__name__,
            loaded_at=sites.location_of(self.site),
        )


def samplers_of(loader: Any) -> Iterator[Any]:
    """Outermost first. Accelerate and Lightning wrap the sampler."""
    sampler = getattr(loader, "batch_sampler", None)
    sampler = getattr(loader, "sampler", None) if sampler is None else sampler
    for _ in range(3):
        yield sampler
        sampler = getattr(sampler, "sampler", getattr(sampler, "batch_sampler", None))


def _shuffles(loader: Any) -> bool:
    return any(
        isinstance(sampler, _RANDOM_SAMPLERS) or getattr(sampler, "shuffle", None) is True
        for sampler in samplers_of(loader)
    )


def _is_users_loop(frame: FrameType) -> bool:
    """Directly, or through a progress bar."""
    if frame.f_globals.get("__name__", "").startswith("tqdm") and frame.f_back:
        frame = frame.f_back
    return sites.is_users(frame)


def _plain(index: Any) -> int | str:
    return int(index) if isinstance(index, Tensor) and index.numel() == 1 else repr(index)[:60]


def install(watcher: Watcher) -> None:
    iterator_class, shield = private.LoaderIterator, watcher.process.shield
    initialise, next_batch = iterator_class.__init__, iterator_class.__next__
    next_index, reset = getattr(iterator_class, private.NEXT_INDEX), iterator_class._reset
    set_handlers = getattr(private.worker_signals, private.WORKER_SIGNAL_SETUP)

    def announce(feed: Feed) -> None:
        if watcher.active and watcher.saver.by_epoch:
            watcher.saver.before_pass(feed.data)

    @functools.wraps(initialise)
    @never_compiled
    def __init__(self: Any, loader: Any, *args: Any, **kwargs: Any) -> None:
        if in_compiled_code():  # With no feed, the other wrappers only call through too.
            initialise(self, loader, *args, **kwargs)
            return
        with shield:
            setattr(self, _FEED, feed := Feed(loader, self))
            announce(feed)
        watcher.process.relay_from(sys._getframe(1))(initialise, (self, loader, *args), kwargs)

    create_loader = DataLoader.__init__

    @replacing(DataLoader, "__init__")
    @never_compiled
    def note_loader(self: Any, /, *args: Any, **kwargs: Any) -> None:
        create_loader(self, *args, **kwargs)
        if in_compiled_code():
            return
        with shield:
            loader_sites.put(self, sites.user_site(sys._getframe(1)))

    @functools.wraps(reset)
    @never_compiled
    def _reset(self: Any, *args: Any, **kwargs: Any) -> Any:
        if not in_compiled_code() and (feed := getattr(self, _FEED, None)):
            feed.requested.clear()
            feed.epoch = None
            if not kwargs.get("first_iter"):  # Persistent workers begin another pass.
                with shield:
                    announce(feed)
        return reset(self, *args, **kwargs)

    @functools.wraps(next_index)
    @never_compiled
    def _next_index(self: Any) -> Any:
        indices = next_index(self)
        if feed := getattr(self, _FEED, None):
            feed.requested.append(indices)
        return indices

    def note(iterator: Any, batch: Any, error: BaseException | None = None) -> None:
        feed = getattr(iterator, _FEED, None)
        if feed is None or not watcher.active:
            return
        indices = None
        if feed.requested and feed.knows_indices:
            asked = feed.requested.popleft()
            indices = (
                (list(asked) if hasattr(asked, "__len__") else None) if feed.batched else [asked]
            )
        feed.base_seed = getattr(iterator, private.BASE_SEED, None)
        refs = [weakref.ref(tensor) for tensor in values.tensors_in(batch)]
        site = sites.user_site(sys._getframe())
        watcher.batches.append(Batch(feed, indices, refs, site, id(error) if error else None))
        watcher.epochs.on_batch(watcher.batches[-1])

    @functools.wraps(next_batch)
    @never_compiled
    def __next__(self: Any) -> Any:
        if in_compiled_code():
            return next_batch(self)
        recorder = watcher.local.recorder
        place = recorder.enter()  # A data set's operations are many, and no part of the step.
        try:
            with shield:
                watcher.process.mark(sites.user_site(sys._getframe(1)))
                if watcher.saver.draft and watcher.active:
                    watcher.saver.before_batch()
            try:
                batch = next_batch(self)
            except StopIteration:
                with shield:
                    if watcher.active and (feed := getattr(self, _FEED, None)):
                        watcher.epochs.on_end_of(
                            feed, in_users_loop=_is_users_loop(sys._getframe(1))
                        )
                raise
            except Exception as error:
                with shield:
                    note(self, None, error)
                raise
            with shield:
                note(self, batch)
            return batch
        finally:
            recorder.leave(place)

    def start_worker() -> None:
        """PyTorch calls this first in each worker, forked or spawned."""
        with shield:
            watcher.retire()
            watcher.process.channel.send("worker", parent=os.getppid())
            worker_streams.install(watcher.process)
        watcher.process.around_signal_setup(set_handlers)

    for wrapper in (__init__, _reset, _next_index, __next__):
        put(iterator_class, wrapper.__name__, wrapper)
    put(private.worker_signals, private.WORKER_SIGNAL_SETUP, start_worker)
