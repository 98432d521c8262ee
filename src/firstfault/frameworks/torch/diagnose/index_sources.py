"""Find a bad index in the data that entered the step: its sample, and the range of all."""

from __future__ import annotations

import math
import time
from contextlib import suppress
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor
from torch.utils.data import TensorDataset, default_collate

from firstfault.frameworks.torch.base import lookups, private, values
from firstfault.frameworks.torch.base.encoding import Ref
from firstfault.frameworks.torch.base.operations import Kind, Ops
from firstfault.frameworks.torch.diagnose.sources import RELOAD_SECONDS, batch_of
from firstfault.frameworks.torch.program.loaders import Batch, Loaders
from firstfault.frameworks.torch.record.tape import Call
from firstfault.frameworks.torch.replay.playback import Replay
from firstfault.frameworks.torch.replay.replayer import Replayer
from firstfault.observations.common import Maker
from firstfault.observations.index import BadIndex, Use
from firstfault.watched import sites
from firstfault.watched.isolation import IsolationError

_LABELS_SAMPLED = 2048
_LAST_FIRST_POSITION = 2  # RoBERTa's. Ids that count up from further on are sorted data.
_FEWEST_BATCHES = 4  # One batch may hold an anchor, a positive and a negative.


def with_data(
    fault: BadIndex, replayer: Replayer, loaders: Loaders, replay: Replay, index: Tensor
) -> BadIndex:
    """Look for the bad value in the data that entered the step."""
    is_position = fault.counts_from is not None and fault.counts_from <= _LAST_FIRST_POSITION
    holders = []
    for ref in {id(r): r for call in replay.calls for r in call.inputs}.values():
        tensor = replay.made(ref)
        if tensor is not None and values.is_dense(tensor) and not tensor.is_floating_point():
            holders.append((ref, tensor))
    holders = _likest([pair for pair in holders if (pair[1] == fault.value).any()], index)
    for ref, tensor in holders:
        batch = batch_of(loaders, replayer.tape, ref)
        if batch and not is_position:
            matches = tensor == fault.value
            position = batch.position_of(tuple(tensor.shape), values.first_true(matches))
            if fault.use is not Use.OTHER:
                with suppress(IsolationError):
                    fault = replayer.on_host(
                        partial(_with_loader, fault, batch, batch.field_of(ref))
                    )
            return replace(
                fault,
                sample=batch.sample(position),
                maker=None if fault.maker and fault.maker.op == "to" else fault.maker,
            )
    containing = [
        (ref, t)
        for ref, t in holders
        if t.dtype is not torch.bool and _is_carried(ref, replay.calls)
    ]
    if not containing or is_position:
        return fault
    ref, largest = max(containing, key=lambda pair: pair[1].numel())
    live = ref()
    if live is not None and (base := private.base_of(live)) is not None:
        largest = base
    if fault.maker is None and (call := replayer.tape.maker_of(ref)):
        fault = replace(fault, maker=Maker(call.function.name, sites.location_of(call.site)))
    is_whole = largest.numel() >= _FEWEST_BATCHES * math.prod(fault.shape)
    return replace(fault, population=_extent([largest], fault), is_whole=is_whole)


def _likest(holders: list[tuple[Ref, Tensor]], index: Tensor) -> list[tuple[Ref, Tensor]]:
    """Another column may hold the bad value by chance, but hardly just the index's values."""
    wanted = set(index.unique().tolist())
    strays = [len(wanted.symmetric_difference(tensor.unique().tolist())) for _, tensor in holders]
    return [pair for pair, count in zip(holders, strays, strict=True) if count == min(strays)]


def _is_carried(ref: Ref, calls: list[Call]) -> bool:
    """Whether its values reach a model or a lookup unchanged. Others hold the bad one by chance."""
    carriers = {id(ref)}
    for call in calls:
        if any(id(given) in carriers for given in call.inputs):
            function = call.function
            if call.error_id or function.is_loss or function.kind in (Kind.MODULE, Kind.OPAQUE):
                return True
            if function.name in Ops.MOVES_INDICES:
                carriers.update(map(id, (*call.outputs, *call.writes)))
            elif call is calls[-1] or function.name in lookups.KERNELS:
                return True
    return False


def _with_loader(fault: BadIndex, batch: Batch, field: int | None) -> BadIndex:
    """One batch can lack a 0 or the largest id, so look at samples from across the data set."""
    dataset, deadline, seen = batch.feed.dataset(), time.monotonic() + RELOAD_SECONDS / 2, []
    if field is None or not batch.indices or not hasattr(dataset, "__len__"):
        return fault
    if type(dataset) is TensorDataset and batch.feed.collate is default_collate:
        return replace(fault, population=_extent([dataset.tensors[field]], fault), is_whole=True)
    is_whole = False
    with suppress(Exception):
        for index in range(0, len(dataset), max(1, len(dataset) // _LABELS_SAMPLED)):
            seen.append(values.tensors_in(batch.feed.load([index]))[field])
            if time.monotonic() > deadline:
                break
        is_whole = len(seen) == len(dataset)
    return replace(fault, population=_extent(seen, fault), is_whole=is_whole) if seen else fault


def _extent(tensors: list[Tensor], fault: BadIndex) -> tuple[int, int, int] | None:
    labels = torch.cat([tensor.flatten() for tensor in tensors])
    labels = labels if fault.ignore_index is None else labels[labels != fault.ignore_index]
    return (int(labels.min()), int(labels.max()), labels.numel()) if labels.numel() else None
