"""See the process join a job, wrap a model for it, and enter each collective."""

from __future__ import annotations

import sys
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

from firstfault.frameworks.torch.base import private, values
from firstfault.frameworks.torch.base.names import instances
from firstfault.frameworks.torch.base.patching import patches, put, replacing
from firstfault.frameworks.torch.ranks.ranks import Ranks
from firstfault.frameworks.torch.record.recorders import Recorders
from firstfault.watched import sites

__tracebackhide__ = True  # For pytest.

# A process group's methods, by what they must pair with. Releases differ in which they have.
_METHODS = {
    "all_reduce": "allreduce allreduce_coalesced",
    "all_gather": "allgather allgather_coalesced _allgather_base all_gather_single",
    "reduce_scatter": "reduce_scatter _reduce_scatter_base reduce_scatter_single",
    "all_to_all": "alltoall alltoall_base all_to_all_single",
    "recv": "recv recv_anysource",
    **{name: name for name in ("broadcast", "reduce", "gather", "scatter", "barrier", "send")},
}


def install(recorders: Recorders, ranks: Ranks) -> None:
    if not dist.is_available():
        return
    c10d: Any = torch.distributed.distributed_c10d
    set_default, wrap = getattr(c10d, private.SET_DEFAULT_GROUP), DistributedDataParallel.__init__
    process = recorders.run.process

    @replacing(c10d, private.SET_DEFAULT_GROUP)
    def join_or_leave(group: Any) -> None:
        set_default(group)
        with process.shield:
            _join(recorders, ranks, group)

    @replacing(DistributedDataParallel, "__init__")
    def note_wrapper(self: Any, /, *args: Any, **kwargs: Any) -> None:
        frame = sys._getframe(1)
        process.relay_from(frame)(wrap, (self, *args), kwargs)
        if ranks.job and not torch.compiler.is_dynamo_compiling():
            with process.shield:
                ranks.job.note_wrapper(self, sites.user_site(frame))

    if dist.is_initialized():  # Watching began in the middle of the program.
        _join(recorders, ranks, dist.group.WORLD)
        if ranks.job:
            for wrapper in instances(DistributedDataParallel):
                ranks.job.note_wrapper(wrapper, None)


def _join(recorders: Recorders, ranks: Ranks, group: Any) -> None:
    ranks.finish()
    ranks.leave()
    is_real = isinstance(group, dist.ProcessGroup) and dist.get_backend(group) != "fake"
    if not (recorders.run.active and is_real and group.size() > 1):
        return
    from firstfault.frameworks.torch.ranks.collectives import on_exception

    ranks.join(group)
    if not patches.has(dist.ProcessGroup, "barrier"):
        process = recorders.run.process
        process.before_exception.append(partial(on_exception, process))
        for kind, names in _METHODS.items():
            for name in vars(dist.ProcessGroup).keys() & names.split():
                put(dist.ProcessGroup, name, _noting(recorders, ranks, kind, name))


class _Done:
    def wait(self, *args: Any) -> bool:
        return True


def _stands_in(kind: str, args: Any) -> bool:
    """A replay goes on as if every rank had its values. Logging a loss must not end it."""
    if kind == "all_gather":
        *outputs, own = values.tensors_in(args)
        if any(output.numel() % max(1, own.numel()) for output in outputs) or not own.numel():
            return False
        with torch.no_grad():
            for output in outputs:
                output.view(-1, own.numel()).copy_(own.flatten())
    return kind in ("all_gather", "all_reduce", "broadcast", "reduce", "barrier")


def _fill_unwritten(tracer: Any, group: Any, tensors: Any, options: Any = 0, *_: Any) -> None:
    """A rank that receives a broadcast into new memory has no values of its own to go on with."""
    if getattr(options, "rootRank", options) == group.rank():
        return
    for tensor in values.tensors_in(tensors):
        if (memory := tracer.taint.memory(tensor)) and memory.uninitialised:
            with torch.no_grad():
                tensor.fill_(1)


def _noting(recorders: Recorders, ranks: Ranks, kind: str, name: str) -> Any:
    original = getattr(dist.ProcessGroup, name)

    def method(self: Any, /, *args: Any, **kwargs: Any) -> Any:
        recorder = recorders.current
        tracer: Any = recorder.tracer
        if recorder.is_replaying:
            if _stands_in(kind, args):
                tracer.pass_over_collective()
                if kind == "broadcast" and args:
                    _fill_unwritten(tracer, self, *args)
                return _Done()
        elif ranks.job:
            with recorder.process.shield:
                ranks.job.collectives.on_method(self, kind, args, sys._getframe(1))
        # gloo's threads keep the caller's modes, and would need the GIL to let go of ours. A group
        # that is destroyed waits for them while it holds the GIL.
        place = recorder.enter()
        try:
            return original(self, *args, **kwargs)
        finally:
            recorder.leave(place)

    # By this name pybind11 knows not to call back here, for a group that is written in Python.
    method.__code__ = method.__code__.replace(co_name=name)
    return method
