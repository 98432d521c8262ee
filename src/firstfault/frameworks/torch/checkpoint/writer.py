"""What a PyTorch training holds, and each rank's part in writing it."""

from __future__ import annotations

import functools
import os
from collections.abc import Iterable
from contextlib import AbstractContextManager
from typing import Any, BinaryIO

from torch import Tensor

from firstfault.frameworks.torch.base import private
from firstfault.frameworks.torch.base.encoding import modules_in
from firstfault.frameworks.torch.base.operations import Kind
from firstfault.frameworks.torch.checkpoint.state import FRAMEWORK
from firstfault.frameworks.torch.program.optimizers import Optimizers
from firstfault.frameworks.torch.ranks import sharded_state
from firstfault.frameworks.torch.ranks.random_states import RandomStates
from firstfault.frameworks.torch.ranks.ranks import Ranks
from firstfault.frameworks.torch.record.pending_reads import PendingReads
from firstfault.frameworks.torch.record.recorders import Recorders
from firstfault.training.state.contents import SHARDS, Contents
from firstfault.training.state.framework import State, parameters_in
from firstfault.training.state.inventory import MODEL, OPTIMIZER, Inventory, Item, Training
from firstfault.training.state.writer import Writer
from firstfault.watched.process import Shield

_MOST_FROM_FILES = 100_000  # Some hundred models' tensors.


class TorchWriter(Writer):
    def __init__(
        self, recorders: Recorders, optimizers: Optimizers, reads: PendingReads, ranks: Ranks
    ) -> None:
        super().__init__(FRAMEWORK)
        self._run, self._recorders, self._optimizers = recorders.run, recorders, optimizers
        self._reads, self._ranks = reads, ranks
        self._random_states = RandomStates()
        self._rank: int | None = None

    def on_load(self, tensors: Iterable[Tensor], state: Iterable[Any] | None) -> None:
        """The program can load these from their file again, so a checkpoint need not hold them."""
        if state is not None:
            # Memory that a file was read into cannot grow. After an update, that file may be ours.
            given = list(filter(FRAMEWORK.is_storable, state))
            if (
                self._run.updates
                or not given
                or any(t.untyped_storage().resizable() for t in given)
            ):
                return
        may_save = self._run.settings.out or self._run.settings.checkpoint_dir
        if may_save and len(self.from_files) < _MOST_FROM_FILES:
            with Shield(lambda error: None):  # They will be stored, then.
                storable = list(filter(FRAMEWORK.is_storable, tensors))
                self.from_files.update(FRAMEWORK.checksums(storable))

    def training(self) -> Training:
        calls, latest = self._recorders.current.tape.everything(), self._run.latest
        called = [
            m for c in calls if c.function.kind is Kind.MODULE for m in modules_in(c.args[:1])
        ]
        by_hand = self._optimizers.by_hand()
        if latest and latest.optimizer is not None:  # They may be an earlier trial's.
            by_hand = [parameter for parameter in by_hand if not FRAMEWORK.has_nan(parameter)]
        return Training(self.optimizers(), latest, by_hand, called)

    def optimizers(self) -> list[tuple[Any, Any]]:
        return list(self._optimizers.items())

    def unrecorded(self) -> AbstractContextManager[None]:
        return self._recorders.unseen()

    def wait_for_device(self) -> None:
        self._reads.wait()

    def leads(self) -> bool:
        if self._ranks.job:  # The group may be gone by the time of the last checkpoint.
            self._rank = self._ranks.job.rank
        return (FRAMEWORK.rank() if self._rank is None else self._rank) == 0

    def is_sharded(self) -> bool:
        return any(history.rank_group for _, history in self._optimizers.items())

    def _exchange(self, topic: str, random: State) -> dict[int, State]:
        is_together = self._ranks.job and self._ranks.job.sharing(self._optimizers.trained())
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
        if not self.is_sharded():
            return []
        keys = self._shards(inventory, contents.stems)
        for item, key in keys.items():
            contents.objects[item]["shards"] = key
        if SHARDS not in contents.files:
            contents.before_state = functools.partial(self._write_beside, keys)
        return list(keys)

    def _assist(self, inventory: Inventory) -> None:
        if self.is_sharded():
            stems = Contents(FRAMEWORK, inventory, (), {}).stems
            self._write_beside(self._shards(inventory, stems), None)

    def _write_beside(self, keys: dict[Item, str], file: BinaryIO | None) -> None:
        objects = {key: item.value for item, key in keys.items()}
        folder = os.path.dirname(file.name) if file else None
        sharded_state.write_together(self._ranks.job, folder, objects)
