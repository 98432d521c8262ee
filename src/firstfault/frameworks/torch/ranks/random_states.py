"""Bring each rank's random state to rank 0, which saves. No other rank waits for that."""

from __future__ import annotations

import io
import os
import time
from contextlib import suppress

import torch
import torch.distributed as dist

from firstfault.training.state.framework import State

_PATIENCE_S = 10.0  # Replicas begin an epoch together, or the first waits at the all-reduce.
_POLL_S = 0.005


class RandomStates:
    def __init__(self) -> None:
        self._patience = _PATIENCE_S

    def gather(self, topic: str, own: State) -> dict[int, State]:
        """On rank 0, those of the others that came in time."""
        group, states = dist.group.WORLD, {}
        assert group is not None
        prefix = f"firstfault/{os.environ.get('TORCHELASTIC_RESTART_COUNT')}/random/{topic}"
        with suppress(RuntimeError):  # The process that hosts the store has gone.
            store = group.get_group_store()
            if group.rank():
                torch.save(own, raw := io.BytesIO())
                store.set(f"{prefix}/{group.rank()}", raw.getvalue().hex())
                return {}
            deadline = time.monotonic() + self._patience
            for rank in range(1, group.size()):
                key = f"{prefix}/{rank}"
                while not (is_there := store.check([key])) and time.monotonic() < deadline:
                    time.sleep(_POLL_S)  # A `wait` that times out writes to the program's log.
                if not is_there:
                    self._patience = 0.0
                    continue
                raw = io.BytesIO(bytes.fromhex(store.get(key).decode()))
                states[rank] = torch.load(raw, weights_only=True)
                store.delete_key(key)
        return states
