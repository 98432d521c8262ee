"""Where a learning-rate schedule ends, and where its warm-up does."""

from __future__ import annotations

import math
from typing import Any

from torch.optim import lr_scheduler

from firstfault.frameworks.torch.base import private
from firstfault.training.schedule_log import Shape, shape_of
from firstfault.watched.process import Process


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
    is_function = isinstance(scheduler, lr_scheduler.LambdaLR)
    return shape_of(process, scheduler.lr_lambdas[0]) if is_function else None
