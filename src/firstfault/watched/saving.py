"""--checkpoint-dir, apart from the tensors: when to save, and what to say if that fails."""

from __future__ import annotations

import json
import os
import random
import sys
from collections.abc import Callable, Container, Iterable, Mapping
from itertools import count
from typing import Any, BinaryIO

from firstfault.storage.checkpoint_folder import FORMAT, LAST_CLEAN, CheckpointFolder
from firstfault.watched import sites
from firstfault.watched.process import Process, Shield, raised_by_signal_handler

Files = Mapping[str, Callable[[BinaryIO], Any]]


class Unsavable(Exception):
    """Its message says why, to the user."""


class Checkpoints:
    def __init__(
        self,
        process: Process,
        files: Callable[[], Files | None],
        leads: Callable[[], bool],
        assist: Callable[[], None] = lambda: None,
    ) -> None:
        """`files` gives None while the weights are ruined. One rank leads; the others assist."""
        settings = process.settings
        self._process, self._files, self._leads, self._assist = process, files, leads, assist
        self._folder = None
        if settings.checkpoint_dir:
            self._folder = CheckpointFolder(settings.checkpoint_dir, settings.keep)
        self.every = settings.checkpoint_every if self._folder else None
        self.by_epoch = bool(self._folder and not self.every)
        self._attempts = 0

    def after_update(self, updates: int) -> None:
        if self.every and updates % self.every == 0:
            self._save(f"step-{updates:06d}")

    def after_epoch(self, epochs: int) -> None:
        if self.by_epoch:
            self._save(f"epoch-{epochs:04d}")

    def finish(self) -> None:
        """For a program that was not stopped."""
        updates = self._process.pulse.updates
        if self._folder and updates and not self._attempts and self._leads():
            reason = "no whole pass over a training DataLoader was seen; use --checkpoint-every N"
            if self.every:
                reason = f"the run made only {updates} updates"
            self._warn(f"no checkpoint was saved: {reason}")

    def save_last_clean(
        self, loading: Callable[[Callable[[str], str]], Iterable[str]]
    ) -> str | None:
        """Returns what to tell the user. `loading` gets a function that quotes a file's path."""
        out = self._process.settings.out
        if out is None or not self._is_ours():
            return None
        try:
            if (files := self._files()) is None:
                return "Nothing: the weights held NaN before this update."
            folder = sites.shown(CheckpointFolder(out, None).add(LAST_CLEAN, files))
        except Exception as error:
            return f"Nothing: the state could not be saved ({_reason(error)})."
        lines = loading(lambda file: json.dumps(os.path.join(folder, file), ensure_ascii=False))
        code = "".join(f"\n    {line}" for line in lines)
        return (
            f"The weights, optimizer and random state from before that update. To load them:{code}"
        )

    def summary(
        self,
        epochs: int | None,
        weights: Iterable[str],
        optimizers: Iterable[object],
        version: int = FORMAT,
    ) -> Files:
        fields = {
            "format": version,
            "updates": self._process.pulse.updates,
            "epochs": epochs,
            "weights": list(weights),
            "optimizers": [type(optimizer).__name__ for optimizer in optimizers],
        }
        return {"checkpoint.json": lambda file: file.write(json.dumps(fields, indent=2).encode())}

    def _save(self, name: str) -> None:
        assert self._folder
        self._attempts += 1
        if not self._is_ours():
            return
        try:
            if (files := self._files()) is None:  # Or --keep would push the sound ones out.
                self._process.gap("checkpoints, once the weights were ruined")
            else:
                self._folder.add(name, files)
        except Exception as error:  # A full disk, or a `state_dict` of the program's own.
            self._warn(
                f"the checkpoint {name} was not saved ({_reason(error)}); the program goes on"
            )

    def _is_ours(self) -> bool:
        if self._leads():
            return True
        with Shield(lambda error: None):  # The leader says what went wrong.
            self._assist()
        return False

    def _warn(self, text: str) -> None:
        self._process.channel.send("message", text=f"warning: {text}")


def _reason(error: Exception) -> str:
    if raised_by_signal_handler(error.__traceback__):
        raise error
    problem = getattr(error, "strerror", None)
    return str(problem or (error if type(error) is Unsavable else type(error).__name__))


def unused(name: str, taken: Container[str]) -> str:
    names = (f"{name}_{number}" if number > 1 else name for number in count(1))
    return next(free for free in names if free not in taken)


def host_random_state() -> dict[str, Any]:
    """Python's and NumPy's, in plain types that any restricted unpickler opens."""
    state: dict[str, Any] = {"python_rng": random.getstate()}
    if numpy_random := sys.modules.get("numpy.random"):
        legacy = numpy_random.get_state()
        if isinstance(legacy, tuple):
            state["numpy_rng"] = (legacy[0], legacy[1].tolist(), *legacy[2:])
    return state
