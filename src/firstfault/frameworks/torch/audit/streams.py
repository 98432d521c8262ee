"""Random streams that training sees twice: in two workers, or in two epochs."""

from __future__ import annotations

from collections import Counter, defaultdict
from dataclasses import dataclass, field, replace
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

_EPOCHS_EXAMINED = 4
_MOST_SEEDINGS = 16
_SHORTEST_ORDER = 8
_MOST_DATA_SETS = 64


@dataclass
class _Past:
    epochs: list[Epoch] = field(default_factory=list)
    seeds: list[int | None] = field(default_factory=list)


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
        now = {
            name: randomness.fingerprint(g) for name, g in randomness.global_generators().items()
        }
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
                seeded_at = sites.location_of(self._seeded_at)
                self._say(
                    RepeatedStream(
                        step=update.step,
                        generator=name,
                        seeded_at=seeded_at,
                        loaded_at=sites.location_of(update.site),
                    )
                )
            self._starts.add(start)

    def on_training_batch(self, batch: Batch, epoch: Epoch) -> None:
        histories = self.program.optimizers.items()
        run = max((history.created_as for _, history in histories), default=None)
        if run != self._run:  # Far into a sweep, `on_new_run` comes only now and then.
            self._run, self._seeded_at = run, None
            self._pasts.clear()
        if self._said or len(self._pasts) > _MOST_DATA_SETS:
            return
        past = self._pasts.setdefault(epoch.data, _Past())
        if all(epoch is not other for other in past.epochs):
            if len(past.epochs) >= _EPOCHS_EXAMINED:
                return
            past.epochs.append(epoch)
            past.seeds.append(batch.feed.base_seed)
            if not self.is_armed:
                self._arm()
        self.audit.checked("misuse/random-stream")
        if self.run.rank is not None:
            self.audit.checked("distributed/same-shuffle")
        blank = RepeatedStream(
            step=self.run.step,
            generator="",
            loader_at=sites.location_of(batch.feed.created_at),
            seeded_at=sites.location_of(self._seeded_at),
            loaded_at=sites.location_of(batch.site),
        )
        order = epoch.order
        is_shuffled = (
            batch.feed.shuffles
            and len(order) >= _SHORTEST_ORDER
            and all(type(i) is int for i in order)
        )
        if (
            is_shuffled
            and len(set(order)) >= _SHORTEST_ORDER
            and any(e.order == order for e in past.epochs[:-1])
        ):
            has_set_epoch = any(hasattr(s, "set_epoch") for s in samplers_of(batch.feed.loader()))
            self._say(replace(blank, order=tuple(order[:4]), set_epoch=has_set_epoch))
        elif batch.feed.workers and (seen := self._in_workers(past, blank)):
            self._say(seen)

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
        records = [
            r
            for r in worker_streams.read(self.run.process.settings.events)
            if r["seed"] in past.seeds
        ]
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
                return replace(
                    blank,
                    generator=name,
                    across_workers=workers if workers > 1 else 0,
                    copied=name not in globals_,
                )
        batches = Counter(
            (seed, batch)
            for seed, batch, _ in {
                (r["seed"], r["batch"], r["worker"]) for r in records if r["batch"]
            }
        )
        workers = max(batches.values(), default=0)
        return replace(blank, across_workers=workers, same_batches=True) if workers > 1 else None
