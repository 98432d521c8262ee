"""Write a training's state into a checkpoint folder."""

from __future__ import annotations

import json
import os
import sys
from abc import ABC, abstractmethod
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass
from typing import Any

from firstfault.storage.checkpoint_folder import DRAFT, SUMMARY, CheckpointFolder, summary_writer
from firstfault.training.epochs import Next
from firstfault.training.state import randomness, trainers
from firstfault.training.state.contents import Contents
from firstfault.training.state.framework import Framework, State
from firstfault.training.state.inventory import OPTIMIZER, Finder, Inventory, Item, Training, newest
from firstfault.watched import sites
from firstfault.watched.muting import without_output, without_warnings
from firstfault.watched.process import Shield

_MOST_LINKED = 16  # Files of frozen weights that later checkpoints link to; a model has one.


@dataclass
class Draft:
    """A checkpoint that may be written again, as the program goes on to finish its step."""

    name: str
    updates: int
    epochs: int | None
    inventory: Inventory
    entry: str | None = None
    checksums: list[str] | None = None  # Of the trained weights, when it was first written.
    is_final: bool = False  # Its entry has its own name.
    written_before: Next = Next.NO  # The pass.
    exhaustions: int = 0  # By then.


class Writer(ABC):
    """Each adapter fills in the methods at the top."""

    def __init__(self, framework: Framework) -> None:
        self.framework = framework
        self.from_files: set[str] = set()  # The checksums of tensors that the program loaded.
        self._finder = Finder(framework)
        self._frozen_files: dict[str, str] = {}

    @abstractmethod
    def training(self) -> Training: ...

    @abstractmethod
    def optimizers(self) -> list[tuple[Any, Any]]:
        """Each with its history."""

    @abstractmethod
    def unrecorded(self) -> AbstractContextManager[Any]: ...

    def wait_for_device(self) -> None:
        """Judge every update whose figures are still on their way."""
        return

    def is_sharded(self) -> bool:
        """If so, every rank must take part in writing the weights."""
        return False

    def _add_shards(self, contents: Contents, inventory: Inventory) -> list[Item]:
        """Returns the items that they hold."""
        return []

    def _assist(self, inventory: Inventory) -> None:
        """On a rank that does not lead: write its shards."""
        return

    def _exchange(self, topic: str, random: State) -> dict[int, State]:
        """Hand the leader this rank's random state; on the leader, get the others'."""
        return {}

    def leads(self) -> bool:
        return self.framework.rank() == 0

    def take(self) -> Inventory:
        return self._finder.take(self.training())

    def newest(self) -> int:
        """When the newest optimizer was made."""
        return newest(self.optimizers())

    def has_nan(self, inventory: Inventory) -> bool:
        trained = inventory.trained.values()
        return not self.is_sharded() and any(map(self.framework.has_nan, trained))

    def checksums(self, inventory: Inventory) -> list[str] | None:
        trained = list(inventory.trained.values())
        with Shield(lambda error: None), self.unrecorded():
            if all(map(self.framework.is_storable, trained)):
                return self.framework.checksums(trained)
        return None

    def write(
        self,
        folder: CheckpointFolder,
        name: str,
        draft: Draft,
        attempt: int,
        *,
        random: State | None = None,
        keeping: list[str] | None = None,
        in_step: bool = False,
        with_trainer: bool = True,
    ) -> Contents | None:
        """With `keeping`, those files and the trained weights stay as the draft's entry has them.

        `in_step` says that every rank is here.
        """
        framework, inventory = self.framework, draft.inventory
        random = random or randomness.take(framework, inventory.sources)
        ranks = self._exchange(f"{name}/{draft.updates}", random) if in_step else {}
        if not self.leads():
            if keeping is None:
                with Shield(lambda error: None):  # The leader says what went wrong.
                    self._assist(inventory)
            return None
        contents = Contents(framework, inventory, self.from_files, self._frozen_files)
        if keeping is None:
            contents.add_loose_parameters()
        elif draft.entry:
            contents.keep(draft.entry, keeping)
        sharded = self._add_shards(contents, inventory)
        for item in inventory.items:
            is_done = item in sharded or (item.is_trained and keeping is not None)
            if item.kind == OPTIMIZER or not is_done:
                contents.add(item)
        state = {**random, "ranks": ranks} if ranks else dict(random)
        if not sharded:
            state["optimizers"] = contents.optimizer_states()
            if inventory.trainer and with_trainer and trainers.FOLDER not in contents.files:
                contents.add_trainer(inventory.trainer, random)
        contents.add_state(state)
        summary = {
            "framework": framework.NAME,
            "updates": draft.updates,
            "epochs": draft.epochs,
            "attempt": attempt,
            **contents.summary(),
        }
        files = {**contents.files, SUMMARY: summary_writer(summary)}
        entry = draft.entry = folder.add(name, files, replacing=draft.entry)
        if len(self._frozen_files) > _MOST_LINKED:
            self._frozen_files.clear()
        for file, key in () if name.startswith(DRAFT) else contents.frozen_files.items():
            self._frozen_files[key] = os.path.join(entry, file)
        return contents

    @contextmanager
    def without_trace(self) -> Iterator[None]:
        """A `state_dict` of the program's own may print, warn or draw random numbers."""
        with self.unrecorded(), without_warnings(), without_output():
            random, threading = randomness.take(self.framework, {}), sys.modules.get("threading")
            try:
                yield
            finally:
                if not threading or threading.active_count() == 1:  # Another may be drawing.
                    randomness.put_back(self.framework, random, {})


def lines_to_load(draft: Draft, contents: Contents) -> Iterator[str]:
    def path(*inside: str) -> str:
        return json.dumps(os.path.join(sites.shown(draft.entry or ""), *inside), ensure_ascii=False)

    trainer = draft.inventory.trainer
    if not any(name.startswith(f"{trainers.FOLDER}/") for name in contents.files):
        trainer = None
    # A trainer makes its optimizer and scheduler later, and loads them itself.
    items = [i for i in contents.objects if not (trainer and i.role and not i.is_trained)]
    given = {item: f"{item.names[0]}={item.expression}" for item in items}
    yield "import firstfault"
    yield f"firstfault.restore({', '.join([path(), *given.values()])})"
    if trainer:
        models = (item.expression for item in items if item.value is trainer.model)
        yield trainer.resuming(path, next(models, "model"))
