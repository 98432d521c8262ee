"""--checkpoint-dir: save the models, optimizers and random state of a program that does not."""

from __future__ import annotations

import functools
import json
import os
import random
import re
import sys
import weakref
from collections.abc import Callable, Iterator, Mapping
from typing import TYPE_CHECKING, Any, BinaryIO

import torch
from torch import nn

from firstfault.frameworks.torch import private, values
from firstfault.frameworks.torch.encoding import Ref
from firstfault.frameworks.torch.names import Names
from firstfault.frameworks.torch.stored_tensors import Unsavable, write_state
from firstfault.storage.checkpoint_folder import FORMAT, LAST_CLEAN, CheckpointFolder
from firstfault.watch import sites
from firstfault.watch.process import raised_by_signal_handler

if TYPE_CHECKING:
    from firstfault.frameworks.torch.watcher import Watcher


class Saver:
    def __init__(self, watcher: Watcher) -> None:
        settings = watcher.process.settings
        self._watcher = watcher
        self._folder = None
        if settings.checkpoint_dir:
            self._folder = CheckpointFolder(settings.checkpoint_dir, settings.keep)
        self.every = settings.checkpoint_every if self._folder else None  # None: every epoch.
        self._trained: set[int] = set()
        self._models: dict[str, Ref] = {}
        self._loose: dict[str, Ref] = {}
        self._held: list[Any] = []
        self._attempts = 0

    @property
    def _leads(self) -> bool:
        peers = self._watcher.peers
        return peers.rank == 0 if peers else os.environ.get("RANK", "0") == "0"

    @property
    def _is_sharded(self) -> bool:
        ledgers = self._watcher.updates.ledgers.items()
        return self._watcher.peers is not None and any(ledger.party for _, ledger in ledgers)

    def after_update(self, updates: int) -> None:
        if self.every and updates % self.every == 0:
            self._save(f"step-{updates:06d}")

    def expect_end_of_epoch(self) -> None:
        """By the time that its end shows, the function that trains may have returned."""
        if self._folder and not self.every:
            with private.without_torch_function():
                self._find_models()
            self._held = [*self._optimizers(), *self._live_models().values()]

    def after_epoch(self, epochs: int) -> None:
        if self._folder and not self.every:
            self._save(f"epoch-{epochs:04d}")
        self._held = []

    def finish(self) -> None:
        updates = self._watcher.process.pulse.updates
        is_idle = self._folder and self._leads and not self._attempts
        if is_idle and updates and not self._watcher.verdicts.stopped:
            reason = "no whole pass over a training DataLoader was seen; use --checkpoint-every N"
            if self.every:
                reason = f"the run made only {updates} updates"
            self._warn(f"no checkpoint was saved: {reason}")

    def save_last_clean(self, *, together: bool) -> str | None:
        """Before a stop, which other ranks may make `together`. Returns what to tell the user."""
        watcher, out = self._watcher, self._watcher.process.settings.out
        if out is None or not (together if self._is_sharded else self._leads):
            return None
        try:
            with private.without_torch_function(), watcher.aside():
                weights = () if self._is_sharded else watcher.audit.trained_parameters()
                if any(values.NAN in values.kinds_in(p) for p in weights):
                    return "Nothing: the weights held NaN before this update."
                names = Names(sites.frames_from(sys._getframe()))
                self._find_models(names)
                folder = self._write(CheckpointFolder(out, None), LAST_CLEAN)
        except Exception as error:
            return f"Nothing: the state could not be saved ({_reason(error)})."
        if folder is None:
            return None
        loading = self._loading_shards if self._is_sharded else self._loading
        code = "".join(f"\n    {line}" for line in loading(sites.shown(folder), names))
        return (
            f"The weights, optimizer and random state from before that update. To load them:{code}"
        )

    def _loading(self, folder: str, names: Names) -> Iterator[str]:
        def path(file: str) -> str:
            return json.dumps(os.path.join(folder, file), ensure_ascii=False)

        yield "from safetensors.torch import load_file"
        for name, ref in self._models.items():
            variable = names.variable(ref()) or name
            yield f"{variable}.load_state_dict(load_file({path(f'{name}.safetensors')}))"
        if self._loose:
            yield f"parameters = load_file({path('parameters.safetensors')})  # By name."
        yield f"saved = torch.load({path('state.pt')})"
        for number, (optimizer, _) in enumerate(self._watcher.updates.ledgers.items()):
            variable = names.variable(optimizer) or "optimizer"
            yield f'{variable}.load_state_dict(saved["optimizers"][{number}])'
        yield 'torch.set_rng_state(saved["torch_rng"])'

    def _loading_shards(self, folder: str, names: Names) -> Iterator[str]:
        from firstfault.frameworks.torch.ranks import sharded_state

        return sharded_state.loading(folder, names, self._live_models(), self._optimizers())

    def forget_tensors(self) -> None:
        self._trained, self._loose = set(), {}

    def _warn(self, text: str) -> None:
        if self._leads:
            self._watcher.process.channel.send("message", text=f"warning: {text}")

    def _save(self, name: str) -> None:
        assert self._folder
        self._attempts += 1
        if not (self._leads or self._is_sharded):
            return
        if self._watcher.policy.has_ruin:  # Or --keep would push the sound ones out.
            self._watcher.process.gap("checkpoints, once the weights were ruined")
            return
        try:
            with private.without_torch_function(), self._watcher.aside():
                self._find_models()
                self._write(self._folder, name)
        except Exception as error:  # A full disk, or a `state_dict` of the program's own.
            self._warn(
                f"the checkpoint {name} was not saved ({_reason(error)}); the program goes on"
            )

    def _find_models(self, names: Names | None = None) -> None:
        """The outermost modules that hold what is being trained. This walks the heap."""
        trained = {id(p): p for p in self._watcher.audit.trained_parameters()}
        refs = [*self._models.values(), *self._loose.values()]
        if trained.keys() == self._trained and all(ref() is not None for ref in refs):
            return
        self._trained, self._models, self._loose = set(trained), {}, {}
        names = names or Names(sites.frames_from(sys._getframe()))
        found: list[nn.Module] = []
        for root in names.roots():
            if [trained.pop(id(p)) for p in root.parameters() if id(p) in trained]:
                found.append(root)
        for root in found:
            name = re.sub(r"\W", "_", names.module(root)) if len(found) > 1 else "model"
            self._models[_unused(name, {"parameters": None, **self._models})] = weakref.ref(root)
        for parameter in trained.values():
            name = _unused(names.variable(parameter) or "parameter", self._loose)
            self._loose[name] = weakref.ref(parameter)

    def _live_models(self) -> dict[str, nn.Module]:
        return {name: model for name, ref in self._models.items() if (model := ref()) is not None}

    def _optimizers(self) -> list[Any]:
        return [optimizer for optimizer, _ in self._watcher.updates.ledgers.items()]

    def _write(self, folder: CheckpointFolder, name: str) -> str | None:
        """Returns the entry's path, on the rank that makes it."""
        peers = self._watcher.peers
        if not (peers and self._is_sharded):
            return folder.add(name, self._files())
        from firstfault.frameworks.torch.ranks import sharded_state

        state = functools.partial(sharded_state.state_of, self._live_models(), self._optimizers())
        if not self._leads:
            sharded_state.write_together(peers, name, None, state)
            return None

        def write_shards_too(file: BinaryIO) -> None:
            sharded_state.write_together(peers, name, os.path.dirname(file.name), state)
            torch.save(_random_state(), file)

        summary = self._summary(sharded_state.FORMAT, [sharded_state.FOLDER])
        return folder.add(name, {"state.pt": write_shards_too, "checkpoint.json": summary})

    def _files(self) -> dict[str, Callable[[BinaryIO], Any]]:
        if not all(type(p) in values.PLAIN for p in self._watcher.audit.trained_parameters()):
            raise Unsavable("the model is sharded or quantised")
        states = {name: model.state_dict() for name, model in self._live_models().items()}
        if self._loose:
            states["parameters"] = {name: ref() for name, ref in self._loose.items()}
        files: dict[str, Callable[[BinaryIO], Any]] = {
            f"{name}.safetensors": functools.partial(write_state, state)
            for name, state in states.items()
        }
        rest = {"optimizers": [o.state_dict() for o in self._optimizers()], **_random_state()}
        summary = self._summary(FORMAT, list(files))
        return {
            **files,
            "state.pt": functools.partial(torch.save, rest),
            "checkpoint.json": summary,
        }

    def _summary(self, version: int, weights: list[str]) -> Callable[[BinaryIO], Any]:
        summary = {
            "format": version,
            "updates": self._watcher.process.pulse.updates,
            "epochs": self._watcher.epochs.number,
            "weights": weights,
            "optimizers": [type(optimizer).__name__ for optimizer in self._optimizers()],
        }
        return lambda file: file.write(json.dumps(summary, indent=2).encode())


def _reason(error: Exception) -> str:
    if raised_by_signal_handler(error.__traceback__):
        raise error
    problem = getattr(error, "strerror", None)
    return str(problem or (error if type(error) is Unsavable else type(error).__name__))


def _unused(name: str, taken: Mapping[str, Any]) -> str:
    names = (f"{name}_{number}" if number > 1 else name for number in range(1, len(taken) + 2))
    return next(free for free in names if free not in taken)


def _random_state() -> dict[str, Any]:
    """Of plain types only, so that `torch.load` opens it with `weights_only`."""
    state = {"torch_rng": torch.get_rng_state(), "python_rng": random.getstate()}
    if private.cuda_in_use():
        state["cuda_rng"] = torch.cuda.get_rng_state()
    if numpy_random := sys.modules.get("numpy.random"):
        legacy = numpy_random.get_state()
        if isinstance(legacy, tuple):
            state["numpy_rng"] = (legacy[0], legacy[1].tolist(), *legacy[2:])
    return state
