"""What a PyTorch training holds, and each rank's part in writing it."""

from __future__ import annotations

import io
import os
from collections.abc import Iterable
from contextlib import AbstractContextManager
from typing import Any, BinaryIO

import torch
from torch import Tensor

from firstfault.frameworks.torch.base import private, structure
from firstfault.frameworks.torch.base.encoding import modules_in
from firstfault.frameworks.torch.base.operations import Kind
from firstfault.frameworks.torch.checkpoint.shards import owner, write_together
from firstfault.frameworks.torch.checkpoint.state import FRAMEWORK
from firstfault.frameworks.torch.program.optimizers import Optimizers
from firstfault.frameworks.torch.ranks.ranks import Ranks
from firstfault.frameworks.torch.record.pending_reads import PendingReads
from firstfault.frameworks.torch.record.recorders import Recorders
from firstfault.training.state.framework import State
from firstfault.training.state.inventory import MODEL, OPTIMIZER, Inventory, Item, Training
from firstfault.training.state.writer import StateWriter
from firstfault.watched.process import Shield

_MOST_FROM_FILES = 100_000  # Some hundred models' tensors.


class TorchWriter(StateWriter):
    def __init__(
        self, recorders: Recorders, optimizers: Optimizers, reads: PendingReads, ranks: Ranks
    ) -> None:
        super().__init__(FRAMEWORK, optimizers.items)
        self._run = recorders.run
        self._recorders = recorders
        self._known = optimizers
        self._reads, self._ranks = reads, ranks
        self._rank: int | None = None

    def on_load(self, tensors: Iterable[Tensor], state: Iterable[Any] | None) -> None:
        """The program can load these from their file again, so a checkpoint need not hold them."""
        if state is not None:
            # Memory that a file was read into cannot grow. After an update, that file may be ours.
            given = list(filter(FRAMEWORK.is_storable, state))
            can_grow = (tensor.untyped_storage().resizable() for tensor in given)
            if self._run.updates or not given or any(can_grow):
                return
        may_save = self._run.settings.out or self._run.settings.checkpoint_dir
        if may_save and len(self._from_files) < _MOST_FROM_FILES:
            with Shield(lambda error: None):  # They will be stored, then.
                storable = list(filter(FRAMEWORK.is_storable, tensors))
                self._from_files.update(FRAMEWORK.checksums(storable))

    def _training(self) -> Training:
        calls, latest = self._recorders.current.tape.everything(), self._run.latest
        called = [
            m for c in calls if c.function.kind is Kind.MODULE for m in modules_in(c.args[:1])
        ]
        by_hand = self._known.by_hand()
        if latest and latest.optimizer is not None:  # They may be an earlier trial's.
            by_hand = [parameter for parameter in by_hand if not FRAMEWORK.has_nan(parameter)]
        return Training(latest, by_hand, called)

    def _unrecorded(self) -> AbstractContextManager[None]:
        return self._recorders.unseen()

    def wait_for_device(self) -> None:
        self._reads.wait()

    def leads(self) -> bool:
        if self._ranks.job:  # The group may be gone by the time of the last checkpoint.
            self._rank = self._ranks.job.rank
        return (FRAMEWORK.rank() if self._rank is None else self._rank) == 0

    def is_sharded(self) -> bool:
        return any(history.rank_group for _, history in self._known.items())

    def _gather(self, topic: str, random: State) -> dict[int, State]:
        job = self._ranks.job
        if not (job and job.sharing(self._known.trained())):
            return {}
        torch.save(random, raw := io.BytesIO())
        others = job.exchange.hand_in(job.everyone, f"random/{topic}", raw.getvalue())
        return {rank: torch.load(io.BytesIO(s), weights_only=True) for rank, s in others.items()}

    def _shards(self, inventory: Inventory) -> dict[Item, str]:
        if not self.is_sharded():
            return {}
        models = {
            item: item.stem
            for item in inventory.of_kind(MODEL)
            if item.is_trained or private.ranks_holding(structure.parameters_in(item.value))
        }
        return models | {
            item: f"optimizer_{number}"
            for number, item in enumerate(inventory.of_kind(OPTIMIZER))
            # Asking for an empty state would make PyTorch step.
            if item.value.state and owner(item.value, (m.value for m in models)) is not None
        }

    def _write_shards(self, shards: dict[Item, str], beside: BinaryIO | None) -> None:
        if self.is_sharded():
            folder = os.path.dirname(beside.name) if beside else None
            write_together(self._ranks.job, folder, {k: item.value for item, k in shards.items()})
