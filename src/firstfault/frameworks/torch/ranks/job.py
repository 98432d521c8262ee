"""This process's place in a job, and which of its parameters other ranks share."""

from __future__ import annotations

import itertools
import os
from collections.abc import Sequence
from typing import Any

from torch import Tensor

from firstfault.frameworks.torch.base import private
from firstfault.frameworks.torch.program.optimizers import Update
from firstfault.frameworks.torch.program.records import Program
from firstfault.frameworks.torch.ranks.collectives import Collectives
from firstfault.frameworks.torch.ranks.exchange import Exchange
from firstfault.frameworks.torch.ranks.groups import RankGroup, Wrapping, ranks_of
from firstfault.frameworks.torch.ranks.replicas import Replicas
from firstfault.training.run import Run
from firstfault.watched import events, sites
from firstfault.watched.identity import IdentityMap

_IN_STEP_S = 30.0  # Ranks reach an update together, as a collective has just ended.
_generations = itertools.count()


class Job:
    """Made when the default process group is, if that has more than one rank."""

    def __init__(self, run: Run, program: Program, group: Any) -> None:
        store, restarts = group.get_group_store(), os.environ.get("TORCHELASTIC_RESTART_COUNT")
        prefix = f"firstfault/{restarts}/{next(_generations)}"
        job = store.compare_set(f"{prefix}/job", "", os.urandom(8).hex()).decode()
        self.rank: int = group.rank()
        self.everyone: RankGroup = tuple(range(group.size()))
        self.wrappers: IdentityMap[Wrapping] = IdentityMap()
        self._exchange = Exchange(store, prefix, self.rank)
        self.collectives = Collectives(run)
        self.replicas = Replicas(run, program, self.wrappers, self.collectives.sent)
        self._parameters = program.parameters
        self._absent: set[RankGroup] = set()
        run.process.channel.send(events.Joined(job, self.rank, group.size()))

    def note_wrapper(self, wrapper: Any, site: sites.Site | None) -> None:
        with private.without_torch_function():
            reduced = frozenset(id(p) for p in private.offered_to(wrapper) if p.requires_grad)
        self.wrappers.put(wrapper, Wrapping(site, self._parameters.tick(), reduced))

    def bad_anywhere(self, update: Update, bad: Sequence[Tensor]) -> Sequence[Tensor]:
        """A NaN may reach one shard only, and its holder could neither replay nor skip alone."""
        holders, own, parameters = update.history.rank_group, set(map(id, bad)), update.parameters()
        if holders is None or not update.trusted:
            return bad
        places = [place for place, parameter in enumerate(parameters) if id(parameter) in own]
        said = self.exchange(holders, f"shards/{update.step}", places or None) or {
            self.rank: places
        }
        everywhere = {place for places in said.values() for place in places}
        return [p for place, p in enumerate(parameters) if place in everywhere]

    def exchange(
        self, rank_group: RankGroup, topic: str, say: Any, patience_s: float = _IN_STEP_S
    ) -> dict[int, Any] | None:
        """A group that once failed to answer is not waited for again."""
        said = (
            None
            if rank_group in self._absent
            else self._exchange.say(rank_group, topic, say, patience_s)
        )
        if said is None:
            self._absent.add(rank_group)
        return said

    def leave(self) -> None:
        self._exchange.leave()

    def sharing(self, parameters: list[Tensor]) -> RankGroup | None:
        """The ranks whose gradients PyTorch itself combines for these parameters."""
        if holders := private.ranks_holding(parameters):
            return holders
        own = set(map(id, parameters))
        for wrapper, wrapping in self.wrappers.items():
            if not own.isdisjoint(wrapping.reduced):
                return ranks_of(wrapper.process_group)
        return None
