"""Random streams that training sees twice: in two workers, or in two epochs."""

from __future__ import annotations

from collections import Counter, defaultdict
from dataclasses import replace
from types import FrameType
from typing import Any

from firstfault.frameworks.torch.audit import worker_streams
from firstfault.frameworks.torch.audit.check import AuditContext, Check
from firstfault.frameworks.torch.base import randomness
from firstfault.frameworks.torch.program.loaders import Batch, samplers_of
from firstfault.frameworks.torch.program.optimizers import OptimizerHistory, Update
from firstfault.observations.misuse import RepeatedStream
from firstfault.rules.misuse import judge_stream
from firstfault.training.epochs import Epoch
from firstfault.watched import sites

_EPOCHS_EXAMINED = 4  # A cap on time; a repeat shows by the second.
_MOST_SEEDINGS = 16  # A cap on time, for a program that seeds at every step.
_SHORTEST_ORDER = 8  # Two fair shuffles of 8 agree once in 40,320 times.
_MOST_DATA_SETS = 64  # A cap on memory, for a sweep.

_Past = dict[Epoch, int | None]  # A data set's epochs, each with the seed of its workers.


class Streams(Check):
    rules = ("misuse/random-stream", "distributed/same-shuffle")

    def __init__(self, audit: AuditContext) -> None:
        super().__init__(audit)
        self.is_armed = False  # Wants to hear of the next updates.
        self._said = False
        self._run: int | None = None  # When the newest optimizer was made.
        self._pasts: dict[object, _Past] = {}
        self._seeded_at: sites.Site | None = None  # Since training began.
        self._armings = 0
        self._first: tuple[OptimizerHistory, dict[str, int]] | None = None
        self._starts: set[tuple[int, str, int, int]] = set()

    def on_new_run(self) -> None:
        """It may well be seeded like the last."""
        self._said, self._armings, self._seeded_at = False, 0, None
        self._pasts.clear()

    def on_seed(self, frame: FrameType, args: Any, kwargs: Any, result: Any) -> None:
        if self.audit.schedule.updates:
            self._seeded_at = sites.user_site(frame)
        self._arm()

    def on_update(self, update: Update) -> None:
        """Two updates in a row show where each stream stands, and whether training draws on it."""
        now = worker_streams.fingerprints(randomness.global_generators())
        if self._first is None:
            self._first = (update.history, now)
            return
        history, first = self._first
        if update.history is not history:
            return
        self._first, self.is_armed = None, False
        self.audit.checked("misuse/random-stream")
        for name, state in now.items():
            start = (history.created_as, name, first.get(name, state), state)
            if start in self._starts and first.get(name, state) != state:
                self._say(replace(self._blank(update.site), step=update.step, generator=name))
            self._starts.add(start)

    def on_training_batch(self, batch: Batch, epoch: Epoch) -> None:
        histories = self.program.optimizers.items()
        run = max((history.created_as for _, history in histories), default=None)
        if run != self._run:  # Far into a sweep, `on_new_run` comes only now and then.
            self._run, self._seeded_at = run, None
            self._pasts.clear()
        if self._said or len(self._pasts) > _MOST_DATA_SETS:
            return
        past = self._pasts.setdefault(epoch.data, {})
        if epoch not in past:
            if len(past) >= _EPOCHS_EXAMINED:
                return
            past[epoch] = batch.feed.base_seed
            if not self.is_armed:
                self._arm()
        self.audit.checked("misuse/random-stream")
        if self.run.rank is not None:
            self.audit.checked("distributed/same-shuffle")
        blank = replace(self._blank(batch.site), loader_at=sites.location_of(batch.feed.created_at))
        order = epoch.order
        is_shuffled = batch.feed.shuffles and all(type(index) is int for index in order)
        is_telling = is_shuffled and len(set(order)) >= _SHORTEST_ORDER
        if is_telling and any(earlier.order == order for earlier in list(past)[:-1]):
            has_set_epoch = any(hasattr(s, "set_epoch") for s in samplers_of(batch.feed.loader()))
            self._say(replace(blank, order=tuple(order[:4]), set_epoch=has_set_epoch))
        elif batch.feed.workers and (seen := self._in_workers(past, blank)):
            self._say(seen)

    def _blank(self, site: sites.Site | None) -> RepeatedStream:
        return RepeatedStream(
            step=self.run.step,
            generator="",
            seeded_at=sites.location_of(self._seeded_at),
            loaded_at=sites.location_of(site),
        )

    def _arm(self) -> None:
        self._armings += 1
        self._first, self.is_armed = None, self._armings <= _MOST_SEEDINGS and not self._said

    def _say(self, seen: RepeatedStream) -> None:
        if not self._said:
            finding = judge_stream(seen)
            if self.run.rank is not None and seen.set_epoch:
                finding = replace(finding, rule="distributed/same-shuffle")
            self._said = self.audit.say(finding)

    def _in_workers(self, past: _Past, blank: RepeatedStream) -> RepeatedStream | None:
        written = worker_streams.read(self.run.process.settings.events)
        records = [record for record in written if record["seed"] in past.values()]
        code = next((record["code"] for record in records if record["code"]), None)
        blank = replace(blank, in_workers=True, drawn_at=sites.locate(*code) if code else None)
        globals_ = randomness.global_generators()
        workers_at: dict[tuple[str, int, int], set[int]] = defaultdict(set)
        seeds_at: dict[tuple[str, int, int | None], set[int]] = defaultdict(set)
        for record in records:
            for name, (start, end) in record["drawn"].items():
                # A data set may seed a global generator for each sample; then only the end tells.
                is_global = name in globals_
                workers_at[name, record["seed"], end if is_global else start].add(record["worker"])
                seeds_at[name, start, end if is_global else None].add(record["seed"])
        for name in dict.fromkeys(name for name, _, _ in workers_at):
            workers = max(len(alike) for key, alike in workers_at.items() if key[0] == name)
            again = any(len(seeds) > 1 for key, seeds in seeds_at.items() if key[0] == name)
            if workers > 1 or again:
                across = workers if workers > 1 else 0
                return replace(
                    blank, generator=name, across_workers=across, copied=name not in globals_
                )
        firsts = {(r["seed"], r["batch"], r["worker"]) for r in records if r["batch"]}
        batches = Counter((seed, batch) for seed, batch, _ in firsts)
        workers = max(batches.values(), default=0)
        return replace(blank, across_workers=workers, same_batches=True) if workers > 1 else None
