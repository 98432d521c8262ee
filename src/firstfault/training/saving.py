"""--checkpoint-dir and the last clean state: when to save, and what to say.

A program steps its scheduler, validates and averages after its loader has run out. So an epoch is
first written as a draft, and again when the next one begins: at the top of the program's loop, if
that is known from the epoch before, or else just before the loader's next iterator is made.
"""

from __future__ import annotations

import sys
import weakref
from dataclasses import dataclass
from typing import Any

from firstfault.storage.checkpoint_folder import DRAFT, LAST_CLEAN, CheckpointFolder, next_attempt
from firstfault.training.epochs import Data, Next
from firstfault.training.ruins import Ruins
from firstfault.training.run import Run
from firstfault.training.writer import Holdings, Request, Scope, Writer, reason
from firstfault.watched import sites
from firstfault.watched.loop_top import LoopTop
from firstfault.watched.process import Shield

savers: weakref.WeakValueDictionary[str, Checkpoints] = weakref.WeakValueDictionary()


@dataclass
class Draft:
    """A checkpoint that may be written again, as the program goes on to finish its step."""

    name: str
    updates: int
    epochs: int | None
    holdings: Holdings
    entry: str | None = None
    checksums: object = None  # Of the trained weights, when it was first written.
    is_final: bool = False  # Its entry has its own name.
    written_before: Next = Next.NO  # The pass.
    exhaustions: int = 0  # By then.


class Checkpoints:
    def __init__(self, run: Run, ruins: Ruins, writer: Writer) -> None:
        settings = run.settings
        self._run = run
        self._ruins = ruins
        self._writer = writer
        self._folder = None
        if settings.checkpoint_dir:
            self._folder = CheckpointFolder(settings.checkpoint_dir, settings.keep)
        self.every = settings.checkpoint_every if self._folder else None  # None: every epoch.
        self.by_epoch = bool(self._folder and not self.every)
        self._start()
        run.process.on_fork.append(self._start)
        savers[writer.name] = self

    def _start(self) -> None:
        self.draft: Draft | None = None
        self._held: Holdings | None = None
        self._top: LoopTop | None = None
        self._at_top: tuple[object, Any] | None = None  # Its place, and the random state there.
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
        is_due = self.every and self.updates % self.every == 0
        if is_due and (draft := self._begin(f"step-{self.updates:06d}", None)):
            self._save(draft, final=True, scope=Scope.UPDATE, in_step=True)
            self.draft = draft if draft.holdings.has_followers else None

    def before_batch(self) -> None:
        """The scheduler and the averages have now followed the last update."""
        if self.every and (draft := self.draft):
            self.draft = None
            if draft.entry:
                self._save(draft, final=True, scope=Scope.FOLLOWERS)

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
            if held and not held.keeps_its_place:
                self._top = LoopTop(self._on_top)

    def after_epoch(self) -> None:
        # A trial that was given up in the middle of an epoch may have made way for the next.
        if self.by_epoch and (self._held or self._writer.newest() <= self._newest_at_pass):
            self.conclude()
            self.draft = self._begin(f"epoch-{self._run.epochs.number:04d}", self._held)
            self._held = None
            if self.draft and not (self._is_at_next_epoch and not self._has_moved_on()):
                self._save(self.draft, final=False)
                self.draft.checksums = self._writer.checksums(self.draft.holdings)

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
            is_same = draft.checksums and draft.checksums == self._writer.checksums(draft.holdings)
            self._save(draft, final=True, scope=Scope.WHOLE if is_same else Scope.AFTERMATH)
        if not draft.is_final:
            with self._trying(draft.name):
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
            holdings = writer.take()
            if self._ruins.in_this_trial() or writer.has_nan(holdings):
                return "Nothing: the weights held NaN before this update."
            request = Request(LAST_CLEAN, self.updates, self._run.epochs.number, self._attempt or 1)
            written = writer.write(holdings, CheckpointFolder(out, separator="-"), request)
        except Exception as error:
            return f"Nothing: the state could not be saved ({reason(error)})."
        if written is None:
            return None
        but = f", without {', '.join(written.left_out)}" if written.left_out else ""
        what = f"The weights, optimizer and random state from before that update{but}"
        return "\n    ".join([f"{what}. To load them:", *written.lines_to_load])

    def _on_top(self, place: object) -> None:
        """Of nested loops, the epochs' is the outermost that comes round before the next epoch."""
        with self._trying("an epoch"):
            if holdings := self._held or (self.draft and self.draft.holdings):
                self._at_top = place, self._writer.random_state(holdings)
            if place == self._known_top:
                self._is_at_next_epoch = True
                self._run.epochs.settle()
                self._is_at_next_epoch = False
                if self.draft and not self._has_moved_on():
                    self._save_anew(self.draft, final=True)
                    self.draft = None

    def _save_anew(self, draft: Draft, *, final: bool) -> None:
        draft.holdings, draft.updates = self._take(draft.name) or draft.holdings, self.updates
        self._save(draft, final=final, in_step=final)

    def _stop_tracing(self) -> None:
        if self._top:
            self._top.stop()
        self._top = self._at_top = None

    def let_go(self) -> None:
        self._stop_tracing()
        self.draft = self._held = None

    def _has_moved_on(self) -> bool:
        """To another training, with a new history."""
        return bool(self.draft and self._writer.newest() > self.draft.holdings.newest)

    def _take(self, name: str) -> Holdings | None:
        with self._trying(name):
            return self._writer.take()
        return None

    def _begin(self, name: str, holdings: Holdings | None) -> Draft | None:
        self._writer.wait_for_device()
        self._has_tried, holdings = True, holdings or self._take(name)
        return Draft(name, self.updates, self._run.epochs.number, holdings) if holdings else None

    def _save(self, draft: Draft, *, final: bool, **how: Any) -> None:
        assert self._folder
        if self._ruins.in_this_trial() or any(h.ruined for h in draft.holdings.histories):
            # Or --keep would push the sound ones out.
            self._run.process.not_checked("checkpoints, once the weights were ruined")
            return
        name = draft.name if final else DRAFT + draft.name
        how["random"] = self._at_top[1] if self._at_top else None
        with self._trying(draft.name):
            self._attempt = self._attempt or next_attempt(self._folder.path)
            request = Request(name, draft.updates, draft.epochs, self._attempt, draft.entry, **how)
            if written := self._writer.write(draft.holdings, self._folder, request):
                draft.entry, draft.is_final = written.entry, final
                for part in set(written.left_out) - self._warned:
                    self._warned.add(part)
                    self._warn(f"the checkpoints lack {part}")

    def _trying(self, name: str) -> Shield:
        text = f"the checkpoint {name} was not saved"
        return Shield(lambda error: self._warn(f"{text} ({reason(error)}); the program goes on"))

    def _warn(self, text: str) -> None:
        if self._writer.leads():
            self._run.process.say(f"warning: {text}")
