"""Give each value that a tensor has held a number, and know which operation made it."""

from __future__ import annotations

import struct
from typing import Any

import torch
from torch import Tensor

from firstfault.frameworks.torch.base import checksums, values
from firstfault.training.diffing.log import Log
from firstfault.training.diffing.plan import KEPT
from firstfault.watched.identity import IdentityMap

_SAMPLED = 24  # Elements, by which rounding is told from a real difference.
_MOST_KEPT = 2**20  # Elements of a batch, to say how two are related.


class Tensors:
    def __init__(self, log: Log) -> None:
        self._log = log
        self._count = 0
        self._by_checksum: dict[int, int] = {}
        self._in_memory: IdentityMap[dict[int, int]] = IdentityMap()  # By storage and checksum.
        self._writers: IdentityMap[int] = IdentityMap()

    def forget_writes(self) -> None:
        """After a stretch that was not traced."""
        self._writers.clear()

    def known(self, tensor: Tensor) -> int:
        """Its present value's number. One that no traced operation made is recorded as such."""
        checksum, storage = checksums.of_tensor(tensor), _storage_of(tensor)
        found = (self._in_memory.get(storage) or {}).get(checksum)
        writer = self._writers.get(storage)
        if found is None and writer is None:
            found = self._by_checksum.get(checksum)
        if found is None:
            parts = self._in_memory.get(storage) or {}
            # Part of it was written through another view.
            parents = [] if writer is None else [*{writer, *list(parts.values())[:1]}]
            found = self.made(tensor, checksum, parents=parents)
        return found

    def made(
        self, tensor: Tensor, checksum: int | None = None, *, is_write: bool = False, **more: Any
    ) -> int:
        checksum = checksums.of_tensor(tensor) if checksum is None else checksum
        number, self._count, storage = self._count, self._count + 1, _storage_of(tensor)
        self._by_checksum[checksum] = number
        (self._in_memory.get(storage) or self._in_memory.put(storage, {}))[checksum] = number
        if is_write:
            self._writers.put(storage, number)
        self._log.write("value", checksum=checksum, **describe(tensor), **more)
        return number

    def keep(self, tensor: Tensor) -> None:
        """Store its elements until the diff ends."""
        own = values.dense(tensor)
        if own is None or own.is_complex() or own.is_quantized or own.numel() > _MOST_KEPT:
            return
        numbers = own.detach().reshape(-1).cpu().double().tolist()
        with open(f"{self._log.stem}-{checksums.of_tensor(tensor)}{KEPT}", "wb") as file:
            file.write(struct.pack(f"{len(numbers)}d", *numbers))


def describe(tensor: Tensor) -> dict[str, Any]:
    own, sample = values.dense(tensor), []
    if own is not None and own.is_floating_point() and own.numel() and own.element_size() > 1:
        flat = own.detach().reshape(-1)
        # An odd stride walks across the columns too. The norm sees what lies between.
        sample = flat[:: len(flat) // _SAMPLED | 1][:_SAMPLED].tolist()
        sample.append(torch.linalg.vector_norm(flat.float()).item())
    return {
        "dtype": values.dtype_name(tensor.dtype),
        "shape": [] if own is None else list(own.shape),
        "sample": sample,
        "requires_grad": tensor.requires_grad,
    }


def _storage_of(tensor: Tensor) -> object:
    own = values.dense(tensor)
    return tensor if own is None else own.untyped_storage()
