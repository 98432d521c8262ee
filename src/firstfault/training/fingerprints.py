"""Take fingerprints of the first updates, and then of ever fewer, for `firstfault diff`."""

from __future__ import annotations

import math
import sys
from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, suppress
from dataclasses import dataclass, field
from typing import Any, Protocol

from firstfault.observations.summary import StepSummary
from firstfault.storage import fingerprints as file
from firstfault.storage.fingerprints import Row, Settings
from firstfault.training.history import Attempt
from firstfault.training.run import Run
from firstfault.watched import checksums, provenance
from firstfault.watched.file_events import Ours

_FIRST_UPDATES = 8
_PER_DOUBLING = 4  # Then a million updates leave 80 lines, and a span is a fifth of its end.
_MOST_OPTIMIZERS = 32  # A cap on the file, for a sweep.
_LONGEST_WAIT = 16  # Batches of other optimizers, or updates whose loss is still on a device.


def next_sampled(step: int) -> int:
    """The first after this one."""
    if step < _FIRST_UPDATES:
        return step + 1
    gap = (1 << (step.bit_length() - 1)) // _PER_DOUBLING
    return (step // gap + 1) * gap


class Checksums(Protocol):
    """One for each of some tensors. They may still be on their way from a device."""

    def is_there(self) -> bool: ...
    def numbers(self) -> list[int]: ...


class Source(ABC):
    """What an adapter supplies."""

    @abstractmethod
    def unseen(self) -> AbstractContextManager[Any]:
        """Around the others."""

    @abstractmethod
    def checksums(self, tensors: Sequence[Any]) -> Checksums | None:
        """None if they cannot be had without a wait."""

    @abstractmethod
    def weights(self, update: Any) -> Sequence[tuple[Any, Any]]:
        """Each with its gradient, or None."""

    @abstractmethod
    def random(self) -> dict[str, int]:
        """Of the framework's own generators."""

    @abstractmethod
    def settings(self, update: Any) -> dict[str, Settings]: ...

    @abstractmethod
    def facts(self, update: Any) -> dict[str, Any]: ...

    @abstractmethod
    def listen(self, on_inputs: Callable[[Any], None] | None) -> None:
        """Hand on the first tensor that each step gives to a model, or stop that."""

    @abstractmethod
    def latest_batch(self) -> tuple[Sequence[Any] | None, Sequence[Any]]:
        """A loader's: its indices, and its tensors if all are alive."""

    def abandon(self, *held: object) -> None:  # noqa: B027
        """In a fork, before checksums that may be on their way are let go of."""


@dataclass
class _Draft:
    row: Row
    summary: StepSummary
    graded: list[bool] = field(default_factory=list)
    parts: dict[str, Checksums | None] = field(default_factory=dict)
    waited: int = 0

    def is_ready(self) -> bool:
        self.waited += 1
        has_loss = self.summary.loss is not None or self.waited > _LONGEST_WAIT
        return all(part.is_there() for part in self.parts.values() if part) and has_loss

    def line(self) -> str:
        row = self.row
        for name, numbers in ((name, part.numbers()) for name, part in self.parts.items() if part):
            if name == "held":
                pairs = zip(numbers, self.graded, strict=False)
                row.weights = checksums.in_any_order(number for number, has in pairs if has)
            setattr(row, name, checksums.in_any_order(numbers))
        row.loss, row.norm = self.summary.loss, self.summary.gradient_norm
        return row.line()


class Fingerprinter:
    def __init__(self, run: Run, source: Source) -> None:
        self._run, self._source = run, source
        self._start()
        run.process.on_fork.append(self._after_fork)

    def _after_fork(self) -> None:
        self._source.abandon(self._begun, self._drafts, self._batch)
        self._start()

    def _start(self) -> None:
        process = self._run.process
        self._is_on = bool(self._run.settings.out) and not process.is_standby
        self._path: str | None = None
        self._numbers: dict[int, int] = {}  # Of each optimizer, by the time of its creation.
        self._settings: dict[int, dict[str, Settings]] = {}
        self._loaded: dict[str, Any] = {}
        self._modules = 0  # How many were loaded then.
        self._begun: dict[Attempt, _Draft] = {}
        self._drafts: deque[_Draft] = deque()
        self._batch: tuple[int | None, dict[str, Checksums | None]] = (None, {})
        self._batches_wanted = _LONGEST_WAIT
        self._source.listen(self._on_inputs if self._is_on else None)

    def before_update(self, update: Attempt) -> None:
        history = update.history
        if update.step < history.next_fingerprint:
            return
        number = self._numbers.setdefault(history.created_as, len(self._numbers))
        if not self._is_on or number >= _MOST_OPTIMIZERS or self._run.process.scratch:
            history.next_fingerprint = math.inf
            return
        draft, source = _Draft(Row(number, update.step), update.summary), self._source
        self._begun = {update: draft}
        with source.unseen():
            weights = source.weights(update)
            self._take_gradients(draft, weights)
            if not update.step:
                draft.parts["start"] = source.checksums([weight for weight, _ in weights])
            settings = source.settings(update)
        if settings != self._settings.get(number):
            draft.row.settings = self._settings[number] = settings

    def after_update(self, update: Attempt) -> None:
        history, (order, batch), self._batch = update.history, self._batch, (None, {})
        if draft := self._begun.pop(update, None):
            history.next_fingerprint, source = next_sampled(update.step), self._source
            with source.unseen():
                weights = source.weights(update)
                if update.has_closure:
                    self._take_gradients(draft, weights)
                draft.parts |= {**batch, "held": source.checksums([w for w, _ in weights])}
                draft.row.random = {**source.random(), **host_random()}
                if self._path is None:
                    self._begin_file(source.facts(update))
            draft.row.order, draft.row.passes = order, self._run.backward_passes
            self._drafts.append(draft)
            self._batches_wanted = 0
            source.listen(None)
        if self._is_on and update.step + 1 >= history.next_fingerprint:
            self._batches_wanted = _LONGEST_WAIT
            self._source.listen(self._on_inputs)
        while self._drafts and self._drafts[0].is_ready():
            self._write(self._drafts.popleft().line())

    def finish(self) -> None:
        self._source.listen(None)
        while self._drafts:
            with suppress(RuntimeError):  # The device has failed.
                self._write(self._drafts.popleft().line())
        if self._path and len(sys.modules) != self._modules:
            self._write_loaded()

    def forget_tensors(self) -> None:
        self._begun = {}

    def _take_gradients(self, draft: _Draft, weights: Sequence[tuple[Any, Any]]) -> None:
        draft.graded = [gradient is not None for _, gradient in weights]
        gradients = [gradient for _, gradient in weights if gradient is not None]
        draft.parts["gradients"] = self._source.checksums(gradients)

    def _on_inputs(self, first: Any) -> None:
        source, self._batches_wanted = self._source, self._batches_wanted - 1
        if self._batches_wanted <= 0:
            source.listen(None)
        with source.unseen():
            indices, tensors = source.latest_batch()
            parts = {"inputs": source.checksums([first])}
            parts["batch"] = source.checksums(tensors) if tensors else None
        self._batch = (order_of(indices), parts)

    def _begin_file(self, facts: dict[str, Any]) -> None:
        self._path, rank = "", self._run.rank or 0
        with suppress(OSError), Ours():  # A full disk is no reason to disturb the program.
            self._path = file.create(str(self._run.settings.out), rank)
        self._write(file.facts_line({"rank": rank, **facts}))
        self._write_loaded()

    def _write_loaded(self) -> None:
        """A file keeps its first checksum: it may be edited for the next run meanwhile."""
        self._modules = len(sys.modules)
        sources = provenance.sources() | self._loaded.get("sources", {})
        if (loaded := {"packages": provenance.packages(), "sources": sources}) != self._loaded:
            self._loaded = loaded
            self._write(file.facts_line(loaded))

    def _write(self, line: str) -> None:
        if self._path and not self._run.process.scratch:
            with suppress(OSError), Ours(), open(self._path, "a") as stream:
                stream.write(line)


def host_random() -> dict[str, int]:
    generators = checksums.host_generators().items()
    return {name: checksums.of_host_generator(generator) for name, generator in generators}


def order_of(indices: Sequence[Any] | None) -> int | None:
    is_plain = indices and all(type(index).__name__ in ("int", "int64") for index in indices)
    return checksums.of_numbers(indices) if indices and is_plain else None
