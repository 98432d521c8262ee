"""--checkpoint-dir: save the models, optimizers and random state of a program that does not."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any

from firstfault.frameworks.paddle import private
from firstfault.frameworks.paddle.state import FRAMEWORK
from firstfault.watched.epochs import EpochCounter
from firstfault.watched.saving import Checkpoints
from firstfault.watched.state.inventory import Training

if TYPE_CHECKING:
    from firstfault.frameworks.paddle.watcher import Watcher


class Saver(Checkpoints):
    def __init__(self, watcher: Watcher) -> None:
        super().__init__(watcher.process, FRAMEWORK, watcher.policy)
        self._watcher = watcher

    @property
    def checkpoints(self) -> Checkpoints:
        return self

    def save_last_clean(self) -> str | None:
        return self.last_clean() if self._leads() else None

    def _training(self) -> Training:
        layers = {id(call.layer): call.layer for call in self._watcher.recorder.tape.calls}
        called = [list(call.outwards())[-1].layer for call in layers.values() if call]
        return Training(self._optimizers(), self._watcher.updates.latest, [], called)

    def _optimizers(self) -> list[Any]:
        return list(self._watcher.updates.ledgers.items())

    def _epochs(self) -> EpochCounter:
        return self._watcher.loaders.counter

    @contextmanager
    def _aside(self) -> Iterator[None]:
        with self._watcher.recorder.aside(), private.dynamic_mode():
            yield
