"""This process's place in a job, and which of its parameters other ranks share."""

from __future__ import annotations

import itertools
import os
import sys
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.compiler import is_dynamo_compiling
from torch.nn.parallel import DistributedDataParallel

from firstfault.frameworks.torch import private
from firstfault.frameworks.torch.patching import replacing
from firstfault.watched import sites
from firstfault.watched.identity import IdentityMap

if TYPE_CHECKING:
    from firstfault.frameworks.torch.ledger import Update
    from firstfault.frameworks.torch.measuring import Reading
    from firstfault.frameworks.torch.ranks.collectives import Collectives
    from firstfault.frameworks.torch.ranks.meetings import Meetings, Party
    from firstfault.frameworks.torch.ranks.replicas import Replicas
    from firstfault.frameworks.torch.recorder import Recorder
    from firstfault.frameworks.torch.watcher import Watcher

__tracebackhide__ = True  # For pytest.

_IN_STEP_S = 30.0  # Ranks reach an update together, as a collective has just ended.
_generations = itertools.count()


class Wrapping(NamedTuple):
    site: sites.Site | None
    time: int  # On the clock of `Provenance`.
    reduced: frozenset[int]  # The ids of the parameters that were trainable then.


class Peers:
    """Made when the default process group is, if that has more than one rank."""

    def __init__(self, watcher: Watcher, group: Any) -> None:
        from firstfault.frameworks.torch.ranks.collectives import Collectives
        from firstfault.frameworks.torch.ranks.meetings import Meetings
        from firstfault.frameworks.torch.ranks.replicas import Replicas

        store, restarts = group.get_group_store(), os.environ.get("TORCHELASTIC_RESTART_COUNT")
        prefix = f"firstfault/{restarts}/{next(_generations)}"
        job = store.compare_set(f"{prefix}/job", "", os.urandom(8).hex()).decode()
        self.rank: int = group.rank()
        self.everyone: Party = tuple(range(group.size()))
        self.wrappers: IdentityMap[Wrapping] = IdentityMap()
        self._meetings: Meetings = Meetings(store, prefix, self.rank)
        self.collectives: Collectives = Collectives(watcher)
        self.replicas: Replicas = Replicas(watcher, self)
        self._absent: set[Party] = set()
        watcher.process.channel.send("rank", job=job, rank=self.rank, world_size=group.size())

    def before_update(
        self, recorder: Recorder, update: Update, parameters: list[Tensor], reading: Reading
    ) -> None:
        self.replicas.before_update(recorder, update, parameters, reading)
        party = update.ledger.party
        if party is None or not update.trusted:
            return
        # A NaN may reach one shard only, and its holder could neither replay nor skip alone.
        own = set(map(id, reading.bad))
        places = [place for place, parameter in enumerate(parameters) if id(parameter) in own]
        said = self.meet(party, f"shards/{update.step}", places or None) or {self.rank: places}
        everywhere = {place for places in said.values() for place in places}
        reading.bad = [p for place, p in enumerate(parameters) if place in everywhere]

    def meet(
        self, party: Party, topic: str, say: Any, patience_s: float = _IN_STEP_S
    ) -> dict[int, Any] | None:
        """A party that once failed to meet is not waited for again."""
        said = None if party in self._absent else self._meetings.hold(party, topic, say, patience_s)
        if said is None:
            self._absent.add(party)
        return said

    def leave(self) -> None:
        self._meetings.leave()

    def sharing(self, parameters: list[Tensor]) -> Party | None:
        """The ranks whose gradients PyTorch itself combines for these parameters."""
        if holders := private.ranks_holding(parameters):
            return holders
        own = set(map(id, parameters))
        for wrapper, wrapping in self.wrappers.items():
            if not own.isdisjoint(wrapping.reduced):
                return party_of(wrapper.process_group)
        return None


def party_of(group: Any) -> Party:
    return tuple(sorted(dist.get_process_group_ranks(group)))


def wrapper_in(module: nn.Module | None) -> DistributedDataParallel | None:
    """Itself, or what it compiles."""
    while module is not None and not isinstance(module, DistributedDataParallel):
        module = private.wrapped_by(module)
    return module


def install(watcher: Watcher) -> None:
    if not dist.is_available():
        return
    c10d: Any = torch.distributed.distributed_c10d
    set_default, wrap = getattr(c10d, private.SET_DEFAULT_GROUP), DistributedDataParallel.__init__

    @replacing(c10d, private.SET_DEFAULT_GROUP)
    def join_or_leave(group: Any) -> None:
        set_default(group)
        with watcher.process.shield:
            _join(watcher, group)

    @replacing(DistributedDataParallel, "__init__")
    def note_wrapper(self: Any, /, *args: Any, **kwargs: Any) -> None:
        frame = sys._getframe(1)
        watcher.process.relay_from(frame)(wrap, (self, *args), kwargs)
        if watcher.peers and not is_dynamo_compiling():
            with watcher.process.shield:
                _note_wrapper(watcher, self, sites.user_site(frame))

    if dist.is_initialized():  # Watching began in the middle of the program.
        from firstfault.frameworks.torch.names import instances

        _join(watcher, dist.group.WORLD)
        for wrapper in instances(DistributedDataParallel) if watcher.peers else ():
            _note_wrapper(watcher, wrapper, None)


def _note_wrapper(watcher: Watcher, wrapper: Any, site: sites.Site | None) -> None:
    assert watcher.peers
    with private.without_torch_function():
        reduced = frozenset(id(p) for p in private.offered_to(wrapper) if p.requires_grad)
    watcher.peers.wrappers.put(wrapper, Wrapping(site, watcher.parameters.tick(), reduced))


def _join(watcher: Watcher, group: Any) -> None:
    if watcher.peers:
        watcher.peers.replicas.finish()
    watcher.peers = None
    is_real = isinstance(group, dist.ProcessGroup) and dist.get_backend(group) != "fake"
    if watcher.active and is_real and group.size() > 1:
        watcher.peers = Peers(watcher, group)
        watcher.metrics.rank = watcher.peers.rank
        for _, ledger in watcher.updates.ledgers.items():
            ledger.baseline = None
