"""Ranks talk through torch.distributed's store, and never wait for one another without a limit.

A collective of ours would pair with one of the program's as soon as one rank took another path.
"""

from __future__ import annotations

import json
import time
import zlib
from collections import Counter
from contextlib import suppress
from typing import Any

from firstfault.frameworks.torch.ranks.groups import RankGroup

_CALLED_OFF = b"-"
_MOST_TOPICS = 64
_FIRST_NAP_S, _LONGEST_NAP_S = 1e-4, 0.05


class Exchange:
    def __init__(self, store: Any, prefix: str, rank: int) -> None:
        self._store = store
        self._prefix = prefix
        self._rank = rank
        self._counts: Counter[tuple[RankGroup, str]] = Counter()
        self._last_held: dict[RankGroup, str] = {}

    def leave(self) -> None:
        """This rank takes part in no more exchanges, so nobody need wait for it."""
        with suppress(RuntimeError):
            self._store.append(f"{self._prefix}/left", f"{self._rank} ")

    def say(
        self, rank_group: RankGroup, topic: str, say: Any, patience_s: float
    ) -> dict[int, Any] | None:
        """What each rank said, Nones aside. Either all get that, or all get None."""
        if len(self._counts) > _MOST_TOPICS:
            del self._counts[next(iter(self._counts))]
        self._counts[rank_group, topic] += 1
        name = zlib.crc32(repr(rank_group).encode())
        key = f"{self._prefix}/{name}/{topic}/{self._counts[rank_group, topic]}"
        try:
            decision = self._attend(key, rank_group, say, patience_s)
        except RuntimeError:  # The process that hosts the store has gone.
            return None
        if decision == _CALLED_OFF:
            return None
        self._last_held[rank_group] = key
        return dict(sorted(json.loads(b"[" + decision[:-1] + b"]"), key=lambda pair: pair[0]))

    def _attend(self, key: str, rank_group: RankGroup, say: Any, patience_s: float) -> bytes:
        store, said, decision = self._store, f"{key}/said", f"{key}/minutes"
        if say is not None:
            store.append(said, json.dumps([self._rank, say]) + ",")
        if store.add(f"{key}/present", 1) < len(rank_group):
            deadline, nap = time.monotonic() + patience_s, _FIRST_NAP_S
            while not store.check([decision]):  # `wait` takes no second key, and logs a time-out.
                if time.monotonic() > deadline or self._has_left(rank_group):
                    # The first to write the minutes decides for all.
                    return bytes(store.compare_set(decision, "", _CALLED_OFF))
                time.sleep(nap := min(2 * nap, _LONGEST_NAP_S))
            return bytes(store.get(decision))
        outcome = store.compare_set(decision, "", store.get(said) if store.check([said]) else ",")
        if earlier := self._last_held.get(
            rank_group
        ):  # Everyone has read it, or would not be here.
            for part in ("said", "present", "minutes"):
                store.delete_key(f"{earlier}/{part}")
        return bytes(outcome)

    def _has_left(self, rank_group: RankGroup) -> bool:
        key = f"{self._prefix}/left"
        left = self._store.get(key).split() if self._store.check([key]) else ()
        return any(int(rank) in rank_group for rank in left)
