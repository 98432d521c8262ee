"""A second optimizer with the settings of the program's, to step where nobody sees it."""

from __future__ import annotations

import inspect
from collections import defaultdict
from collections.abc import Mapping
from typing import Any

from torch import Tensor

from firstfault.frameworks.torch.base.places import invoke
from firstfault.frameworks.torch.record.recorder import Recorder
from firstfault.training.history import Attempt, History


def copy_of(optimizer: Any, groups: list[dict[str, Any]], state: Mapping[Tensor, Any]) -> Any:
    twin = object.__new__(type(optimizer))
    vars(twin).update({key: value for key, value in vars(optimizer).items() if key != "step"})
    twin.param_groups, twin.state = groups, defaultdict(dict, state)
    return twin


def step(recorder: Recorder, twin: Any, *closure: Any) -> None:
    # An update in progress lets a subclass's call to `super().step()` through unchecked.
    with recorder.replaying(recorder.tracer, Attempt(History(None), None)):
        invoke(inspect.unwrap(type(twin).step), [twin, *closure], {})
