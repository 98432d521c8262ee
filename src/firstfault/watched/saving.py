"""--checkpoint-dir and the last clean state: when to save, and what to say.

A program steps its scheduler, validates and averages after its loader has run out. So an epoch is
first written as a draft, and again when the next one begins: at the top of the program's loop, if
that is known from the epoch before, or else just before the loader's next iterator is made.
"""

from __future__ import annotations

import json
import os
import sys
import weakref
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass
from typing import Any

from firstfault.storage.checkpoint_folder import (
    DRAFT,
    LAST_CLEAN,
    SUMMARY,
    CheckpointFolder,
    next_attempt,
    summary_writer,
)
from firstfault.watched import sites
from firstfault.watched.epochs import Data, EpochCounter, Next
from firstfault.watched.fault_policy import FaultPolicy
from firstfault.watched.muting import without_output, without_warnings
from firstfault.watched.process import Process, Shield
from firstfault.watched.state import randomness, trainers
from firstfault.watched.state.contents import Contents, reason
from firstfault.watched.state.framework import Framework, State
from firstfault.watched.state.inventory import (
    OPTIMIZER,
    Finder,
    Inventory,
    Item,
    Training,
    newest,
)
from firstfault.watched.state.loop_top import LoopTop

_MOST_LINKED = 16
savers: weakref.WeakValueDictionary[str, Checkpoints] = weakref.WeakValueDictionary()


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


class Checkpoints:
    """Each adapter fills in the methods at the top."""

    def __init__(self, process: Process, framework: Framework, policy: FaultPolicy) -> None:
        settings = process.settings
        self._process, self._framework, self._policy = process, framework, policy
        self._folder = None
        if settings.checkpoint_dir:
            self._folder = CheckpointFolder(settings.checkpoint_dir, settings.keep)
        self.every = settings.checkpoint_every if self._folder else None  # None: every epoch.
        self.by_epoch = bool(self._folder and not self.every)
        self.draft: Draft | None = None
        self.from_files: set[str] = set()  # The checksums of tensors that the program loaded.
        self._finder = Finder(framework)
        self._held: Inventory | None = None
        self._top: LoopTop | None = None
        self._at_top: tuple[object, State] | None = None  # Its place, and the random state there.
        self._known_top: object = None
        self._frozen_files: dict[str, str] = {}
        self._earlier_updates = 0  # Of the run that this one resumes.
        self._newest_at_pass = 0
        self._attempt: int | None = None
        self._has_tried = self._is_at_next_epoch = False
        self._warned: set[str] = set()
        savers[framework.NAME] = self

    def _training(self) -> Training:
        raise NotImplementedError

    def _optimizers(self) -> list[Any]:
        """Each with its history."""
        raise NotImplementedError

    def _epochs(self) -> EpochCounter:
        raise NotImplementedError

    def _aside(self) -> AbstractContextManager[Any]:
        return nullcontext()

    def _is_sharded(self) -> bool:
        """If so, every rank must take part in writing the weights."""
        return False

    def _add_shards(self, contents: Contents, inventory: Inventory) -> list[Item]:
        """Returns the items that they hold."""
        return []

    def _assist(self, inventory: Inventory) -> None:
        """On a rank that does not lead: write its shards."""

    def _exchange(self, topic: str, random: State) -> dict[int, State]:
        """Hand the leader this rank's random state; on the leader, get the others'."""
        return {}

    @property
    def updates(self) -> int:
        return self._earlier_updates + self._process.pulse.updates

    def resume(self, epochs: int | None, updates: int) -> None:
        self._let_go()
        self._earlier_updates = updates - self._process.pulse.updates
        if epochs is not None:
            self._epochs().resume(epochs)

    def after_update(self, updates: int) -> None:
        if self.every and self.updates % self.every == 0:
            draft = self._begin(f"step-{self.updates:06d}", None)
            if draft:
                self._save(draft, final=True, in_step=True, with_trainer=False)
                items = draft.inventory.items
                has_more = any(not item.is_trained and item.kind != OPTIMIZER for item in items)
                self.draft = draft if has_more or draft.inventory.trainer else None

    def before_batch(self) -> None:
        """The scheduler and the averages have now followed the last update."""
        if self.every and (draft := self.draft):
            self.draft = None
            if draft.entry:
                self._save(draft, final=True, keeping=[self._framework.STATE_FILE])

    def before_update(self) -> None:
        self.before_batch()
        if self.draft and (self.draft.written_before is not Next.NO or self._has_moved_on()):
            self.conclude()

    def expect_end_of_epoch(self) -> None:
        """By the time that its end shows, the function that trains may have returned."""
        if self.by_epoch:
            self.conclude()
            self._stop_tracing()
            self._held = held = self._take("an epoch")
            if held and not held.trainer:
                self._top = LoopTop(self._on_top)

    def after_epoch(self, epochs: int) -> None:
        # A trial that was given up in the middle of an epoch may have made way for the next.
        if self.by_epoch and (self._held or newest(self._optimizers()) <= self._newest_at_pass):
            self.conclude()
            self.draft, self._held = self._begin(f"epoch-{epochs:04d}", self._held), None
            if self.draft and not (self._is_at_next_epoch and not self._has_moved_on()):
                self._save(self.draft, final=False)
                self.draft.checksums = self._checksums(self.draft)

    def before_pass(self, data: Data) -> None:
        """Just before a loader's iterator is made, which draws random numbers."""
        if not self.by_epoch:
            return
        epochs, frames = self._epochs(), sites.frames_from(sys._getframe(1))
        place = [(id(frame.f_code), frame.f_lineno) for frame in frames if sites.is_users(frame)]
        is_next = epochs.announce(data, tuple(place))
        self._is_at_next_epoch = is_next is Next.YES
        epochs.make_way(data)
        self._is_at_next_epoch, draft = False, self.draft
        self._newest_at_pass = newest(self._optimizers())
        if draft is None and self._held is None:
            self._stop_tracing()
        if draft is None or is_next is Next.NO:
            return
        if self._has_moved_on():
            self.conclude()
            return
        is_zipped = draft.written_before.value >= is_next.value
        if is_zipped and draft.exhaustions == epochs.exhaustions:
            return
        if is_next is Next.YES or not (self._is_sharded() or draft.is_final):
            self._save_anew(draft, final=is_next is Next.YES)
        if is_next is Next.YES and self._at_top:
            self._known_top = self._at_top[0]
        draft.written_before, draft.exhaustions = is_next, epochs.exhaustions

    def conclude(self) -> None:
        """Give an epoch's checkpoint its name, if no sure start of the next epoch did."""
        draft, self.draft = self.draft, None
        if draft:
            self._publish(draft)
            self._stop_tracing()

    def _publish(self, draft: Draft) -> None:
        if not (self._folder and draft.entry) or draft.is_final:
            return
        if draft.written_before is Next.NO and draft.updates == self.updates:
            # The training is over. Its best weights may have been loaded, or the model pruned.
            is_as_trained = draft.checksums and draft.checksums == self._checksums(draft)
            self._save(draft, final=True, keeping=None if is_as_trained else [trainers.FOLDER])
        if not draft.is_final:
            with Shield(lambda error: self._failed(draft.name, error)):
                self._folder.move(draft.entry, draft.name)

    def finish(self) -> None:
        """An epoch that a crash cut short keeps the name that says so."""
        if not self._process.failed:
            self.before_batch()
            self.conclude()
        self._let_go()
        updates = self._process.pulse.updates
        if self._folder and updates and not (self._has_tried or self._process.failed):
            problem = "no whole pass over a training DataLoader was seen; use --checkpoint-every N"
            if self.every:
                problem = f"the run made only {updates} updates"
            self._warn(f"no checkpoint was saved: {problem}")

    def last_clean(self) -> str | None:
        """Returns what to tell the user."""
        out, framework = self._process.settings.out, self._framework
        if out is None:
            return None
        try:
            with self._without_trace():
                inventory = self._finder.take(self._training())
                draft = Draft(LAST_CLEAN, self.updates, self._epochs().number, inventory)
                is_ruined = self._policy.has_ruin or (
                    not self._is_sharded()
                    and any(map(framework.has_nan, inventory.trained.values()))
                )
                if is_ruined:
                    return "Nothing: the weights held NaN before this update."
                contents = self._write(CheckpointFolder(out, separator="-"), LAST_CLEAN, draft)
                if contents is None or draft.entry is None:
                    return None
                code = "".join(f"\n    {line}" for line in _loading(draft, contents))
        except Exception as error:
            return f"Nothing: the state could not be saved ({reason(error)})."
        but = f", without {', '.join(contents.left_out)}" if contents.left_out else ""
        what = f"The weights, optimizer and random state from before that update{but}"
        return f"{what}. To load them:{code}"

    def _leads(self) -> bool:
        return self._framework.rank() == 0

    def _on_top(self, place: object) -> None:
        """Of nested loops, the epochs' is the outermost that comes round before the next epoch."""
        with Shield(lambda error: self._failed("an epoch", error)):
            if inventory := self._held or (self.draft and self.draft.inventory):
                with self._aside():
                    self._at_top = place, randomness.take(self._framework, inventory.sources)
            if place == self._known_top:
                self._is_at_next_epoch = True
                self._epochs().settle()
                self._is_at_next_epoch = False
                if self.draft and not self._has_moved_on():
                    self._save_anew(self.draft, final=True)
                    self.draft = None

    def _save_anew(self, draft: Draft, *, final: bool) -> None:
        draft.inventory, draft.updates = self._take(draft.name) or draft.inventory, self.updates
        self._save(draft, final=final, in_step=final)

    def _checksums(self, draft: Draft) -> list[str] | None:
        trained = list(draft.inventory.trained.values())
        with Shield(lambda error: None), self._aside():
            if all(map(self._framework.is_storable, trained)):
                return self._framework.checksums(trained)
        return None

    def _stop_tracing(self) -> None:
        if self._top:
            self._top.stop()
        self._top = self._at_top = None

    def _let_go(self) -> None:
        self._stop_tracing()
        self.draft = self._held = None

    def _has_moved_on(self) -> bool:
        """To another training, with a new optimizer."""
        return bool(self.draft and newest(self._optimizers()) > self.draft.inventory.newest)

    def _take(self, name: str) -> Inventory | None:
        with Shield(lambda error: self._failed(name, error)), self._aside(), without_warnings():
            return self._finder.take(self._training())
        return None

    def _begin(self, name: str, inventory: Inventory | None) -> Draft | None:
        self._has_tried, inventory = True, inventory or self._take(name)
        return Draft(name, self.updates, self._epochs().number, inventory) if inventory else None

    def _save(self, draft: Draft, *, final: bool, **how: Any) -> None:
        assert self._folder
        if self._policy.has_ruin or any(history.ruined for history in draft.inventory.histories):
            # Or --keep would push the sound ones out.
            self._process.gap("checkpoints, once the weights were ruined")
            return
        name = draft.name if final else DRAFT + draft.name
        with Shield(lambda error: self._failed(draft.name, error)), self._without_trace():
            if self._attempt is None:
                self._attempt = next_attempt(self._folder.path)
            if contents := self._write(self._folder, name, draft, **how):
                draft.is_final = final
                for part in set(contents.left_out) - self._warned:
                    self._warned.add(part)
                    self._warn(f"the checkpoints lack {part}")

    def _write(
        self,
        folder: CheckpointFolder,
        name: str,
        draft: Draft,
        *,
        keeping: list[str] | None = None,
        in_step: bool = False,
        with_trainer: bool = True,
    ) -> Contents | None:
        """With `keeping`, those files and the trained weights stay as the draft's entry has them.

        `in_step` says that every rank is here.
        """
        framework, inventory = self._framework, draft.inventory
        random = randomness.take(framework, inventory.sources)
        if self._at_top and draft.name != LAST_CLEAN:
            random = self._at_top[1]
        ranks = self._exchange(f"{name}/{draft.updates}", random) if in_step else {}
        if not self._leads():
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
            "attempt": self._attempt or 1,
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
    def _without_trace(self) -> Iterator[None]:
        """A `state_dict` of the program's own may print, warn or draw random numbers."""
        with self._aside(), without_warnings(), without_output():
            random, threading = randomness.take(self._framework, {}), sys.modules.get("threading")
            try:
                yield
            finally:
                if not threading or threading.active_count() == 1:  # Another may be drawing.
                    randomness.put_back(self._framework, random, {})

    def _failed(self, name: str, error: Exception) -> None:
        self._warn(f"the checkpoint {name} was not saved ({reason(error)}); the program goes on")

    def _warn(self, text: str) -> None:
        if self._leads():
            self._process.channel.send("message", text=f"warning: {text}")


def _loading(draft: Draft, contents: Contents) -> Iterator[str]:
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
