"""Every number that is still on the device, each with the function that wants it.

Waiting for a device empties its queue of work, so numbers are gathered and fetched in one go.
"""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from enum import Enum, auto
from itertools import islice
from typing import NamedTuple

import torch
from torch import Tensor

from firstfault.errors import FaultError
from firstfault.frameworks.torch.base import private, values
from firstfault.frameworks.torch.record.recorders import Recorders
from firstfault.frameworks.torch.record.step import RecordedStep
from firstfault.training.run import Run

__tracebackhide__ = True  # For pytest.

_MOST_IN_FLIGHT = 8  # Then we wait for the oldest, while the device has the others to work on.
_POLLS_ON_THE_CPU = 3  # So that --like-cuda judges an update a few steps late, as a GPU does.


class Topic(Enum):
    """In the order in which they are judged."""

    WEIGHTS = auto()  # As the last update left them.
    INDICES = auto()  # How far the index guard moved each.
    UPDATE = auto()  # Gradients, loss and buffers.
    RESULTS = auto()  # Those computed without gradients.


class Arrived(NamedTuple):
    numbers: list[float]
    step: RecordedStep  # In which they were fetched, or sent on their way.
    may_raise: bool  # False once the program is over.


class Read(NamedTuple):
    scalars: Sequence[Tensor]
    then: Callable[[Arrived], Exception | None]  # What it returns is raised in the program.


class _InFlight:
    """Numbers on their way to the host. On the CPU, for --like-cuda, they pretend to be."""

    def __init__(self, reads: list[Read], step: RecordedStep, device: torch.device) -> None:
        self.reads, self.step = reads, step
        stacked = torch.stack(
            [s if s.device == device else s.to(device, non_blocking=True) for s in _flat(reads)]
        )
        self._host = stacked.to("cpu", non_blocking=True, copy=True)
        self._event = torch.cuda.current_stream(device).record_event() if stacked.is_cuda else None
        self._polls = 0

    def is_there(self) -> bool:
        self._polls += 1
        return self._event.query() if self._event else self._polls >= _POLLS_ON_THE_CPU

    def numbers(self) -> list[float]:
        if self._event and not self._event.query():
            self._event.synchronize()
        return self._host.tolist()


class PendingReads:
    def __init__(self, run: Run, recorders: Recorders) -> None:
        self._run = run
        self._recorders = recorders
        self._shield = run.process.shield
        self.queued: dict[Topic, list[Read]] = {}
        self.in_flight: deque[_InFlight] = deque()  # Of the main thread, oldest first.

    def add(self, topic: Topic, *reads: Read) -> None:
        if reads:
            self.queued.setdefault(topic, []).extend(reads)

    def take(self, *topics: Topic) -> list[Read]:
        return [read for topic in topics for read in self.queued.pop(topic, ())]

    def count(self, topic: Topic) -> int:
        return len(self.queued.get(topic, ()))

    def scalars(self, topic: Topic) -> list[Tensor]:
        return _flat(self.queued.get(topic, ()))

    def flush(self, *topics: Topic, may_raise: bool = True) -> None:
        """Wait once for the device, and judge what is queued under these topics."""
        if not self.queued.keys().isdisjoint(topics):
            self._judge(topics, may_raise)

    def keep_first_nonzero(self, topic: Topic) -> None:
        """Wait for the device, and judge nothing yet."""
        reads = self.take(topic)
        numbers = iter(values.read(_flat(reads), together=True))
        self.add(topic, *[r for r in reads if any([*islice(numbers, len(r.scalars))])][:1])

    def send(self, device: torch.device) -> None:
        """Start all that is queued on its way, with a copy of this step, and do not wait."""
        step = self._recorders.current.step.copy(self._run.step)
        self.in_flight.append(_InFlight(self.take(*Topic), step, device))

    def poll(self) -> None:
        """Judge what has come."""
        come = 0
        with self._shield:
            there = [sent.is_there() for sent in self.in_flight]
            come = max([*there, False].index(False), len(there) + 1 - _MOST_IN_FLIGHT)
        self.wait(come)

    def wait(self, most: int = _MOST_IN_FLIGHT, *, may_raise: bool = True) -> None:
        """Judge what is in flight. For when the device is waited for anyway."""
        for _ in range(most):
            if not self.in_flight or self._recorders.local.recorder is not self._recorders.main:
                return
            self._judge((), may_raise)

    def wait_at_end(self) -> None:
        with suppress(FaultError):  # The launcher has heard of it.
            self.wait(may_raise=False)

    def before_read(self, tensor: Tensor) -> None:
        """No value reaches the program while an index or an update behind it is unchecked."""
        if self.in_flight:
            waits = True
            with self._shield, private.without_torch_function():
                waits = self._run.settings.like_cuda or not tensor.is_cpu
            (self.wait if waits else self.poll)()
        self.flush(Topic.INDICES, Topic.RESULTS)

    def make_room(self) -> None:
        """The program wants memory, and an update in flight holds its optimizer and weights."""
        is_between_calls, main = False, self._recorders.main
        with self._shield:
            is_between_calls = bool(self.in_flight) and not (main.depth or main.stands_aside())
        if is_between_calls:
            self.wait()

    def drop_in_flight(self) -> None:
        """The device held the later updates back with a bad one."""
        self.in_flight.clear()

    def forget_tensors(self) -> None:
        self.queued.clear()
        self.in_flight.clear()

    def _judge(self, topics: Sequence[Topic], may_raise: bool) -> None:
        """With no topic, the oldest that is in flight."""
        error = None
        with self._shield, self._recorders.unrecorded():
            with private.without_torch_function():
                if topics:
                    reads, step = self.take(*topics), self._recorders.current.step
                    numbers = iter(values.read(_flat(reads), together=self._run.settings.like_cuda))
                else:
                    sent = self.in_flight.popleft()
                    reads, step, numbers = sent.reads, sent.step, iter(sent.numbers())
            for scalars, then in reads:
                if error := then(Arrived([*islice(numbers, len(scalars))], step, may_raise)):
                    self.drop_in_flight()
                    break
        if error and may_raise:
            raise error


def _flat(reads: Iterable[Read]) -> list[Tensor]:
    return [scalar for read in reads for scalar in read.scalars]
