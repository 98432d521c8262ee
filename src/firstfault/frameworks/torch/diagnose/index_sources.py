"""Find a bad index in the data that entered the step: its sample, and the range of all."""

from __future__ import annotations

import math
from contextlib import suppress
from dataclasses import replace
from functools import partial
from itertools import takewhile

import torch
from torch import Tensor
from torch.utils.data import TensorDataset, default_collate

from firstfault.frameworks.torch.base import lookups, private, values
from firstfault.frameworks.torch.base.encoding import Ref
from firstfault.frameworks.torch.base.operations import Kind, Ops
from firstfault.frameworks.torch.diagnose.sources import Reloads, batch_of
from firstfault.frameworks.torch.program.loaders import Batch, Loaders
from firstfault.frameworks.torch.record.tape import Call
from firstfault.frameworks.torch.replay.playback import Replay
from firstfault.frameworks.torch.replay.replayer import Replayer
from firstfault.observations.common import Maker
from firstfault.observations.index import BadIndex, Use
from firstfault.training import arrays
from firstfault.watched import sites
from firstfault.watched.isolation import IsolationError
from firstfault.watched.process import Process, Shield

_LABELS_SAMPLED = 2048  # Enough to meet each of 100 even classes.
_LAST_FIRST_POSITION = 2  # RoBERTa's. Ids that count up from further on are sorted data.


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
                    look = partial(
                        _with_loader, replayer.process, fault, batch, batch.field_of(ref)
                    )
                    fault = replayer.on_host(look)
            maker = None if fault.maker and fault.maker.op == "to" else fault.maker
            return replace(fault, sample=batch.sample(position), maker=maker)
    numbers = (pair for pair in holders if pair[1].dtype is not torch.bool)
    containing = [pair for pair in numbers if _is_carried(pair[0], replay.calls)]
    if not containing or is_position:
        return fault
    ref, largest = max(containing, key=lambda pair: pair[1].numel())
    live = ref()
    if live is not None and (base := private.base_of(live)) is not None:
        largest = base
    if fault.maker is None and (call := replayer.tape.maker_of(ref)):
        fault = replace(fault, maker=Maker(call.function.name, sites.location_of(call.site)))
    is_whole = largest.numel() >= arrays.FEWEST_BATCHES * math.prod(fault.shape)
    return _with_population(fault, [largest], is_whole)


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


def _with_loader(process: Process, fault: BadIndex, batch: Batch, field: int | None) -> BadIndex:
    """One batch can lack a 0 or the largest id, so look at samples from across the data set."""
    dataset = batch.feed.dataset()
    reloads = Reloads(process, batch)
    seen = []
    if field is None or not batch.indices or not hasattr(dataset, "__len__"):
        return fault
    if type(dataset) is TensorDataset and batch.feed.collate is default_collate:
        return _with_population(fault, [dataset.tensors[field]], True)
    is_whole = False
    with Shield(lambda error: None):  # The program's code may raise; what it gave still counts.
        spread = range(0, len(dataset), max(1, len(dataset) // _LABELS_SAMPLED))
        for index in takewhile(reloads.may_go_on, spread):
            seen.append(reloads.load([index])[field])
        is_whole = len(seen) == len(dataset)
    return _with_population(fault, seen, is_whole) if seen else fault


def _with_population(fault: BadIndex, tensors: list[Tensor], is_whole: bool) -> BadIndex:
    labels = torch.cat([tensor.flatten() for tensor in tensors])
    return replace(fault, population=arrays.extent(labels, fault.ignore_index), is_whole=is_whole)
