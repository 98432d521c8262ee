"""Guard a fused optimizer's update without waiting for the device.

Such an optimizer skips its update if its `found_inf` is 1. We set that on the device, from the
gradients, and once set it stays set. The figures follow to the host in their own time. Each step's
tape is kept until they are there, so a fault is still replayed on the weights that it met.
"""

from __future__ import annotations

import math
from collections import deque
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
from torch import Tensor

from firstfault.errors import FaultError
from firstfault.frameworks.torch import measuring, private, values
from firstfault.frameworks.torch.index_guard import Clamp
from firstfault.frameworks.torch.ledger import Lateness, Update
from firstfault.frameworks.torch.measuring import Questions
from firstfault.frameworks.torch.recorder import Recorder, parameters_of
from firstfault.frameworks.torch.suspicions import Probe
from firstfault.frameworks.torch.weight_checks import WeightCheck

if TYPE_CHECKING:
    from firstfault.frameworks.torch.watcher import Watcher

__tracebackhide__ = True  # For pytest.

_MOST_UNCHECKED = 8  # Then we wait for the oldest, while the device has the others to work on.
_WARY_UPDATES = 256  # After a NaN that did no harm: the next is seen before the weights move on.
_POLLS_ON_THE_CPU = 3


class Arrival:
    """Numbers on their way to the host. On the CPU, for --like-cuda, they pretend to be."""

    def __init__(self, scalars: list[Tensor], device: torch.device) -> None:
        stacked = torch.stack(
            [s if s.device == device else s.to(device, non_blocking=True) for s in scalars]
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


class Unchecked(NamedTuple):
    update: Update
    questions: Questions
    arrival: Arrival
    weights: WeightCheck | None  # Of the update before.
    step: dict[str, Any]  # The recorder's.
    clamps: list[Clamp]
    probes: list[Probe]


class Latch:
    def __init__(self, watcher: Watcher) -> None:
        self._watcher = watcher
        self._recorder = watcher.local.recorder
        self._closed: Tensor | None = None
        self._wary_for = 0
        self.unchecked: deque[Unchecked] = deque()
        settings = watcher.process.settings
        # No other policy holds an update back. A block may end at any step.
        self._is_allowed = (
            settings.on_fault == "stop" and settings.deep_from is None and not settings.in_process
        )

    def forget_tensors(self) -> None:
        self.unchecked.clear()
        self._closed = None

    def prepare(self, recorder: Recorder, update: Update) -> bool:
        """Whether to `hold` this update. If not, every earlier one is judged first."""
        may_hold = False
        with self._watcher.process.shield:
            may_hold = self._may_hold(recorder, update) and self._are_fit(update)
        if may_hold:
            self.poll()
        if may_hold and not self._wary_for:
            return True
        self.settle()
        self._wary_for = max(0, self._wary_for - 1)
        return False

    def _may_hold(self, recorder: Recorder, update: Update) -> bool:
        watcher, ledger, every = self._watcher, update.ledger, self._watcher.saver.every
        return (
            self._is_allowed
            and update.trusted
            and recorder is self._recorder
            and private.can_skip_on_device(update.optimizer)
            and not (watcher.audit.is_due or watcher.peers or ledger.fragile or update.evaluation)
            and ledger.baseline is not None
            and update.step < ledger.next_calm
            and not (every and (watcher.process.pulse.updates + 1) % every == 0)
            and private.backward_task() < 0
        )

    def _are_fit(self, update: Update) -> bool:
        """Whether the gradients are ordinary ones, on one device, whose latch this is."""
        with private.without_torch_function():
            gradients = measuring.gradients_of(parameters_of(update.optimizer))
            if not all(
                type(g) is Tensor and g.numel() and values.floats(g) is g for g in gradients
            ):
                return False
            tensors = gradients if self._closed is None else [*gradients, self._closed]
            devices = {tensor.device for tensor in tensors}
        is_one = bool(gradients) and len(devices) == 1
        return is_one and (self._watcher.like_cuda or devices.pop().type == "cuda")

    def hold(self, update: Update, questions: Questions, weights: WeightCheck | None) -> None:
        """Leave this update for the device to allow."""
        watcher, attributes, scalars = self._watcher, vars(update.optimizer), questions.scalars
        with private.without_torch_function():
            # A norm can overflow by itself, and a healthy update must never be skipped.
            largest = torch.stack(private.norms(measuring.gradients_of(questions.graded), math.inf))
            spoilt = ~largest.isfinite() | torch.stack(scalars["gradients"]).isnan()
            closed, device = spoilt.any(), spoilt.device
            own = overflow = attributes.get("found_inf")  # A GradScaler's.
            if overflow is not None:
                overflow = overflow.to(device, non_blocking=True).reshape(())
                closed &= overflow == 0
            for flag in (*scalars["indices"], self._closed):
                if flag is not None:
                    closed |= flag.to(device, torch.bool, non_blocking=True)
            skip = closed.float() if overflow is None else torch.where(closed, 1.0, overflow)
            scalars["spoilt"] = list(spoilt.float().unbind())
            arrival = Arrival(questions.flat(), device)
        update.late, self._closed = Lateness(watcher.epochs.number), closed
        guard, suspicions, step = watcher.guard, watcher.suspicions, self._recorder.step_so_far()
        self.unchecked.append(
            Unchecked(update, questions, arrival, weights, step, guard.pending, suspicions.probes)
        )
        guard.pending, suspicions.probes = [], []
        update.flagged = {} if own is None else {"found_inf": own}
        attributes["found_inf"] = skip

    def poll(self) -> None:
        """Judge the updates whose figures have come."""
        come = 0
        with self._watcher.process.shield:
            if self._watcher.local.recorder is self._recorder:
                there = [entry.arrival.is_there() for entry in self.unchecked]
                come = max([*there, False].index(False), len(there) + 1 - _MOST_UNCHECKED)
        for _ in range(come):
            self._judge_oldest(raising=True)

    def settle(self) -> None:
        """Judge them all. For when the device is waited for anyway."""
        while self.unchecked and self._watcher.local.recorder is self._recorder:
            self._judge_oldest(raising=True)

    def make_room(self) -> None:
        """The program wants memory, and an unchecked update holds its optimizer and weights."""
        if not self.unchecked:
            return
        is_between_calls = False
        with self._watcher.process.shield:
            is_between_calls = not (self._recorder.depth or self._recorder.stands_aside())
        if is_between_calls:
            self.settle()

    def settle_at_end(self) -> None:
        with suppress(FaultError):  # The launcher has heard of it.
            while self.unchecked and self._watcher.local.recorder is self._recorder:
                self._judge_oldest(raising=False)

    def _judge_oldest(self, *, raising: bool) -> None:
        if not self.unchecked:  # We have detached.
            return
        watcher, entry, bad_index = self._watcher, self.unchecked.popleft(), False
        update, questions = entry.update, entry.questions
        with ExitStack() as rewound:
            with watcher.process.shield, watcher.aside():
                rewound.enter_context(self._back_at(entry))
                numbers = entry.arrival.numbers()
                reading = measuring.conclude(watcher, self._recorder, update, questions, numbers)
                if reading.bad_loss or reading.buffers or watcher.suspicions.probes:
                    self._wary_for = _WARY_UPDATES
                bad_index = reading.bad_index
                if bad_index or (reading.bad and not reading.extras.get("overflow")):
                    self.forget_tensors()  # The later updates were held back with this one.
                    rewound.enter_context(_with_gradients(questions.graded))
                watcher.updates.judge(self._recorder, update, reading, entry.weights)
                watcher.suspicions.settle_probes(self._recorder)
            if bad_index:
                watcher.guard.settle(raising=raising)

    @contextmanager
    def _back_at(self, entry: Unchecked) -> Iterator[None]:
        watcher, guard, suspicions = self._watcher, self._watcher.guard, self._watcher.suspicions
        now = guard.pending, suspicions.probes, watcher.step
        guard.pending, suspicions.probes = entry.clamps, entry.probes
        watcher.set_step(entry.update.step)
        assert entry.update.late
        entry.update.late.later = len(self.unchecked)
        try:
            with self._recorder.back_at(entry.step):
                yield
        finally:
            guard.pending, suspicions.probes = now[:2]
            watcher.set_step(now[2])


@contextmanager
def _with_gradients(parameters: list[Tensor]) -> Iterator[None]:
    """A finding counts the parameters that had gradients. The program has cleared them since."""
    cleared = [p for p in parameters if p.grad is None]
    for parameter in cleared:
        parameter.grad = torch.zeros_like(parameter)
    try:
        yield
    finally:
        for parameter in cleared:
            parameter.grad = None
