"""At a bad update the ranks meet: they find whose step made the fault, and all act alike."""

from __future__ import annotations

import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import TYPE_CHECKING, Any, NamedTuple

from torch import Tensor

from firstfault.findings import Finding
from firstfault.frameworks.torch.audit.check import find_names
from firstfault.frameworks.torch.cure.repair import is_setting
from firstfault.frameworks.torch.ledger import Update
from firstfault.frameworks.torch.ranks import shards
from firstfault.frameworks.torch.ranks.meetings import Party
from firstfault.frameworks.torch.ranks.peers import Peers
from firstfault.observations.distributed import Spread
from firstfault.rules.distributed.spread import with_spread

if TYPE_CHECKING:
    from firstfault.frameworks.torch.investigation import Diagnosis

_UNRELATED_S = 5.0  # For ranks that may be training models of their own.
_AT_WORK_S = 600.0  # A replay takes each rank its own time.


class _Claim(NamedTuple):
    certainty: int
    has_bad_loss: bool
    replays_clean: bool
    finding: str
    remedy: str | None
    is_setting: bool


def convene(
    peers: Peers, update: Update, parameters: list[Tensor], reason: str | None, diagnoses: bool
) -> Council | None:
    """None if some rank does not come, and so has not met this fault."""
    shared = peers.sharing(parameters)
    party = shared or peers.everyone
    models = shards.sharded_models(find_names(), parameters) if update.ledger.party else []
    on_node = int(os.environ.get("LOCAL_WORLD_SIZE") or len(party))
    say = [reason, diagnoses, bool(models) and shards.fits_whole(models, on_node)]
    topic = f"fault/{update.step}"
    said = peers.meet(party, topic, say) if shared else peers.meet(party, topic, say, _UNRELATED_S)
    if said is None:
        return None
    reasons, wishes, room = zip(*said.values(), strict=True)
    agreed = next((other for other in reasons if other is not None), None)
    return Council(peers, party, topic, agreed, any(wishes), models if all(room) else [])


class Council:
    def __init__(
        self,
        peers: Peers,
        party: Party,
        topic: str,
        reason_to_stop: str | None,
        diagnoses: bool,
        models: list[Any],
    ) -> None:
        self._peers = peers
        self._topic = topic
        self._models = models
        self.party = party
        self.is_everyone = party == peers.everyone
        self.reason_to_stop = reason_to_stop
        self.diagnoses = diagnoses
        self.remedy: str | None = None  # That of the rank which is blamed, if it lasts.
        self.is_unanimous = False  # Every rank has proved that same remedy.

    def hear(self, subject: str, say: Any) -> dict[int, Any]:
        said = self._peers.meet(self.party, f"{self._topic}/{subject}", say, _AT_WORK_S)
        return said or ({} if say is None else {self._peers.rank: say})

    @contextmanager
    def whole_model(self, update: Update) -> Iterator[None]:
        if not (self._models and self.diagnoses):
            yield
            return
        bad = update.bad
        with shards.gathered(self._models) as whole:
            update.bad = [whole.get(id(parameter), parameter) for parameter in bad]
            try:
                yield
            finally:
                update.bad = bad

    def blame(
        self, own: Diagnosis | None, has_bad_loss: bool, may_repair: bool
    ) -> Diagnosis | None:
        """Every rank gets the same finding. Only one that made the fault keeps its cure."""
        if own is None and not self.diagnoses:
            return None
        cure = own.cure if own and own.cure and own.cure.lasts and may_repair else None
        claim = own and _Claim(
            own.certainty,
            has_bad_loss,
            own.replays_clean,
            own.finding.id,
            cure.summary if cure else None,
            bool(cure and is_setting(cure)),
        )
        claims = {rank: _Claim(*said) for rank, said in self.hear("claims", claim).items()}
        if not claims:
            return None
        first = max(claims, key=lambda rank: (claims[rank].certainty, claims[rank].has_bad_loss))
        best = claims[first]
        self.is_unanimous = sum(c.remedy == best.remedy for c in claims.values()) == len(self.party)
        # Optimizers with different settings would part the replicas.
        self.remedy = best.remedy if self.is_unanimous or not best.is_setting else None
        if best.certainty:
            makers = [r for r, c in claims.items() if c.certainty and c.finding == best.finding]
        else:
            makers = [r for r, c in claims.items() if c.has_bad_loss or not best.has_bad_loss]
        finding = None
        if own and first == self._peers.rank:
            spread = Spread(
                party=self.party,
                makers=tuple(makers),
                clean=tuple(rank for rank, claim in claims.items() if claim.replays_clean),
                replayed=bool(best.certainty),
                sample=own.sample,
                samples=own.samples,
            )
            finding = with_spread(own.finding, spread).to_json()
        told = self.hear("finding", finding).get(first)
        if own is None or told is None:
            return own
        is_maker = self._peers.rank in makers
        return replace(own, finding=Finding.from_json(told), cure=own.cure if is_maker else None)

    def adjourn(self) -> None:
        """torchrun ends every rank once one has exited, so none leaves before all have spoken."""
        self.hear("end", None)
