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
    other = object.__new__(type(optimizer))
    vars(other).update({key: value for key, value in vars(optimizer).items() if key != "step"})
    other.param_groups, other.state = groups, defaultdict(dict, state)
    return other


def step(recorder: Recorder, other: Any, *closure: Any) -> None:
    # An update in progress lets a subclass's call to `super().step()` through unchecked.
    with recorder.replaying(recorder.tracer, Attempt(History(None), None)):
        invoke(inspect.unwrap(type(other).step), [other, *closure], {})
