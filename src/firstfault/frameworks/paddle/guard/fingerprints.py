"""What the core needs of Paddle for a run's fingerprints."""

from __future__ import annotations

import zlib
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from typing import Any

import paddle
from paddle import Tensor

from firstfault.frameworks.paddle.base import private, values
from firstfault.frameworks.paddle.base.names import PaddleStructure
from firstfault.frameworks.paddle.program.optimizers import Update
from firstfault.frameworks.paddle.program.records import Program
from firstfault.frameworks.paddle.record.recorder import Recorder
from firstfault.storage.fingerprints import Settings
from firstfault.training import describing
from firstfault.training.fingerprints import Source
from firstfault.watched import checksums
from firstfault.watched.identity import IdentityMap


class _Checksums:
    def __init__(self, tensors: Sequence[Tensor]) -> None:
        local = map(private.dense, tensors)
        self._numbers = [0 if one is None else zlib.crc32(one.numpy().tobytes()) for one in local]

    def is_there(self) -> bool:
        return True

    def numbers(self) -> list[int]:
        return self._numbers


class PaddleSource(Source):
    def __init__(self, recorder: Recorder, program: Program) -> None:
        self._recorder, self._loaders = recorder, program.loaders
        self._on_inputs: Callable[[Any], None] | None = None
        self._models: IdentityMap[bool] = IdentityMap()

    def on_model_call(self, layer: Any, args: Any) -> None:
        """Before the step has noted it."""
        if self._on_inputs and layer.training:
            self._models.put(layer, True)
            if self._recorder.step.batch_shape is None and args and isinstance(args[0], Tensor):
                self._on_inputs(args[0])

    def unseen(self) -> AbstractContextManager[Any]:
        return self._recorder.unrecorded()

    def checksums(self, tensors: Sequence[Tensor]) -> _Checksums | None:
        # Paddle has no copy to the host that does not wait.
        return _Checksums(tensors) if private.is_on_host() else None

    def weights(self, update: Update) -> list[tuple[Tensor, Tensor | None]]:
        held = private.parameters(update.optimizer)
        return [(p, None if p.stop_gradient else private.gradient(p)) for p in held]

    def random(self) -> dict[str, int]:
        return {"paddle": checksums.of_text(str(paddle.get_rng_state()[0]))}

    def settings(self, update: Update) -> dict[str, Settings]:
        optimizer, found = update.optimizer, dict[str, Settings]()
        own = describing.settings_in(private.settings_of(optimizer))
        for number, group in enumerate(private.groups(optimizer) or [{}]):
            given = describing.settings_in({k: v for k, v in group.items() if k != "params"})
            found[f"optimizer {number}"] = {"class": type(optimizer).__name__, **own, **given}
        if hasattr(schedule := private.schedule(optimizer), "last_epoch"):
            found["scheduler 0"] = describing.of_scheduler(schedule)
        for number, clipper in enumerate(private.clippers(optimizer)):
            settings = describing.settings_in(vars(clipper))
            found[f"clipping {number}"] = {"class": type(clipper).__name__, **settings}
        return {**found, "Paddle": {"default_dtype": str(paddle.get_default_dtype())}}

    def facts(self, update: Update) -> dict[str, Any]:
        weights, models = private.parameters(update.optimizer), self._models.items()
        return {
            "seed": paddle.get_rng_state()[0].current_seed(),
            "device": paddle.get_device().partition(":")[0],
            "dtypes": sorted(set(map(values.dtype_of, weights))),
            "modules": describing.of_models(PaddleStructure(), (model for model, _ in models)),
        }

    def listen(self, on_inputs: Callable[[Any], None] | None) -> None:
        self._on_inputs = on_inputs

    def latest_batch(self) -> tuple[None, Sequence[Tensor]]:
        return None, self._loaders.latest()
