"""What the core needs of PyTorch for a run's fingerprints."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

from firstfault.frameworks.torch.audit.auditor import Auditor
from firstfault.frameworks.torch.base import checksums, device, private, settings, structure, values
from firstfault.frameworks.torch.program.optimizers import Update
from firstfault.frameworks.torch.program.records import Program
from firstfault.frameworks.torch.record.recorders import Recorders
from firstfault.frameworks.torch.record.step import RecordedStep
from firstfault.storage.fingerprints import Settings
from firstfault.training import describing
from firstfault.training.fingerprints import Source


class TorchSource(Source):
    def __init__(self, recorders: Recorders, program: Program, auditor: Auditor) -> None:
        self._recorders, self._loaders, self._auditor = recorders, program.loaders, auditor

    @contextmanager
    def unseen(self) -> Iterator[None]:
        with private.without_modes():
            yield

    def checksums(self, tensors: Sequence[Tensor]) -> checksums.Checksums | None:
        try:
            return checksums.Checksums(tensors)
        except torch.OutOfMemoryError:
            return None

    def weights(self, update: Update) -> list[tuple[Tensor, Tensor | None]]:
        return [(parameter, parameter.grad) for parameter in update.parameters()]

    def random(self) -> dict[str, int]:
        return checksums.of_default_generators()

    def settings(self, update: Update) -> dict[str, Settings]:
        schedulers = self._auditor.schedules.schedulers_of(update.history)
        return settings.of_training(update.optimizer, schedulers)

    def facts(self, update: Update) -> dict[str, Any]:
        called = self._recorders.current.effects.items()
        models = (module for module, effects in called if effects.has_parameters)
        weights = update.parameters()
        return {
            "seed": torch.initial_seed(),
            "device": weights[0].device.type if weights else None,
            "dtypes": sorted({values.dtype_name(weight.dtype) for weight in weights}),
            "modules": describing.of_models(structure.TorchStructure(), models),
        }

    def abandon(self, *held: object) -> None:
        device.abandon(*held)

    def listen(self, on_inputs: Callable[[Any], None] | None) -> None:
        RecordedStep.on_inputs = on_inputs

    def latest_batch(self) -> tuple[Sequence[Any] | None, Sequence[Tensor]]:
        if not self._loaders.batches:
            return None, ()
        batch = self._loaders.batches[-1]
        alive = [tensor for ref in batch.tensors if (tensor := ref()) is not None]
        return batch.indices, alive if len(alive) == len(batch.tensors) else ()
