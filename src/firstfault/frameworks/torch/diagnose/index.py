"""Find the bad index behind an exception or a guard's flag, and gather what explains it."""

from __future__ import annotations

import inspect
import re
import sys
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from types import FrameType
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from firstfault.findings import Finding
from firstfault.frameworks.torch.base import private, text_models, values
from firstfault.frameworks.torch.base.names import Names
from firstfault.frameworks.torch.base.places import invoke
from firstfault.frameworks.torch.capsule.making import with_index_capsule
from firstfault.frameworks.torch.diagnose.index_sources import with_data
from firstfault.frameworks.torch.diagnose.sources import RELOAD_SECONDS
from firstfault.frameworks.torch.fixes.proving import prove_index
from firstfault.frameworks.torch.program.loaders import Batch
from firstfault.frameworks.torch.program.records import Program
from firstfault.frameworks.torch.record.tape import Call
from firstfault.frameworks.torch.replay.plan import ReplayPlan
from firstfault.frameworks.torch.replay.playback import Replay
from firstfault.frameworks.torch.replay.replayer import Replayer
from firstfault.frameworks.torch.replay.sandbox import Sandbox
from firstfault.frameworks.torch.replay.tracer import ActiveModule, Tracer, Violation
from firstfault.observations.common import Shape
from firstfault.observations.index import BadIndex, SentinelUse, Use
from firstfault.rules.index import judge_index
from firstfault.watched import sites
from firstfault.watched.endings import message_of
from firstfault.watched.isolation import IsolationError

_OF_LENGTH = re.compile(r"overflow|too (big|large)|num_samples=0", re.IGNORECASE)
_SHORTEST_COUNT = 4


@dataclass(frozen=True)
class Found:
    bad: BadIndex
    violation: Violation
    names: Names
    replay_plan: ReplayPlan | None = None

    def but(self, **changes: Any) -> Found:
        return replace(self, bad=replace(self.bad, **changes))

    def judged(self, replayer: Replayer, program: Program) -> IndexDiagnosis:
        """With the fixes tried, and a capsule."""
        finding, plan, place = judge_index(self.bad), self.replay_plan, self.violation.place
        if not replayer.run.reporter.has_published(finding.id):
            if plan:
                finding = prove_index(
                    program.parameters, finding, self.bad, plan, place, self.names
                )
            finding = with_index_capsule(replayer.process, finding, self.violation, self.names)
        return IndexDiagnosis(replayer.told_how(finding), self.bad.cast_from_nonfinite)


class IndexDiagnosis(NamedTuple):
    finding: Finding
    cast_from_nonfinite: bool


def diagnose_exception(
    replayer: Replayer, program: Program, error: BaseException, call: Call | None
) -> IndexDiagnosis | None:
    frames = [entry.tb_frame for entry in sites.traceback_entries(error.__traceback__)]
    batch = next(
        (b for b in program.loaders.batches if b.error_id == id(error) and b.indices), None
    )
    if not call and not batch and not _functional_frame(frames):
        return None
    names = Names(frames)

    def in_step() -> Found | None:
        fault = _in_replay(replayer, program, names, [call], message_of(error)) if call else None
        if fault is None and not batch:
            fault = _in_frames(replayer, program, names, frames)
        places = list(dict.fromkeys(sites.user_locations(error.__traceback__)))
        location = fault.bad.location if fault else None
        if fault and places and (location is None or location in places):
            places = places[places.index(location) :] if location else places
            return fault.but(location=places[0], callers=tuple(places[1:3]))
        return fault

    judged = _judged(replayer, program, replayer.isolated, in_step) if call or not batch else None
    if judged is None and batch:
        return _judged(
            replayer,
            program,
            replayer.on_host,
            partial(_in_data_set, replayer, program, names, batch),
        )
    return judged


def diagnose_clamped(replayer: Replayer, program: Program, step: int) -> IndexDiagnosis | None:
    calls = [call for call in replayer.tape.calls if not call.error_id]

    def in_step() -> Found | None:
        fault = _in_replay(replayer, program, Names(sites.frames_from(sys._getframe())), calls, "")
        return fault.but(step=step) if fault else None

    return _judged(replayer, program, replayer.isolated, in_step)


def _judged(
    replayer: Replayer,
    program: Program,
    apart: Callable[..., Any],
    find: Callable[[], Found | None],
) -> IndexDiagnosis | None:
    try:
        judged: IndexDiagnosis | None = apart(lambda: (f := find()) and f.judged(replayer, program))
    except IsolationError as error:
        replayer.process.not_checked(f"the index behind an exception, as {error}")
        return None
    return judged


def diagnose_sentinel(step: int, error: BaseException) -> SentinelUse | None:
    if not _OF_LENGTH.search(f"{type(error).__name__} {message_of(error)}"):
        return None
    frames = [entry.tb_frame for entry in sites.traceback_entries(error.__traceback__)]
    names = Names(frames)
    places = sites.user_locations(error.__traceback__)
    sentinel = text_models.sentinel_in(frames) or text_models.sentinel_passed(frames, places, names)
    if sentinel is None:
        return None
    return SentinelUse(
        step=step,
        sentinel=sentinel,
        error=type(error).__name__,
        location=places[0] if places else None,
        tokenizer=text_models.tokenizer(names, None),
        config=text_models.config(names.modules),
    )


def _in_replay(
    replayer: Replayer, program: Program, names: Names, roots: list[Call], message: str
) -> Found | None:
    for prefer_live in (False, True):
        with Sandbox() as sandbox:
            replay = Replay(replayer, names, sandbox, prefer_live)
            replay.run(roots, stop_at_violation=True)
            tracer = replay.tracer
            violation = _explaining_clip(tracer, names, message) or tracer.violation
            if violation:
                fault = _describe(replayer, program, names, tracer, violation)
                culprits = [replay.failed] if replay.failed else roots
                replay_plan = ReplayPlan(
                    replayer, culprits, prefer_live=prefer_live, meets_bad_index=True
                )
                return Found(
                    with_data(fault, replayer, program.loaders, replay, violation.lookup.index),
                    violation,
                    names,
                    replay_plan,
                )
    return None


def _explaining_clip(tracer: Tracer, names: Names, message: str) -> Violation | None:
    """A slice past a table's end is cut short in silence; the error comes later, as two sizes."""
    sizes = set(re.findall(r"\d+", message))
    for clipped in reversed(tracer.clipped):
        lookup = clipped.lookup
        asked, got = len(lookup.index), int((lookup.index < lookup.size).sum())
        if (
            {str(asked), str(got)} <= sizes
            and lookup.table is not None
            and names.tensor(lookup.table)
        ):
            return Violation(*clipped)
    return None


def _attempt(
    replayer: Replayer, program: Program, names: Names, work: Callable[[], Any]
) -> Found | None:
    with Sandbox() as sandbox:
        tracer = Tracer(lambda module: names, sandbox)
        with suppress(Exception), replayer.tracing(tracer):
            invoke(work, (), {})
        violation = tracer.violation
        return violation and Found(
            _describe(replayer, program, names, tracer, violation), violation, names
        )


def _in_data_set(replayer: Replayer, program: Program, names: Names, batch: Batch) -> Found | None:
    assert batch.indices
    groups = [*([index] for index in batch.indices), batch.indices]
    deadline = time.monotonic() + 5 * RELOAD_SECONDS
    for position, indices in enumerate(groups):
        if batch.feed.dataset() is None or time.monotonic() > deadline:
            break
        if fault := _attempt(replayer, program, names, lambda: batch.feed.load(indices)):  # noqa: B023
            return fault.but(
                sample=batch.sample(position if position < len(batch.indices) else None)
            )
    return None


def _functional_frame(frames: list[FrameType]) -> FrameType | None:
    return frames[0] if frames and frames[0].f_globals is vars(nn.functional) else None


def _in_frames(
    replayer: Replayer, program: Program, names: Names, frames: list[FrameType]
) -> Found | None:
    """Without a tape: the function that raised still has its arguments."""
    frame = _functional_frame(frames)
    function = frame and vars(nn.functional).get(frame.f_code.co_name)
    if frame is None or not inspect.isfunction(function):
        return None
    arguments = {name: frame.f_locals[name] for name in inspect.signature(function).parameters}
    owners = (f.f_locals.get("self") for f in frames)
    modules = [owner for owner in owners if issubclass(type(owner), nn.Module)]
    fault = _attempt(replayer, program, names, lambda: function(**arguments))
    if fault is None or not modules:
        return fault
    return fault.but(module=names.module(modules[0]), config=text_models.config(modules))  # type: ignore[arg-type]


def _describe(
    replayer: Replayer, program: Program, names: Names, tracer: Tracer, violation: Violation
) -> BadIndex:
    lookup, place, active, _ = violation
    index, outside = lookup.index, lookup.violations()
    element = values.first_true(outside)
    value = int(index[element])
    counted = index if lookup.ignore_index is None else index[index != lookup.ignore_index]
    named = None if lookup.table is None else names.tensor(lookup.table)
    table_memory = None if lookup.table is None else tracer.taint.memory(lookup.table)
    named = named or (table_memory.named if table_memory else None)
    index_memory = tracer.taint.memory(index)
    modules = [entry.module for entry in reversed(active)]
    twin = (
        _embedding_of_size(named.module, lookup.size) if named and lookup.use is Use.OTHER else None
    )
    embedding = twin or (named.module if named else None)
    creation = named and program.parameters.creation(
        embedding, "weight" if twin else named.attribute
    )
    is_table = named and named.attribute == "weight" and lookup.use is Use.EMBEDDING
    padding = getattr(embedding, "padding_idx", None)
    return BadIndex(
        step=replayer.step_number,
        use=lookup.use,
        value=value,
        size=lookup.size,
        element=element,
        shape=tuple(index.shape),
        count=int(outside.sum()),
        low=int(counted.min()),
        high=int(counted.max()),
        counted=counted.numel(),
        distinct=len(counted.unique()),
        is_masked=any(_masks(call, value) for call in replayer.tape.calls),
        has_sibling=lookup.use is Use.EMBEDDING
        and any(isinstance(m, nn.Linear) and m.out_features == lookup.size for m in names.modules),
        dim=lookup.dim,
        sliced=lookup.clipped,
        first_position=0 if padding is None else padding + 1,
        ignore_index=lookup.ignore_index,
        table=(names.module(named.module) if is_table else named.name)
        if named
        else _variable(names, lookup.table),
        table_shape=() if lookup.table is None else tuple(lookup.table.shape),
        table_created_at=creation.location
        if creation
        else table_memory.maker.maker().location
        if table_memory and table_memory.maker
        else None,
        twin_table=None if twin is None else names.module(twin),
        argument=_argument(index, active),
        counts_from=int(index[0]) if lookup.clipped else _counts_from(index, element, padding),
        maker=index_memory.maker.maker() if index_memory and index_memory.maker else None,
        config=text_models.config(modules),
        tokenizer=text_models.tokenizer(names, value),
        sentinel=text_models.sentinel_in(names.frames),
        cast_from_nonfinite=value in (-(2**63), -(2**31), 2**63 - 1)
        or bool(tracer.taint.cast_to_integer and abs(value) > 2**60),
        **place.describe(names),
    )


def _masks(call: Call, value: int) -> bool:
    keywords = call.kwargs if type(call.kwargs) is dict else {}
    given = call.args if call.function.name in ("eq", "ne") else [keywords.get("ignore_index")]
    return any(type(number) is int and number == value for number in given)


def _variable(names: Names, table: Tensor | None) -> str | None:
    """A replay's tensor is not the program's, so go by its shape and type."""
    if table is None:
        return None
    tensors = (
        (name, v) for name, v in names.variables if type(v) in values.PLAIN and not v.is_nested
    )
    alike: dict[str, Any] = {
        name: v for name, v in tensors if v.shape == table.shape and v.dtype == table.dtype
    }
    same = (
        name
        for name, v in alike.items()
        if values.dense(v) is not None
        and v.device == table.device
        and not v.is_sparse
        and torch.equal(v, table)
    )
    return next(same, None)


def _embedding_of_size(module: nn.Module, size: int) -> nn.Module | None:
    children = private.children_of(module).values()
    return next(
        (c for c in children if isinstance(c, nn.Embedding) and c.num_embeddings == size), None
    )


def _argument(index: Tensor, active: tuple[ActiveModule, ...]) -> str | None:
    key = private.storage_key(index)
    for entry in active:
        for name, value in entry.kwargs.items():
            if (
                isinstance(value, Tensor)
                and values.is_dense(value)
                and private.storage_key(value) == key
            ):
                return name
    return None


def _counts_from(index: Tensor, element: Shape, padding: int | None) -> int | None:
    """The first number, if the indices go up by one along a dimension, through the bad one."""
    for dim in reversed(range(index.dim())):
        along: tuple[int | slice, ...] = (*element[:dim], slice(None), *element[dim + 1 :])
        line = index[along].tolist()
        start = at = element[dim]
        while start and line[start - 1] == line[start] - 1 and line[start - 1] != padding:
            start -= 1
        if at - start + 1 >= _SHORTEST_COUNT and len(set(line[:start])) <= 1:
            return int(line[start])
    return None
