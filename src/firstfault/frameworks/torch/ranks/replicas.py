"""Fingerprints of weights, gradients and inputs, for the launcher to compare between ranks.

They are made from norms that the update check reads anyway, so they add no wait for the device.
"""

from __future__ import annotations

import zlib
from collections import deque
from collections.abc import Iterable, Iterator
from dataclasses import asdict, fields
from typing import Any

from torch import Tensor, nn
from torch.utils.data import DistributedSampler

from firstfault.frameworks.torch.base import (
    checksums,
    private,
    structure,
    values,
)
from firstfault.frameworks.torch.base.encoding import modules_in
from firstfault.frameworks.torch.base.names import find_names, labels
from firstfault.frameworks.torch.base.operations import Kind
from firstfault.frameworks.torch.program.loaders import samplers_of
from firstfault.frameworks.torch.program.optimizers import OptimizerHistory, Update
from firstfault.frameworks.torch.program.records import Program
from firstfault.frameworks.torch.ranks.groups import Wrapping, ranks_of, wrapper_in
from firstfault.frameworks.torch.record.step import RecordedStep
from firstfault.frameworks.torch.record.tape import Call
from firstfault.observations.distributed import (
    Holding,
    Places,
    Row,
    Seen,
    Snapshot,
    pack_norms,
    pack_rows,
)
from firstfault.training.audit_schedule import is_sampled
from firstfault.training.run import Run
from firstfault.watched import events, sites
from firstfault.watched.checksums import of_numbers
from firstfault.watched.identity import IdentityMap

_FIRST_UPDATES = 8  # All are sent, as a fault of the set-up shows at once; later ever fewer.
_FEW_NUMBERS = 8  # A loss, a count and the like.
_LARGEST_RATE = 1e38  # A row holds it as float32.
# Caps on time, memory and the size of events. Programs have a few optimizers and models.
_LONGEST_GAP = 4096  # Updates between two that are sent.
_MOST_ROWS = 256
_MOST_OPTIMIZERS = 8
_MOST_CALLS = 8  # Of models, in one step.


class _Part:
    """Those of one optimizer's parameters that are held in the same way."""

    def __init__(self, number: int, members: list[Tensor], wrapper: Any, weights: list[float]):
        self.number = number
        self.places = {id(p): place for place, p in enumerate(members)}
        self.largest = max(p.numel() for p in members)
        self.wrapper_id = None if wrapper is None else id(wrapper)
        self.inside = set(map(id, () if wrapper is None else structure.modules_of(wrapper.module)))
        self.weights = weights
        self.written_at = 0  # On the clock of `Parameters`.
        self.sites: dict[str, sites.Site | None] = {}
        self.seen = Seen(0)
        self.rows: deque[Row] = deque(maxlen=_MOST_ROWS)
        self.pending: Row | None = None  # Its weights have yet to be read.
        self.details: dict[str, Any] = {}
        self.splits_data = False


class Replicas:
    def __init__(
        self,
        run: Run,
        program: Program,
        wrappers: IdentityMap[Wrapping],
        sent: set[tuple[str, int]],
    ) -> None:
        self._run = run
        self._wrappers = wrappers
        self._sent = sent
        self._parameters, self._loaders = program.parameters, program.loaders
        self._parts: dict[OptimizerHistory, list[_Part]] = {}
        self._sizes: dict[OptimizerHistory, int] = {}
        self._keys: list[str] = []
        self._inputs: list[int] = []  # A digest of each model call's, since the last update.
        self._extents: set[tuple[object, int]] = set()

    def on_model_call(self, call: Call) -> None:
        if self._run.step < _FIRST_UPDATES and len(self._inputs) < _MOST_CALLS:
            with private.without_torch_function():
                given = _dense(ref() for ref in call.inputs)
                self._inputs += [_digest(given)] if given else []
                self._extents.update(map(_extent, given))

    def before_update(self, update: Update, norms: list[float], weights: list[float]) -> None:
        """Of each gradient, and of each weight if they are new or have been written to."""
        parameters, recorded = update.parameters(), update.recorded
        if update.history not in self._parts and len(self._parts) >= _MOST_OPTIMIZERS:
            return
        parts = self._parts.setdefault(update.history, [])
        is_new = self._sizes.get(update.history) != len(parameters)  # Or it has got another group.
        if is_new and len(weights) == len(parameters):
            self._sizes[update.history] = len(parameters)
            parts += list(self._divide(update, parameters, weights))
        self._note_traffic()
        with_gradient = [p for p in parameters if p.grad is not None]
        calls = [c for c in recorded.tape.calls if c.function.kind is Kind.MODULE and c.grad]
        details = self._fingerprints(recorded) if self._inputs else {}
        self._inputs, self._extents = [], set()
        for part in parts:
            self._note_calls(part, calls)
            if part.wrapper_id is None and "unfrozen" not in part.sites:
                self._note_unfreezing(part, with_gradient)
            if weights:
                self._note_writes(part, parameters, weights)
            if update.step < _FIRST_UPDATES:
                self._note_loader(part)
            backward = recorded.last_backward
            part.sites |= {"update": update.site, "backward": backward.site if backward else None}
            pairs = zip(with_gradient, norms, strict=False)
            gradients = of_numbers([norm for p, norm in pairs if id(p) in part.places])
            passes, rate = self._run.backward_passes, min(update.summary.rate or 0.0, _LARGEST_RATE)
            part.pending = Row(update.step, 0, gradients, passes, rate, part.seen)
            part.seen, part.details = Seen(0), {**details, "loss": update.summary.loss}

    def after_update(self, update: Update, moved: list[int], norms: list[float]) -> None:
        """`moved` holds the ids of parameters."""
        for part in self._parts.get(update.history, ()):
            if part.pending and part.pending.step == update.step:
                _overwrite(part, moved, norms)
                part.rows.append(part.pending._replace(weights=of_numbers(part.weights)))
                part.pending = None
                if is_sampled(update.step, _FIRST_UPDATES) or update.step % _LONGEST_GAP == 0:
                    self._send(part, update.history)

    def finish(self) -> None:
        self._note_traffic()
        for history, parts in self._parts.items():
            for part in parts:
                self._send(part, history)
                if part.seen & Seen.SYNCED_BY_HAND:
                    self._run.process.channel.send(events.ReplicaSynced(part.number))
        self._parts = {}

    def _send(self, part: _Part, history: OptimizerHistory) -> None:
        if not part.rows:
            return
        snapshot = Snapshot(
            step=part.rows[-1].step,
            weights=pack_norms(part.weights),
            rows=pack_rows(part.rows),
            **part.details,
        )
        part.rows.clear()
        known = {**part.sites, "schedule": history.scheduled_at}
        places = {f.name: sites.location_of(known.get(f.name)) for f in fields(Places)}
        self._run.process.channel.send(
            events.ReplicaMeasured(
                part.number, asdict(snapshot), asdict(Places(**places)), part.splits_data
            )
        )

    def _divide(
        self, update: Update, parameters: list[Tensor], weights: list[float]
    ) -> Iterator[_Part]:
        norms = dict(zip(map(id, parameters), weights, strict=True))
        known = {key for part in self._parts[update.history] for key in part.places}
        for holding, rank_group, wrapper, held in self._holdings(parameters):
            named = [(name, parameter) for name, parameter in held if id(parameter) not in known]
            members = [parameter for _, parameter in named]
            if not members:
                continue
            shapes = [(name, tuple(p.shape)) for name, p in named]
            key = f"{zlib.crc32(repr([holding, rank_group, shapes]).encode()):08x}"
            part = _Part(len(self._keys), members, wrapper, [norms[id(p)] for p in members])
            wrapping = self._wrappers.get(wrapper)
            part.written_at = wrapping.time if wrapping else self._parameters.tick()
            nearest = wrapping or next((w for _, w in self._wrappers.items()), None)
            part.sites = {
                "wrapper": nearest.site if nearest else None,
                "optimizer": update.history.created_at,
            }
            if holding not in (Holding.WRAPPED, Holding.SHARDED):
                owner = find_names().tensor(members[0])
                creation = owner and self._parameters.creating(owner.module, owner.attribute)
                part.sites["created"] = creation.site if creation else None
            replica = {
                "key": f"{key}-{self._keys.count(key)}",
                "holding": holding.value,
                "names": [name for name, _ in named],
                "first_weights": pack_norms(part.weights),
            }
            self._run.process.channel.send(events.ReplicaAdded(part.number, replica))
            self._keys.append(key)
            yield part

    def _holdings(
        self, parameters: list[Tensor]
    ) -> Iterator[tuple[Holding, object, Any, list[tuple[str, Tensor]]]]:
        if private.ranks_holding(parameters):
            sharded = next(filter(private.is_sharded, find_names().modules), None)
            if group := sharded is not None and private.shard_group_of(sharded):
                yield Holding.SHARDED, ranks_of(group), None, [("", p) for p in parameters]
            return
        rest = {id(parameter): parameter for parameter in parameters}
        for wrapper, wrapping in self._wrappers.items():
            named = structure.named_parameters(wrapper.module).items()
            held = [(name, p) for name, p in named if id(p) in rest]
            reduced = wrapping.reduced
            ranks, ignored = ranks_of(wrapper.process_group), wrapper.parameters_to_ignore
            if wrapped := [(n, p) for n, p in held if id(p) in reduced]:
                yield Holding.WRAPPED, ranks, wrapper, wrapped
            if added := [(n, p) for n, p in held if id(p) not in reduced and n not in ignored]:
                yield Holding.ADDED, ranks, None, added
            for _, parameter in held:
                del rest[id(parameter)]
        if loose := [p for p in rest.values() if isinstance(p, nn.Parameter)]:
            holding = Holding.BESIDE if len(rest) < len(parameters) else Holding.LOOSE
            yield holding, (), None, list(zip(labels(find_names(), [*loose]), loose, strict=True))

    def _note_traffic(self) -> None:
        sent = self._sent
        for part in (part for parts in self._parts.values() for part in parts):
            for kind, size in sent:
                if size > _FEW_NUMBERS:
                    part.seen |= Seen.EXCHANGED
                # A gather of any other size is more likely of predictions.
                if kind and size >= part.largest and (kind != "all_gather" or size == part.largest):
                    part.seen |= Seen.SYNCED_BY_HAND
        sent.clear()

    def _note_calls(self, part: _Part, calls: list[Call]) -> None:
        called = [(call, module) for call in calls for module in modules_in(call.args[:1])]
        wrapped = ((call, wrapper_in(module)) for call, module in called)
        own = [(call, wrapper) for call, wrapper in wrapped if id(wrapper) == part.wrapper_id]
        inner = (call for call, module in called if id(private.innermost(module)) in part.inside)
        if own:
            part.sites["call"], wrapper = own[-1][0].site, own[-1][1]
            if wrapper and not wrapper.require_forward_param_sync:
                part.seen |= Seen.UNSYNCED
        elif bypass := next(inner, None):
            part.seen |= Seen.BYPASSED
            part.sites["bypass"] = bypass.site
        elif called:
            part.sites["call"] = called[0][0].site

    def _note_writes(self, part: _Part, parameters: list[Tensor], norms: list[float]) -> None:
        _overwrite(part, map(id, parameters), norms)
        own = (p for p in parameters if id(p) in part.places)
        touches = filter(None, map(self._parameters.writing, own))
        latest = max(touches, key=lambda touch: touch.time, default=None)
        if latest and latest.time > part.written_at:
            part.written_at, part.sites["write"] = latest.time, latest.site
            part.seen |= Seen.WRITTEN

    def _note_unfreezing(self, part: _Part, trained: list[Tensor]) -> None:
        first = next((p for p in trained if id(p) in part.places), None)
        if first is not None:
            touch = self._parameters.unfreezing(first)
            part.sites["unfrozen"] = touch.site if touch else None

    def _note_loader(self, part: _Part) -> None:
        if self._loaders.batches:
            batch = self._loaders.batches[-1]
            part.sites |= {"loader": batch.feed.created_at, "loop": batch.site}
            part.splits_data = any(
                isinstance(sampler, DistributedSampler) and sampler.num_replicas > 1
                for sampler in samplers_of(batch.feed.loader())
            )

    def _fingerprints(self, recorded: RecordedStep) -> dict[str, Any]:
        pins, batches = recorded.tape.pins, self._loaders.batches
        refs = batches[-1].tensors if batches else []
        batch = _dense(pins[id(ref)].held if id(ref) in pins else ref() for ref in refs)
        is_whole = len(batch) == len(refs) and not self._extents.isdisjoint(map(_extent, batch))
        return {
            "inputs": of_numbers(self._inputs) if self._inputs else None,
            "batch": _digest(batch) if is_whole else None,
            "random": of_numbers([*checksums.of_default_generators().values()]),
        }


def _overwrite(part: _Part, ids: Iterable[int], norms: Iterable[float]) -> None:
    for key, norm in zip(ids, norms, strict=False):
        if (place := part.places.get(key)) is not None:
            part.weights[place] = norm


def _dense(tensors: Iterable[Tensor | None]) -> list[Tensor]:
    return [tensor for tensor in tensors if tensor is not None and values.is_dense(tensor)]


def _extent(tensor: Tensor) -> tuple[object, int]:
    """A reshaped batch keeps it; one that each rank slices does not."""
    return tensor.shape[:1], tensor.numel()


def _digest(tensors: list[Tensor]) -> int:
    return of_numbers(checksums.Checksums(tensors).numbers())
