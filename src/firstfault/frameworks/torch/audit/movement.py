"""Whether parameters move, judged by a sample of each one's elements."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from firstfault.frameworks.torch import values
from firstfault.frameworks.torch.audit.check import Check, Step, find_names, labels
from firstfault.frameworks.torch.identity import IdentityMap
from firstfault.frameworks.torch.recorder import parameters_of
from firstfault.frameworks.torch.tape import Call
from firstfault.observations.ineffective import NeverStepped, StuckParameters
from firstfault.rules.ineffective.parameters import judge_never_stepped, judge_stuck
from firstfault.watch import sites

if TYPE_CHECKING:
    from firstfault.frameworks.torch.audit.auditor import Auditor

_SAMPLED = 256
_PATIENCE = 32  # Updates.
_PATIENCE_AT_END = 16
_LEAST_PUSHES = 3
_LEAST_ELEMENTS = 4
_FEWEST_PASSES = 16
_LOW_PRECISION = (torch.bfloat16, torch.float16)


@dataclass
class _Sample:
    first: Tensor
    moved: bool = False
    pushes: Tensor | None = None  # How often each element was seen to have a gradient.
    push: Tensor | None = None  # The latest such gradient.


@dataclass
class _Course:
    since: int
    next_look: int = _PATIENCE_AT_END
    settled: bool = False
    pending: StuckParameters | None = None


class Movement(Check):
    rules = ("ineffective/not-moving",)

    def __init__(self, auditor: Auditor) -> None:
        super().__init__(auditor)
        self._samples: IdentityMap[_Sample] = IdentityMap()
        self._courses: IdentityMap[_Course] = IdentityMap()
        self._unstepped: NeverStepped | None = None
        self._writes = 0

    def track(self, parameter: Tensor) -> _Sample | None:
        known = self._samples.get(parameter)
        if known is None and (first := _sample(parameter)) is not None:
            known = self._samples.put(parameter, _Sample(first))
        return known

    def is_still(self, parameter: Tensor) -> bool:
        """Since it was first tracked. False if that cannot be known."""
        known, now = self.track(parameter), _sample(parameter)
        if known is None or now is None:
            return False
        is_comparable = (now.shape, now.dtype, now.device) == (
            known.first.shape,
            known.first.dtype,
            known.first.device,
        )
        known.moved = known.moved or not is_comparable or not torch.equal(now, known.first)
        return not known.moved

    def after_backward(self, call: Call) -> None:
        if self.auditor.schedule.updates or self.auditor.backward_passes != _FEWEST_PASSES:
            return
        for optimizer, ledger in self.watcher.updates.ledgers.items():
            if not optimizer.state and any(p.grad is not None for p in parameters_of(optimizer)):
                self._unstepped = NeverStepped(
                    optimizer=type(optimizer).__name__,
                    passes=0,
                    created_at=sites.location_of(ledger.created_at),
                    backward_at=sites.location_of(call.site),
                )
                self._writes = self.watcher.parameters.writes

    def before_update(self, step: Step) -> None:
        course = self._courses.get(step.ledger)
        if course is None:
            course = self._courses.put(step.ledger, _Course(step.update.step))
            for parameter in step.parameters:
                if parameter.requires_grad:
                    self.track(parameter)
                    self.watcher.parameters.learnt.put(parameter, True)
        if course.settled:
            return
        is_low = any(parameter.dtype in _LOW_PRECISION for parameter in step.parameters)
        pushed = [p for p in step.parameters if step.norms.get(id(p))]
        updates = step.update.step - course.since
        if not is_low and updates and not all(map(self.is_still, pushed)):
            course.settled, course.pending = True, None
            self.auditor.checked("ineffective/not-moving")
            return
        for parameter in pushed:
            self._note_push(parameter)
        if pushed and updates >= course.next_look:
            course.next_look = updates + updates // 2 + 1 if updates >= _PATIENCE else _PATIENCE
            self._look(step, course, updates)

    def finish(self) -> None:
        for _, course in self._courses.items():
            if course.pending:
                self.auditor.say(judge_stuck(course.pending))
        unstepped, watcher = self._unstepped, self.watcher
        if (
            unstepped
            and not watcher.process.pulse.updates
            and not watcher.compiled
            and watcher.parameters.writes == self._writes
        ):
            self.auditor.say(
                judge_never_stepped(replace(unstepped, passes=self.auditor.backward_passes))
            )

    def forget_tensors(self) -> None:
        self._samples.clear()

    def _note_push(self, parameter: Tensor) -> None:
        known = self.track(parameter)
        gradient = None if parameter.grad is None else _sample(parameter.grad)
        if known and gradient is not None and gradient.shape == known.first.shape:
            known.push = gradient.abs().float()
            known.pushes = (known.push > 0).int() + (0 if known.pushes is None else known.pushes)

    def _look(self, step: Step, course: _Course, updates: int) -> None:
        self.auditor.checked("ineffective/not-moving")
        rate = step.update.record.get("rate")
        is_warming_up = rate is not None and any(
            rate > (r.get("rate") or 0) for r in list(step.ledger.history)[-4:-1]
        )
        if is_warming_up or (rate == 0 and self.auditor.schedules.drives(step.optimizer)):
            return
        groups: list[Any] = (
            step.optimizer.param_groups if step.optimizer else [{"params": step.parameters}]
        )
        stuck: list[tuple[Tensor, float, float]] = []
        pushed = unmoved = counted = 0.0
        for group in groups:
            group_rate = float(group.get("lr", math.nan) or 0)
            for parameter in group["params"] if group_rate or not rate else ():
                known, now = self._samples.get(parameter), _sample(parameter)
                if (
                    not known
                    or known.pushes is None
                    or known.push is None
                    or now is None
                    or now.shape != known.first.shape
                ):
                    continue
                same, often = now == known.first.to(now), known.pushes >= _LEAST_PUSHES
                weight = parameter.numel() / len(now)
                counted += 1
                pushed += weight * int(often.sum())
                unmoved += weight * int((same & often).sum())
                if same.all() and int(often.sum()) >= min(_LEAST_ELEMENTS, len(now)):
                    nudge = group_rate * (
                        1.0 if "eps" in group else float(known.push[often].median())
                    )
                    stuck.append((parameter, float(now[often].abs().float().median()), nudge))
        is_all = len(stuck) == counted > 0
        # A gradient that is only rounding noise would move nothing in any type.
        stuck = [
            s
            for s in stuck
            if is_all
            or (s[0].dtype in _LOW_PRECISION and s[2] * _PATIENCE * 4 >= _spacing(s[1], s[0].dtype))
        ]
        share = unmoved / pushed if pushed else 0.0
        if not stuck and share < 0.5:
            course.settled, course.pending = True, None
            return
        example, typical, nudge = stuck[0] if stuck else self._typical(step, rate or math.nan)
        written = self.watcher.parameters.last_write(example)
        course.pending = StuckParameters(
            step=step.update.step,
            updates=updates,
            names=labels(find_names(), [parameter for parameter, *_ in stuck]),
            trainable=int(counted),
            share=share,
            dtype=values.dtype_name(example.dtype),
            typical=typical,
            spacing=_spacing(typical, example.dtype),
            nudge=nudge,
            rate=rate,
            cast_at=written.location if written and written.op == "data" else None,
            created_at=step.created_at,
            update_at=step.location,
        )
        if updates >= _PATIENCE:
            self.auditor.say(judge_stuck(course.pending))
            course.settled, course.pending = True, None

    @staticmethod
    def _typical(step: Step, rate: float) -> tuple[Tensor, float, float]:
        largest = max((p for p in step.parameters if step.norms.get(id(p))), key=Tensor.numel)
        sample = _sample(largest)
        is_adaptive = step.optimizer is not None and "eps" in step.optimizer.defaults
        nudge = rate if is_adaptive else rate * step.norms[id(largest)] / largest.numel() ** 0.5
        return largest, 0.0 if sample is None else float(sample.abs().float().median()), nudge


def _sample(tensor: Tensor) -> Tensor | None:
    local = values.floats(tensor) if tensor.layout is torch.strided else None
    if local is None or not local.numel():
        return None
    stride = local.numel() // _SAMPLED | 1  # Odd, so as not to stay in one column.
    return local.detach().flatten()[::stride].clone()


def _spacing(value: float, dtype: torch.dtype) -> float:
    limits = torch.finfo(dtype)
    return float(limits.eps * 2.0 ** math.ceil(math.log2(max(value, limits.tiny)) - 1))
