"""Sets of ranks, and the DistributedDataParallel wrappers that tie parameters to them."""

from __future__ import annotations

from typing import Any, NamedTuple

import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from firstfault.frameworks.torch.base import private
from firstfault.watched import sites

RankGroup = tuple[int, ...]


class Wrapping(NamedTuple):
    """The making of one DistributedDataParallel."""

    site: sites.Site | None
    time: int  # On the clock of `Parameters`.
    reduced: frozenset[int]  # The ids of the parameters that were trainable then.


def ranks_of(group: Any) -> RankGroup:
    return tuple(sorted(dist.get_process_group_ranks(group)))


def wrapper_in(module: nn.Module | None) -> DistributedDataParallel | None:
    """Itself, or what it compiles."""
    while module is not None and not isinstance(module, DistributedDataParallel):
        module = private.wrapped_by(module)
    return module
