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

Party = tuple[int, ...]

_CALLED_OFF = b"-"
_MOST_TOPICS = 64
_FIRST_NAP_S, _LONGEST_NAP_S = 1e-4, 0.05


class Meetings:
    def __init__(self, store: Any, prefix: str, rank: int) -> None:
        self._store = store
        self._prefix = prefix
        self._rank = rank
        self._counts: Counter[tuple[Party, str]] = Counter()
        self._last_held: dict[Party, str] = {}

    def leave(self) -> None:
        """This rank comes to no more meetings, so nobody need wait for it."""
        with suppress(RuntimeError):
            self._store.append(f"{self._prefix}/left", f"{self._rank} ")

    def hold(self, party: Party, topic: str, say: Any, patience_s: float) -> dict[int, Any] | None:
        """What each rank said, Nones aside. Either all get that, or all get None."""
        if len(self._counts) > _MOST_TOPICS:
            del self._counts[next(iter(self._counts))]
        self._counts[party, topic] += 1
        name = zlib.crc32(repr(party).encode())
        key = f"{self._prefix}/{name}/{topic}/{self._counts[party, topic]}"
        try:
            minutes = self._attend(key, party, say, patience_s)
        except RuntimeError:  # The process that hosts the store has gone.
            return None
        if minutes == _CALLED_OFF:
            return None
        self._last_held[party] = key
        return dict(sorted(json.loads(b"[" + minutes[:-1] + b"]"), key=lambda pair: pair[0]))

    def _attend(self, key: str, party: Party, say: Any, patience_s: float) -> bytes:
        store, said, minutes = self._store, f"{key}/said", f"{key}/minutes"
        if say is not None:
            store.append(said, json.dumps([self._rank, say]) + ",")
        if store.add(f"{key}/present", 1) < len(party):
            deadline, nap = time.monotonic() + patience_s, _FIRST_NAP_S
            while not store.check([minutes]):  # `wait` takes no second key, and logs a time-out.
                if time.monotonic() > deadline or self._has_left(party):
                    # The first to write the minutes decides for all.
                    return bytes(store.compare_set(minutes, "", _CALLED_OFF))
                time.sleep(nap := min(2 * nap, _LONGEST_NAP_S))
            return bytes(store.get(minutes))
        outcome = store.compare_set(minutes, "", store.get(said) if store.check([said]) else ",")
        if earlier := self._last_held.get(party):  # Everyone has read it, or would not be here.
            for part in ("said", "present", "minutes"):
                store.delete_key(f"{earlier}/{part}")
        return bytes(outcome)

    def _has_left(self, party: Party) -> bool:
        key = f"{self._prefix}/left"
        left = self._store.get(key).split() if self._store.check([key]) else ()
        return any(int(rank) in party for rank in left)
