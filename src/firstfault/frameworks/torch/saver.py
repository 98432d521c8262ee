"""--checkpoint-dir: save the models, optimizers and random state of a program that does not."""

from __future__ import annotations

import functools
import os
import re
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any, BinaryIO

import torch
from torch import nn

from firstfault.frameworks.torch import private, values
from firstfault.frameworks.torch.audit.check import find_names
from firstfault.frameworks.torch.encoding import Ref
from firstfault.frameworks.torch.ranks import sharded_state
from firstfault.frameworks.torch.stored_tensors import write_state
from firstfault.watched.saving import Checkpoints, Files, Unsavable, host_random_state, unused

if TYPE_CHECKING:
    from firstfault.frameworks.torch.watcher import Watcher


class Saver:
    def __init__(self, watcher: Watcher) -> None:
        self._watcher = watcher
        self._checkpoints = Checkpoints(watcher.process, self._files, self._leads, self._assist)
        self.every = self._checkpoints.every  # None: every epoch.
        self._trained: set[int] = set()
        self._models: dict[str, Ref] = {}
        self._loose: dict[str, Ref] = {}
        self._held: list[Any] = []
        self._is_stopping = False

    def after_update(self, updates: int) -> None:
        with self._unwatched():
            self._checkpoints.after_update(updates)

    def expect_end_of_epoch(self) -> None:
        """By the time that its end shows, the function that trains may have returned."""
        if self._checkpoints.by_epoch:
            with private.without_torch_function():
                self._find_models()
            self._held = [*self._optimizers(), *self._live_models().values()]

    def after_epoch(self, epochs: int) -> None:
        with self._unwatched():
            self._checkpoints.after_epoch(epochs)
        self._held = []

    def finish(self) -> None:
        if not self._watcher.verdicts.stopped:
            self._checkpoints.finish()

    def save_last_clean(self, *, together: bool) -> str | None:
        """Before a stop, which other ranks may make `together`. Returns what to tell the user."""
        if self._is_sharded() and not together:
            return None
        self._is_stopping = True
        with self._unwatched():
            return self._checkpoints.save_last_clean(self._loading)

    def forget_tensors(self) -> None:
        self._trained, self._loose = set(), {}

    @contextmanager
    def _unwatched(self) -> Iterator[None]:
        with private.without_torch_function(), self._watcher.aside():
            yield

    def _leads(self) -> bool:
        peers = self._watcher.peers
        return peers.rank == 0 if peers else os.environ.get("RANK", "0") == "0"

    def _is_sharded(self) -> bool:
        ledgers = self._watcher.updates.ledgers.items()
        return self._watcher.peers is not None and any(ledger.party for _, ledger in ledgers)

    def _loading(self, path: Callable[[str], str]) -> Iterator[str]:
        names = find_names()
        if self._is_sharded():
            yield from sharded_state.loading(path, names, self._live_models(), self._optimizers())
            return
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

    def _find_models(self) -> None:
        """The outermost modules that hold what is being trained. This walks the heap."""
        trained = {id(p): p for p in self._watcher.audit.trained_parameters()}
        refs = [*self._models.values(), *self._loose.values()]
        if trained.keys() == self._trained and all(ref() is not None for ref in refs):
            return
        self._trained, self._models, self._loose = set(trained), {}, {}
        names = find_names()
        found: list[nn.Module] = []
        for root in names.roots():
            if [trained.pop(id(p)) for p in root.parameters() if id(p) in trained]:
                found.append(root)
        for root in found:
            name = re.sub(r"\W", "_", names.module(root)) if len(found) > 1 else "model"
            self._models[unused(name, {"parameters": None, **self._models})] = weakref.ref(root)
        for parameter in trained.values():
            name = unused(names.variable(parameter) or "parameter", self._loose)
            self._loose[name] = weakref.ref(parameter)

    def _live_models(self) -> dict[str, nn.Module]:
        return {name: model for name, ref in self._models.items() if (model := ref()) is not None}

    def _optimizers(self) -> list[Any]:
        return [optimizer for optimizer, _ in self._watcher.updates.ledgers.items()]

    def _files(self) -> Files | None:
        watcher, optimizers = self._watcher, self._optimizers()
        summary = functools.partial(self._checkpoints.summary, watcher.epochs.number)
        if watcher.policy.has_ruin:
            return None
        if self._is_sharded():
            return {
                "state.pt": self._write_with_shards,
                **summary([sharded_state.FOLDER], optimizers, sharded_state.FORMAT),
            }
        trained = watcher.audit.trained_parameters()
        if self._is_stopping and any(values.NAN in values.kinds_in(p) for p in trained):
            return None
        if not all(type(p) in values.PLAIN for p in trained):
            raise Unsavable("the model is sharded or quantised")
        self._find_models()
        states = {name: model.state_dict() for name, model in self._live_models().items()}
        if self._loose:
            states["parameters"] = {name: ref() for name, ref in self._loose.items()}
        files: Files = {
            f"{name}.safetensors": functools.partial(write_state, state)
            for name, state in states.items()
        }
        rest = {"optimizers": [o.state_dict() for o in optimizers], **_random_state()}
        return {
            **files,
            "state.pt": functools.partial(torch.save, rest),
            **summary(files, optimizers),
        }

    def _write_with_shards(self, file: BinaryIO) -> None:
        self._write_shards(os.path.dirname(file.name))
        torch.save(_random_state(), file)

    def _assist(self) -> None:
        if self._is_sharded() and not self._watcher.policy.has_ruin:
            self._write_shards(None)

    def _write_shards(self, draft: str | None) -> None:
        def gather() -> dict[str, Any]:
            self._find_models()
            return sharded_state.state_of(self._live_models(), self._optimizers())

        assert self._watcher.peers
        sharded_state.write_together(self._watcher.peers, draft, gather)


def _random_state() -> dict[str, Any]:
    """Of plain types only, so that `torch.load` opens it with `weights_only`."""
    state = {"torch_rng": torch.get_rng_state(), **host_random_state()}
    if private.cuda_in_use():
        state["cuda_rng"] = torch.cuda.get_rng_state()
    return state
