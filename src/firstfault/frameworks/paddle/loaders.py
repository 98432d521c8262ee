"""Count the passes over Paddle's loaders."""

from __future__ import annotations

import weakref
from _thread import get_ident
from contextlib import suppress
from types import FrameType
from typing import TYPE_CHECKING, Any

from paddle.io import DataLoader, IterableDataset

from firstfault.watched import sites
from firstfault.watched.epochs import Data, Epoch, EpochCounter
from firstfault.watched.identity import IdentityMap
from firstfault.watched.patches import Callee

if TYPE_CHECKING:
    from firstfault.frameworks.paddle.watcher import Watcher

__tracebackhide__ = True  # For pytest.


class Loaders:
    def __init__(self, counter: EpochCounter) -> None:
        self.counter = counter
        self._epochs: IdentityMap[Epoch] = IdentityMap()

    def on_start(self, args: Any, kwargs: Any, iterator: Any) -> None:
        loader, length = args[0], None
        if not isinstance(loader.dataset, IterableDataset):
            with suppress(TypeError, NotImplementedError):  # A sampler need have no length.
                length = len(loader)
        self._epochs.put(
            iterator, self.counter.begin(_data_of(loader), length, weakref.ref(iterator))
        )

    def on_batch(self, iterator: Any) -> None:
        if epoch := self._epochs.get(iterator):
            self.counter.count_batch(epoch)

    def on_end(self, iterator: Any, asking: FrameType) -> None:
        if epoch := self._epochs.get(iterator):
            # `Model.fit` is a plain loop too; another library may fetch ahead.
            is_plain = sites.owner(asking.f_code.co_filename) != sites.LIBRARY
            self.counter.end(epoch, is_trained_on=is_plain)


def _data_of(loader: Any) -> Data:
    return type(loader.dataset).__name__, id(loader.dataset)


def install(watcher: Watcher) -> None:
    """Checkpoints are due before an iterator is made, which starts to shuffle and to fetch."""
    recorder = watcher.recorder

    def announcing(original: Callee) -> Callee:
        def __iter__(loader: Any) -> Any:
            if not recorder.busy and get_ident() == recorder.thread:
                with watcher.process.shield, recorder.aside():
                    watcher.saver.before_pass(_data_of(loader))
            return original(loader)

        return __iter__

    if watcher.saver.by_epoch:
        watcher.patches.wrap(DataLoader, "__iter__", announcing)
