"""Count the passes over Paddle's loaders."""

from __future__ import annotations

from contextlib import suppress
from types import FrameType
from typing import Any

from paddle.io import IterableDataset

from firstfault.watched import sites
from firstfault.watched.epochs import Epoch, EpochCounter
from firstfault.watched.identity import IdentityMap


class Loaders:
    def __init__(self, counter: EpochCounter) -> None:
        self.counter = counter
        self._epochs: IdentityMap[Epoch] = IdentityMap()

    def on_start(self, args: Any, kwargs: Any, iterator: Any) -> None:
        loader, length = args[0], None
        if not isinstance(loader.dataset, IterableDataset):
            with suppress(TypeError, NotImplementedError):  # A sampler need have no length.
                length = len(loader)
        data = (type(loader.dataset).__name__, id(loader.dataset))
        self._epochs.put(iterator, self.counter.begin(data, length))

    def on_batch(self, iterator: Any) -> None:
        if epoch := self._epochs.get(iterator):
            self.counter.count_batch(epoch)

    def on_end(self, iterator: Any, asking: FrameType) -> None:
        if epoch := self._epochs.get(iterator):
            # `Model.fit` is a plain loop too; another library may fetch ahead.
            is_plain = sites.owner(asking.f_code.co_filename) != sites.LIBRARY
            self.counter.end(epoch, is_trained_on=is_plain)
