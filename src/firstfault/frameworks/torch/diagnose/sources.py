"""Describe a tensor that was bad before the step: data, a parameter or a buffer."""

from __future__ import annotations

import time
from contextlib import suppress
from dataclasses import replace
from functools import partial
from itertools import cycle, islice, takewhile
from typing import Any

from torch import Tensor

from firstfault.frameworks.torch.base import private, values
from firstfault.frameworks.torch.base.encoding import Ref
from firstfault.frameworks.torch.base.names import Names
from firstfault.frameworks.torch.base.operations import Kind, Ops
from firstfault.frameworks.torch.base.places import invoke
from firstfault.frameworks.torch.program.loaders import Batch, Loaders
from firstfault.frameworks.torch.program.optimizers import Optimizers
from firstfault.frameworks.torch.program.records import Program
from firstfault.frameworks.torch.record.tape import Tape
from firstfault.frameworks.torch.replay.replayer import Replayer
from firstfault.frameworks.torch.replay.sandbox import Sandbox
from firstfault.frameworks.torch.replay.taint import Origin
from firstfault.frameworks.torch.replay.tracer import Tracer
from firstfault.observations.common import Maker
from firstfault.observations.nonfinite import Source, SourceKind
from firstfault.training.history import History
from firstfault.watched import numpy_errors, sites
from firstfault.watched.isolation import IsolationError
from firstfault.watched.process import Process, Shield

_MOST_RELOADS = 500  # Enough to meet an augmentation that strikes once in 100 loads.
_TRIES_ALONE = 7  # For each try of the whole batch, which costs many samples.
_MOST_ELEMENTS = 2**25  # In all that is loaded again: some 200 images of ImageNet's size.
_HANG_S = 20.0  # Only for a data set that waits, as on a network; the report says when it strikes.


class Reloads:
    """Loads samples of a batch's data set again, and keeps the work within bounds."""

    def __init__(self, process: Process, batch: Batch) -> None:
        self._process = process
        self._feed = batch.feed
        self._elements = 0
        self._deadline = time.monotonic() + _HANG_S

    def load(self, indices: list[Any]) -> list[Tensor]:
        tensors = values.tensors_in(invoke(self._feed.load, [indices], {}))
        self._elements += sum(tensor.numel() for tensor in tensors)
        return tensors

    def may_go_on(self, _: object) -> bool:
        if is_late := time.monotonic() > self._deadline:
            self._process.not_checked(f"further samples, as loading them took over {_HANG_S:.0f} s")
        return self._elements < _MOST_ELEMENTS and not is_late


def describe(replayer: Replayer, program: Program, names: Names, origin: Origin) -> Source | None:
    """None if the tensor is only outside because we did not see it being made."""
    found, tape = origin.found, replayer.tape
    assert found is not None
    named, live = names.tensor(found.tensor), found.ref() if found.ref else found.tensor
    entered, place = origin.entered or (None, found.place)
    source = Source(
        kind=SourceKind.INPUT,
        name=named.name if named else None if live is None else names.variable(live),
        bad=found.bad,
        used_at=place.maker().location if place else None,
        set_up_origin=program.set_up.origin_key(found.tensor if live is None else live),
        numpy_warning=program.numpy_warnings.last,
        early_origin=program.set_up.last_origin,
    )
    if named and named.role == "buffer":
        return replace(source, kind=SourceKind.BUFFER)
    is_written = live is not None and program.parameters.last_write(live)
    if is_written or (named and named.role == "parameter"):
        parameter = named.tensor if named else live
        assert parameter is not None
        return replace(
            source,
            kind=SourceKind.PARAMETER,
            maker=program.parameters.last_write(parameter),
            creation=program.parameters.creation(named.module, named.attribute) if named else None,
            finite_at_step=_finite_at(program.optimizers, replayer.run.latest, parameter),
        )
    maker = tape.maker_of(found.ref) if found.ref else None
    batch = batch_of(program.loaders, tape, found.ref, found.tensor)
    pin = tape.pins.get(id(found.ref))
    computed = (maker and maker.function.kind in (Kind.MODULE, Kind.OPAQUE)) or (pin and pin.node)
    is_unseen = (tape.blind and not maker) or not (found.ref or found.place)
    if not batch and (computed or is_unseen):
        return None
    module = place.module if entered and place else None
    if module is not None:
        source = replace(source, entered_module=names.module(module))
    if maker and not batch:
        source = replace(source, maker=Maker(maker.function.name, sites.location_of(maker.site)))
    source = replace(source, entered=entered)
    if batch is None:
        return source
    position = batch.position_of(found.bad.shape, found.bad.element)
    source = replace(source, sample=batch.sample(position))
    if batch.indices is not None and batch.feed.dataset() is not None:
        with suppress(IsolationError):
            return replayer.on_host(partial(_reloaded, source, batch, position, replayer, names))
    return source


def batch_of(
    loaders: Loaders, tape: Tape, ref: Ref | None, tensor: Tensor | None = None
) -> Batch | None:
    """The loader's batch that this tensor is part of, or was moved from."""
    while ref is not None:
        for batch in reversed(loaders.batches):
            if batch.field_of(ref) is not None:
                return batch
        maker = tape.maker_of(ref)
        is_move = maker and maker.function.name in Ops.CONVERSION and maker.inputs
        ref = maker.inputs[0] if maker and is_move else None
    if tensor is not None and values.is_dense(tensor):
        key = private.storage_key(tensor)
        for batch in reversed(loaders.batches):
            parts = (values.dense(part) for ref in batch.tensors if (part := ref()) is not None)
            if any(part is not None and private.storage_key(part) == key for part in parts):
                return batch
    return None


def only_batch(loaders: Loaders, tape: Tape) -> Batch | None:
    """The loader's batch that this step used, if it used just one."""
    entered = {id(ref) for call in tape.calls for ref in call.inputs}
    used = [batch for batch in loaders.batches if not entered.isdisjoint(map(id, batch.tensors))]
    return used[0] if len(used) == 1 else None


def _finite_at(optimizers: Optimizers, latest: History | None, parameter: Tensor) -> int | None:
    history = optimizers.holding(parameter) if len(optimizers) else latest
    # Only the weights that an update moves are checked after it.
    return history.last_finite(parameter) if history and parameter.requires_grad else None


def _reloaded(
    source: Source, batch: Batch, position: int | None, replayer: Replayer, names: Names
) -> Source:
    assert batch.indices is not None
    # The fault may lie in the sample, or in how the batch is put together.
    alone = [] if position is None else [[batch.indices[position]]] * _TRIES_ALONE
    choices = islice(cycle([*alone, batch.indices]), _MOST_RELOADS)
    reloads = Reloads(replayer.process, batch)
    tries = 0
    # The data set is the program's code, and may raise: the finding says how many tries it got.
    with Sandbox(), Shield(lambda error: None):
        for tries, indices in enumerate(takewhile(reloads.may_go_on, choices), 1):
            tracer = Tracer(lambda module: names, None)
            with numpy_errors.recording() as errors, replayer.tracing(tracer):
                loaded = reloads.load(indices)
            origins = map(tracer.taint.origin_of, loaded)
            if origin := min(filter(None, origins), key=lambda o: o.rank, default=None):
                return replace(
                    source,
                    reloaded=origin.first_op,
                    reload_numpy_error=errors[0] if errors and not origin.first_op else None,
                    stored_bad=not errors and not origin.first_op,
                    reload_tries=tries,
                )
    return replace(source, reload_tries=tries)
