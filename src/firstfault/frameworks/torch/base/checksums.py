"""Checksums of tensors' bits. Unlike a sum or a norm, they see one bit, a sign and the order."""

from __future__ import annotations

import ctypes
import zlib
from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from firstfault.frameworks.torch.base import device, values
from firstfault.watched import checksums

GLOBAL = "torch"
_COLUMNS = 257  # A prime, so that samples which change places land in other columns.
_WORDS = ((8, torch.int64), (4, torch.int32), (2, torch.int16), (1, torch.uint8))
_MOST_BY_CRC = 2**16  # Elements. For more, the sums take a third of the time.
_READ_ONLY = 0x100
_view_of = ctypes.PYFUNCTYPE(ctypes.py_object, ctypes.c_void_p, ctypes.c_ssize_t, ctypes.c_int)(
    ("PyMemoryView_FromMemory", ctypes.pythonapi)
)


def of_tensor(tensor: Tensor) -> int:
    """Of its elements in their order, whatever its shape. This waits for a device."""
    if (own := _in_order(tensor)) is None:
        return 0
    own = own if own.is_cpu else own.cpu()
    return zlib.crc32(_view_of(own.data_ptr(), own.nbytes, _READ_ONLY))


def of_generator(generator: Any) -> int:
    if isinstance(generator, torch.Generator):
        return of_tensor(generator.get_state())
    return checksums.of_host_generator(generator)


def of_default_generators() -> dict[str, int]:
    names = (GLOBAL, f"torch.{device.KIND}")
    return dict(zip(names, map(of_generator, device.current_generators()), strict=False))


class Checksums:
    """One for each tensor. Those on a device are made there, and nothing waits for them."""

    def __init__(self, tensors: Sequence[Tensor]) -> None:
        self._numbers = [0] * len(tensors)
        tensors = [t if (own := values.dense(t)) is None else own for t in tensors]
        away: dict[torch.device, dict[int, Tensor]] = defaultdict(dict)
        for place, tensor in enumerate(tensors):
            if device.is_at_hand(tensor) and tensor.numel() <= _MOST_BY_CRC:
                self._numbers[place] = of_tensor(tensor)
            elif (own := _in_order(tensor)) is not None:
                away[own.device][place] = _column_sums(own)
        self._sent = [([*own], device.Transfer(_mixed([*own.values()]))) for own in away.values()]

    def is_there(self) -> bool:
        return all(transfer.is_there() for _, transfer in self._sent)

    def numbers(self) -> list[int]:
        for places, transfer in self._sent:
            for place, number in zip(places, map(int, transfer.numbers()), strict=True):
                self._numbers[place] = checksums.in_any_order([number, number >> 32])
        return self._numbers


def _in_order(tensor: Tensor) -> Tensor | None:
    own = values.dense(tensor)
    if own is None or not own.numel():
        return None
    if own.is_contiguous() and not (own.is_conj() or own.is_neg()):
        return own
    return own.detach().resolve_conj().resolve_neg().contiguous()


def _column_sums(tensor: Tensor) -> Tensor:
    """They wrap around, so they are exact in any order, and the tensor is not copied."""
    flat = tensor.detach().as_strided((tensor.numel(),), (1,))
    raw = (flat.int_repr() if flat.is_quantized else flat).view(torch.uint8)
    offset = int(raw.storage_offset())
    words = raw.view(next(kind for n, kind in _WORDS if not (len(raw) % n or offset % n)))
    whole = len(words) - len(words) % _COLUMNS
    sums = words[:whole].view(-1, _COLUMNS).sum(0, dtype=words.dtype)
    sums[: len(words) - whole] += words[whole:]
    return sums.long()


def _mixed(sums: list[Tensor]) -> Tensor:
    """The shift keeps two flipped signs from cancelling; the odd weights tell columns apart."""
    table = torch.stack(sums)
    weights = torch.arange(1, 2 * _COLUMNS, 2, device=table.device) * 0x9E3779B1
    return ((table ^ (table >> 29)) * weights).sum(1)
