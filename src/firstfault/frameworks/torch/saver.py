"""--checkpoint-dir: save the models, optimizers and random state of a program that does not."""

from __future__ import annotations

import functools
import os
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any, BinaryIO

from torch import Tensor

from firstfault.frameworks.torch import private
from firstfault.frameworks.torch.encoding import modules_in
from firstfault.frameworks.torch.functions import Kind
from firstfault.frameworks.torch.ranks import sharded_state
from firstfault.frameworks.torch.ranks.random_states import RandomStates
from firstfault.frameworks.torch.state import FRAMEWORK
from firstfault.watched.epochs import EpochCounter
from firstfault.watched.process import Shield
from firstfault.watched.saving import Checkpoints
from firstfault.watched.state.contents import SHARDS, Contents
from firstfault.watched.state.framework import State, parameters_in
from firstfault.watched.state.inventory import MODEL, OPTIMIZER, Inventory, Item, Training

if TYPE_CHECKING:
    from firstfault.frameworks.torch.watcher import Watcher

_MOST_FROM_FILES = 100_000  # Some hundred models' tensors.


class Saver(Checkpoints):
    def __init__(self, watcher: Watcher) -> None:
        super().__init__(watcher.process, FRAMEWORK, watcher.policy)
        self._watcher = watcher
        self._random_states = RandomStates()
        self._rank: int | None = None

    def after_update(self, updates: int) -> None:
        if self.every and self.updates % self.every == 0:
            self._watcher.latch.settle()  # It counts the updates of this process alone.
            super().after_update(updates)

    def save_last_clean(self, *, together: bool) -> str | None:
        """Other ranks may call this `together`. Returns what to tell the user."""
        is_involved = together if self._is_sharded() else self._leads()
        return self.last_clean() if is_involved else None

    def forget_tensors(self) -> None:
        if not self._watcher.active:
            self._let_go()

    def on_pretrained(self, tensors: Iterable[Tensor]) -> None:
        """The program can load these again, so a checkpoint need not hold them."""
        may_save = self._process.settings.out or self._folder
        if may_save and len(self.from_files) < _MOST_FROM_FILES:
            with Shield(lambda error: None):  # They will be stored, then.
                storable = list(filter(FRAMEWORK.is_storable, tensors))
                self.from_files.update(FRAMEWORK.checksums(storable))

    def on_load(self, tensors: Iterable[Tensor], state: Iterable[Any]) -> None:
        """Memory that a file was read into cannot grow. After an update, that file may be ours."""
        given = list(filter(FRAMEWORK.is_storable, state))
        is_from_file = given and not any(t.untyped_storage().resizable() for t in given)
        if is_from_file and not self._process.pulse.updates:
            self.on_pretrained(tensors)

    def _training(self) -> Training:
        watcher = self._watcher
        tape, latest = watcher.local.recorder.tape, watcher.updates.latest
        calls = [call for step in (*tape.earlier, tape.calls) for call in step]
        called = [
            m for c in calls if c.function.kind is Kind.MODULE for m in modules_in(c.args[:1])
        ]
        is_current = latest is None or latest.optimizer is None
        by_hand = watcher.manual.parameters()
        if not is_current:  # They may be an earlier trial's.
            by_hand = [parameter for parameter in by_hand if not FRAMEWORK.has_nan(parameter)]
        return Training(self._optimizers(), latest, by_hand, called)

    def _optimizers(self) -> list[Any]:
        return list(self._watcher.updates.ledgers.items())

    def _epochs(self) -> EpochCounter:
        return self._watcher.epochs

    @contextmanager
    def _aside(self) -> Iterator[None]:
        with private.without_torch_function(), self._watcher.aside():
            yield

    def _leads(self) -> bool:
        if self._watcher.peers:  # The group may be gone by the time of the last checkpoint.
            self._rank = self._watcher.peers.rank
        return (FRAMEWORK.rank() if self._rank is None else self._rank) == 0

    def _is_sharded(self) -> bool:
        return any(ledger.party for _, ledger in self._optimizers())

    def _exchange(self, topic: str, random: State) -> dict[int, State]:
        peers, trained = self._watcher.peers, self._watcher.audit.trained_parameters()
        is_together = peers and peers.sharing(trained)
        return self._random_states.gather(topic, random) if is_together else {}

    def _shards(self, inventory: Inventory, stems: dict[Item, str]) -> dict[Item, str]:
        """What goes into them, under which key."""
        models = {
            item: stems[item]
            for item in inventory.of_kind(MODEL)
            if item.is_trained
            or private.ranks_holding(list(parameters_in(FRAMEWORK, item.value).values()))
        }
        modules = [item.value for item in models]
        return models | {
            item: f"optimizer_{number}"
            for number, item in enumerate(inventory.of_kind(OPTIMIZER))
            # Asking for an empty state would make PyTorch step.
            if item.value.state and sharded_state.owner(item.value, modules) is not None
        }

    def _add_shards(self, contents: Contents, inventory: Inventory) -> list[Item]:
        if not self._is_sharded():
            return []
        keys = self._shards(inventory, contents.stems)
        for item, key in keys.items():
            contents.objects[item]["shards"] = key
        if SHARDS not in contents.files:
            contents.before_state = functools.partial(self._write_beside, keys)
        return list(keys)

    def _assist(self, inventory: Inventory) -> None:
        if self._is_sharded():
            stems = Contents(FRAMEWORK, inventory, (), {}).stems
            self._write_beside(self._shards(inventory, stems), None)

    def _write_beside(self, keys: dict[Item, str], file: BinaryIO | None) -> None:
        objects = {key: item.value for item, key in keys.items()}
        folder = os.path.dirname(file.name) if file else None
        sharded_state.write_together(self._watcher.peers, folder, objects)
