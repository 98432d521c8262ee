"""Count the passes over Paddle's loaders."""

from __future__ import annotations

import weakref
from contextlib import suppress
from types import FrameType
from typing import Any

from paddle.io import IterableDataset

from firstfault.training.epochs import Data, Epoch, EpochCounter
from firstfault.watched import sites
from firstfault.watched.identity import IdentityMap


class Loaders:
    def __init__(self, counter: EpochCounter) -> None:
        self._counter = counter
        self._epochs: IdentityMap[Epoch] = IdentityMap()

    def on_start(self, args: Any, kwargs: Any, iterator: Any) -> None:
        loader, length = args[0], None
        if not isinstance(loader.dataset, IterableDataset):
            with suppress(TypeError, NotImplementedError):  # A sampler need have no length.
                length = len(loader)
        self._epochs.put(
            iterator, self._counter.begin(data_of(loader), length, weakref.ref(iterator))
        )

    def on_batch(self, iterator: Any) -> None:
        if epoch := self._epochs.get(iterator):
            self._counter.count_batch(epoch)

    def on_end(self, iterator: Any, asking: FrameType) -> None:
        if epoch := self._epochs.get(iterator):
            # `Model.fit` is a plain loop too; another library may fetch ahead.
            is_plain = sites.owner(asking.f_code.co_filename) != sites.LIBRARY
            self._counter.end(epoch, is_trained_on=is_plain)


def data_of(loader: Any) -> Data:
    return type(loader.dataset).__name__, id(loader.dataset)
