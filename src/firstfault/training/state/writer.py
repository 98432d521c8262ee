"""Write the state of a training that consists of modules and optimizers."""

from __future__ import annotations

import json
import os
import sys
from abc import abstractmethod
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager
from functools import partial
from typing import Any, BinaryIO

from firstfault.storage.checkpoint_folder import DRAFT, SUMMARY, CheckpointFolder, summary_writer
from firstfault.training.state import randomness, trainers
from firstfault.training.state.contents import Contents
from firstfault.training.state.framework import Framework, State
from firstfault.training.state.inventory import OPTIMIZER, Finder, Inventory, Item, Training, newest
from firstfault.training.writer import Request, Scope, Writer, Written
from firstfault.watched import sites
from firstfault.watched.muting import without_output, without_warnings
from firstfault.watched.process import Shield

_MOST_LINKED = 16  # Files of frozen weights that later checkpoints link to; a model has one.


class StateWriter(Writer):
    """Each adapter fills in the methods at the top."""

    def __init__(self, framework: Framework, optimizers: Callable[[], Iterable[Any]]) -> None:
        """`optimizers` gives all that are alive, oldest first, each with its history."""
        self.name = framework.NAME
        self._framework = framework
        self._optimizers = optimizers
        self._from_files: set[str] = set()  # The checksums of tensors that the program loaded.
        self._finder = Finder(framework)
        self._frozen_files: dict[str, str] = {}

    @abstractmethod
    def _training(self) -> Training: ...

    @abstractmethod
    def _unrecorded(self) -> AbstractContextManager[Any]: ...

    def _shards(self, inventory: Inventory) -> dict[Item, str]:
        """What all ranks must write together, and under which key."""
        return {}

    def _write_shards(self, shards: dict[Item, str], beside: BinaryIO | None) -> None:
        return

    def _gather(self, topic: str, random: State) -> dict[int, State]:
        """Hand the leader this rank's random state; on the leader, get the others'."""
        return {}

    def leads(self) -> bool:
        return self._framework.rank() == 0

    def take(self) -> Inventory:
        with self._unrecorded(), without_warnings():
            return self._finder.take(list(self._optimizers()), self._training())

    def newest(self) -> int:
        return newest(self._optimizers())

    def has_nan(self, holdings: Inventory) -> bool:
        trained = holdings.trained.values()
        with self._unrecorded():
            return not self.is_sharded() and any(map(self._framework.has_nan, trained))

    def checksums(self, holdings: Inventory) -> list[str] | None:
        trained = list(holdings.trained.values())
        # Without them, the weights that were written at the epoch's end are kept.
        with Shield(lambda error: None), self._unrecorded():
            if all(map(self._framework.is_storable, trained)):
                return self._framework.checksums(trained)
        return None

    def random_state(self, holdings: Inventory) -> State:
        with self._unrecorded():
            return randomness.take(self._framework, holdings.sources)

    def write(
        self, holdings: Inventory, folder: CheckpointFolder, request: Request
    ) -> Written | None:
        with self._without_trace():
            random = request.random or self.random_state(holdings)
            topic = f"{request.name}/{request.updates}"
            ranks = self._gather(topic, random) if request.in_step else {}
            if self.leads():
                state = {**random, "ranks": ranks} if ranks else dict(random)
                return self._store(self._collect(holdings, request, state), folder, request)
            with Shield(lambda error: None):  # The leader says what went wrong.
                if request.scope in (Scope.WHOLE, Scope.UPDATE):
                    self._write_shards(self._shards(holdings), None)
        return None

    def _collect(self, inventory: Inventory, request: Request, state: State) -> Contents:
        contents = Contents(self._framework, inventory, self._from_files, self._frozen_files)
        kept = {Scope.FOLLOWERS: self._framework.STATE_FILE, Scope.AFTERMATH: trainers.FOLDER}
        keeps_weights, shards = request.scope in kept, self._shards(inventory)
        if not keeps_weights:
            contents.add_loose_parameters()
        elif request.replacing:
            contents.keep(request.replacing, kept[request.scope])
        contents.add_shards(shards, partial(self._write_shards, shards))
        for item in inventory.items:
            is_done = item in shards or (item.is_trained and keeps_weights)
            if item.kind == OPTIMIZER or not is_done:
                contents.add(item)
        if not shards:
            state["optimizers"] = contents.optimizer_states()
            if inventory.trainer and request.scope is not Scope.UPDATE:
                contents.add_trainer(inventory.trainer, state)
        contents.add_state(state)
        return contents

    def _store(self, contents: Contents, folder: CheckpointFolder, request: Request) -> Written:
        summary = {
            "framework": self.name,
            "updates": request.updates,
            "epochs": request.epochs,
            "attempt": request.attempt,
            **contents.summary(),
        }
        files = {**contents.files, SUMMARY: summary_writer(summary)}
        entry = folder.add(request.name, files, replacing=request.replacing)
        if len(self._frozen_files) > _MOST_LINKED:
            self._frozen_files.clear()
        for file, key in () if request.name.startswith(DRAFT) else contents.frozen_files.items():
            self._frozen_files[key] = os.path.join(entry, file)
        return Written(entry, contents.left_out, list(_lines_to_load(entry, contents)))

    @contextmanager
    def _without_trace(self) -> Iterator[None]:
        """A `state_dict` of the program's own may print, warn or draw random numbers."""
        with self._unrecorded(), without_warnings(), without_output():
            random, threading = randomness.take(self._framework, {}), sys.modules.get("threading")
            try:
                yield
            finally:
                if not threading or threading.active_count() == 1:  # Another may be drawing.
                    randomness.put_back(self._framework, random, {})


def _lines_to_load(entry: str, contents: Contents) -> Iterator[str]:
    def path(*inside: str) -> str:
        return json.dumps(os.path.join(sites.shown(entry), *inside), ensure_ascii=False)

    # A trainer makes its optimizer and scheduler later, and loads them itself.
    trainer = contents.trainer
    items = [i for i in contents.objects if not (trainer and i.role and not i.is_trained)]
    given = (f"{item.names[0]}={item.expression}" for item in items)
    yield "import firstfault"
    yield f"firstfault.restore({', '.join([path(), *given])})"
    if trainer:
        models = (item.expression for item in items if item.value is trainer.model)
        yield trainer.resuming(path, next(models, "model"))
