"""Transformers' and Lightning's trainers make their own optimizers, and keep their own place.

They resume from files in their own formats, so a checkpoint holds those too.
"""

from __future__ import annotations

import functools
import sys
from collections.abc import Callable
from typing import Any, BinaryIO, NamedTuple

from firstfault.storage.checkpoint_folder import Files
from firstfault.training.state.framework import State
from firstfault.training.state.variables import Found
from firstfault.watched import sites

FOLDER = "trainer"
_LIGHTNING_FILE = f"{FOLDER}/lightning.ckpt"
_LIBRARIES = {
    "transformers.trainer": "transformers",
    "lightning.pytorch.trainer.trainer": "lightning",
    "pytorch_lightning.trainer.trainer": "lightning",
}

Writer = Callable[[BinaryIO], Any]


class Trainer(NamedTuple):
    library: str
    value: Any
    expression: str

    @property
    def model(self) -> Any:
        return self.value.lightning_module if self.library == "lightning" else self.value.model

    def files(self, pickled: Callable[[Any], Writer], weights: str, random: State) -> Files:
        """`weights` is the name of its model's file."""
        trainer = self.value
        if self.library == "lightning":
            # `save_checkpoint` would make the other ranks take part.
            state = trainer._checkpoint_connector.dump_checkpoint(weights_only=False)
            return {_LIGHTNING_FILE: pickled(state)}
        generators = {"cpu": "torch_rng", "python": "python_rng", "numpy": "numpy_rng"}
        generators |= {"cuda": "cuda_rng"} if "cuda_rng" in random else {}
        files: dict[str, Writer | str] = {
            "model.safetensors": weights,
            "optimizer.pt": pickled(trainer.optimizer.state_dict()),
            "scheduler.pt": pickled(trainer.lr_scheduler.state_dict()),
            "rng_state.pth": pickled({name: random[key] for name, key in generators.items()}),
            "trainer_state.json": functools.partial(_write_progress, trainer.state),
        }
        if trainer.accelerator.scaler is not None:
            files["scaler.pt"] = pickled(trainer.accelerator.scaler.state_dict())
        return {f"{FOLDER}/{name}": source for name, source in files.items()}

    def resuming(self, path: Callable[[str], str], model: str) -> str:
        trainer = self.expression
        if self.library == "lightning":
            return f"{trainer}.fit({model}, ckpt_path={path(_LIGHTNING_FILE)})  # Add your data."
        return f"{trainer}.train(resume_from_checkpoint={path(FOLDER)})"


def running(found: list[Found]) -> Trainer | None:
    for frame in sites.frames_from(sys._getframe(1)):
        library = _LIBRARIES.get(frame.f_globals.get("__name__", ""))
        if library and frame.f_code.co_name in ("train", "fit"):
            value = sites.variables_of(frame)["self"]
            names = (e.expression for e in found if e.value is value and "self" not in e.name)
            return Trainer(library, value, next(names, "trainer"))
    return None


def _write_progress(state: Any, file: BinaryIO) -> None:
    state.save_to_json(file.name)
