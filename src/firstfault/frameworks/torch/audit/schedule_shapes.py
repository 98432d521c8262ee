"""Where a learning-rate schedule ends, and where its warm-up does."""

from __future__ import annotations

import functools
import math
import time
from contextlib import suppress
from typing import Any

from torch.optim import lr_scheduler

from firstfault.frameworks.torch import private
from firstfault.watch import isolation
from firstfault.watch.process import Process

Shape = tuple[int | None, int | None]
_LONGEST_PROBE = 200_000
_PROBE_SECONDS = 0.25


def from_settings(scheduler: Any) -> Shape:
    state, (parts, switches) = vars(scheduler), private.parts_of_schedule(scheduler)
    if parts and switches:
        last = from_settings(parts[-1])[0]
        return last and switches[-1] + last, from_settings(parts[0])[1]
    if isinstance(scheduler, lr_scheduler.LinearLR) and state["start_factor"] < state["end_factor"]:
        return None, state["total_iters"]
    if isinstance(scheduler, lr_scheduler.ConstantLR):
        return None, None
    settings = getattr(next(iter(state.get("lr_lambdas", ())), None), "keywords", {})
    ends = [state.get(name) for name in ("T_max", "total_steps", "total_iters")]
    ends += [settings.get("num_training_steps"), max(state.get("milestones") or [None])]
    horizon = next(
        (int(end) for end in ends if isinstance(end, int | float) and 0 < end < math.inf), None
    )
    return horizon, settings.get("num_warmup_steps") or None


def from_function(process: Process, scheduler: Any) -> Shape | None:
    """A function of the user's may have effects, so it is called only in a fork."""
    if isinstance(scheduler, lr_scheduler.LambdaLR) and isolation.can_fork():
        with suppress(isolation.IsolationError):
            work = functools.partial(_follow, scheduler.lr_lambdas[0])
            return isolation.in_fork(process, work, 20 * _PROBE_SECONDS)
    return None


def _follow(factor: Any) -> Shape:
    deadline, curve = time.monotonic() + _PROBE_SECONDS, [float(factor(0))]
    peak = 0
    with suppress(Exception):
        while len(curve) < _LONGEST_PROBE and time.monotonic() < deadline:
            value, last = float(factor(len(curve))), len(curve) - 1
            if value > curve[peak] and peak == last:
                peak = last + 1
            elif curve[last] < curve[peak] and (curve[last] <= 0 or value > curve[last]):
                return last, peak or None
            curve.append(value)
    return None, peak if 0 < peak < len(curve) - 1 else None
