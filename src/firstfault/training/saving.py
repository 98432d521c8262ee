"""--checkpoint-dir and the last clean state: when to save, and what to say.

A program steps its scheduler, validates and averages after its loader has run out. So an epoch is
first written as a draft, and again when the next one begins: at the top of the program's loop, if
that is known from the epoch before, or else just before the loader's next iterator is made.
"""

from __future__ import annotations

import sys
import weakref
from typing import Any

from firstfault.storage.checkpoint_folder import DRAFT, LAST_CLEAN, CheckpointFolder, next_attempt
from firstfault.training.epochs import Data, Next
from firstfault.training.ruins import Ruins
from firstfault.training.run import Run
from firstfault.training.state import randomness, trainers
from firstfault.training.state.contents import reason
from firstfault.training.state.framework import State
from firstfault.training.state.inventory import OPTIMIZER, Inventory
from firstfault.training.state.loop_top import LoopTop
from firstfault.training.state.writer import Draft, Writer, lines_to_load
from firstfault.watched import sites
from firstfault.watched.muting import without_warnings
from firstfault.watched.process import Shield

savers: weakref.WeakValueDictionary[str, Checkpoints] = weakref.WeakValueDictionary()


class Checkpoints:
    def __init__(self, run: Run, ruins: Ruins, writer: Writer) -> None:
        settings = run.settings
        self._run, self._ruins, self._writer = run, ruins, writer
        self._folder = None
        if settings.checkpoint_dir:
            self._folder = CheckpointFolder(settings.checkpoint_dir, settings.keep)
        self.every = settings.checkpoint_every if self._folder else None  # None: every epoch.
        self.by_epoch = bool(self._folder and not self.every)
        self._start()
        run.process.on_fork.append(self._start)
        savers[writer.framework.NAME] = self

    def _start(self) -> None:
        self.draft: Draft | None = None
        self._held: Inventory | None = None
        self._top: LoopTop | None = None
        self._at_top: tuple[object, State] | None = None  # Its place, and the random state there.
        self._known_top: object = None
        self._earlier_updates = 0  # Of the run that this one resumes.
        self._newest_at_pass = 0
        self._attempt: int | None = None
        self._has_tried = self._is_at_next_epoch = False
        self._warned: set[str] = set()

    @property
    def updates(self) -> int:
        return self._earlier_updates + self._run.updates

    @property
    def saves_next_update(self) -> bool:
        return self.every is not None and (self.updates + 1) % self.every == 0

    def resume(self, epochs: int | None, updates: int) -> None:
        self.let_go()
        self._earlier_updates = updates - self._run.updates
        if epochs is not None:
            self._run.epochs.resume(epochs)

    def after_update(self) -> None:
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
                self._save(draft, final=True, keeping=[self._writer.framework.STATE_FILE])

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

    def after_epoch(self) -> None:
        # A trial that was given up in the middle of an epoch may have made way for the next.
        if self.by_epoch and (self._held or self._writer.newest() <= self._newest_at_pass):
            self.conclude()
            self.draft, self._held = (
                self._begin(f"epoch-{self._run.epochs.number:04d}", self._held),
                None,
            )
            if self.draft and not (self._is_at_next_epoch and not self._has_moved_on()):
                self._save(self.draft, final=False)
                self.draft.checksums = self._writer.checksums(self.draft.inventory)

    def before_pass(self, data: Data) -> None:
        """Just before a loader's iterator is made, which draws random numbers."""
        if not self.by_epoch:
            return
        epochs, frames = self._run.epochs, sites.frames_from(sys._getframe(1))
        place = [(id(frame.f_code), frame.f_lineno) for frame in frames if sites.is_users(frame)]
        is_next = epochs.announce(data, tuple(place))
        self._is_at_next_epoch = is_next is Next.YES
        epochs.make_way(data)
        self._is_at_next_epoch, draft = False, self.draft
        self._newest_at_pass = self._writer.newest()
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
        if is_next is Next.YES or not (self._writer.is_sharded() or draft.is_final):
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
            is_as_trained = draft.checksums and draft.checksums == self._writer.checksums(
                draft.inventory
            )
            self._save(draft, final=True, keeping=None if is_as_trained else [trainers.FOLDER])
        if not draft.is_final:
            with Shield(lambda error: self._failed(draft.name, error)):
                self._folder.move(draft.entry, draft.name)

    def finish(self) -> None:
        """An epoch that a crash cut short keeps the name that says so."""
        if not self._run.process.failed:
            self.before_batch()
            self.conclude()
        self.let_go()
        updates = self._run.updates if self._run.latest else 0  # Or they are another framework's.
        if self._folder and updates and not (self._has_tried or self._run.process.failed):
            problem = "no whole pass over a training DataLoader was seen; use --checkpoint-every N"
            if self.every:
                problem = f"the run made only {updates} updates"
            self._warn(f"no checkpoint was saved: {problem}")

    def last_clean(self, *, together: bool) -> str | None:
        """Other ranks may call this `together`. Returns what to tell the user."""
        out, writer = self._run.settings.out, self._writer
        if out is None or not (together if writer.is_sharded() else writer.leads()):
            return None
        try:
            with writer.without_trace():
                draft = Draft(LAST_CLEAN, self.updates, self._run.epochs.number, writer.take())
                if self._ruins.in_this_trial() or writer.has_nan(draft.inventory):
                    return "Nothing: the weights held NaN before this update."
                folder = CheckpointFolder(out, separator="-")
                contents = writer.write(folder, LAST_CLEAN, draft, self._attempt or 1)
                if contents is None or draft.entry is None:
                    return None
                code = "".join(f"\n    {line}" for line in lines_to_load(draft, contents))
        except Exception as error:
            return f"Nothing: the state could not be saved ({reason(error)})."
        but = f", without {', '.join(contents.left_out)}" if contents.left_out else ""
        what = f"The weights, optimizer and random state from before that update{but}"
        return f"{what}. To load them:{code}"

    def _on_top(self, place: object) -> None:
        """Of nested loops, the epochs' is the outermost that comes round before the next epoch."""
        with Shield(lambda error: self._failed("an epoch", error)):
            if inventory := self._held or (self.draft and self.draft.inventory):
                with self._writer.unrecorded():
                    self._at_top = place, randomness.take(self._writer.framework, inventory.sources)
            if place == self._known_top:
                self._is_at_next_epoch = True
                self._run.epochs.settle()
                self._is_at_next_epoch = False
                if self.draft and not self._has_moved_on():
                    self._save_anew(self.draft, final=True)
                    self.draft = None

    def _save_anew(self, draft: Draft, *, final: bool) -> None:
        draft.inventory, draft.updates = self._take(draft.name) or draft.inventory, self.updates
        self._save(draft, final=final, in_step=final)

    def _stop_tracing(self) -> None:
        if self._top:
            self._top.stop()
        self._top = self._at_top = None

    def let_go(self) -> None:
        self._stop_tracing()
        self.draft = self._held = None

    def _has_moved_on(self) -> bool:
        """To another training, with a new optimizer."""
        return bool(self.draft and self._writer.newest() > self.draft.inventory.newest)

    def _take(self, name: str) -> Inventory | None:
        with (
            Shield(lambda error: self._failed(name, error)),
            self._writer.unrecorded(),
            without_warnings(),
        ):
            return self._writer.take()
        return None

    def _begin(self, name: str, inventory: Inventory | None) -> Draft | None:
        self._writer.wait_for_device()
        self._has_tried, inventory = True, inventory or self._take(name)
        return Draft(name, self.updates, self._run.epochs.number, inventory) if inventory else None

    def _save(self, draft: Draft, *, final: bool, **how: Any) -> None:
        assert self._folder
        if self._ruins.in_this_trial() or any(
            history.ruined for history in draft.inventory.histories
        ):
            # Or --keep would push the sound ones out.
            self._run.process.not_checked("checkpoints, once the weights were ruined")
            return
        name = draft.name if final else DRAFT + draft.name
        with Shield(lambda error: self._failed(draft.name, error)), self._writer.without_trace():
            if self._attempt is None:
                self._attempt = next_attempt(self._folder.path)
            how["random"] = self._at_top[1] if self._at_top else None
            if contents := self._writer.write(self._folder, name, draft, self._attempt, **how):
                draft.is_final = final
                for part in set(contents.left_out) - self._warned:
                    self._warned.add(part)
                    self._warn(f"the checkpoints lack {part}")

    def _failed(self, name: str, error: Exception) -> None:
        self._warn(f"the checkpoint {name} was not saved ({reason(error)}); the program goes on")

    def _warn(self, text: str) -> None:
        if self._writer.leads():
            self._run.process.say(f"warning: {text}")
