"""Calls that a loop makes again and again.

Recording a call is slow the first time. When a loop makes the same call again, we reuse that work
and store only a compact entry, which is expanded if anything reads the tape. Whatever could change
what was decided about a call clears the cache.
"""

from __future__ import annotations

from functools import partial
from types import FrameType
from typing import Any
from weakref import ref as weak

from torch import Tensor, is_grad_enabled, nn

from firstfault.frameworks.torch.base import randomness
from firstfault.frameworks.torch.base.encoding import ATOMS, Ref, encode, refs_in
from firstfault.frameworks.torch.base.private import any_autocast_enabled
from firstfault.frameworks.torch.record.tape import Call, autocast_state
from firstfault.watched import counters, sites

# Then the call is looked at in full again, which is when memory is sampled and the tape is swept.
LONGEST_RUN = 256
_MOST_CACHED = 1024  # A cap on memory; a loop has a few hundred calls between modules at most.
_ENCODED = frozenset({tuple, list, slice, nn.Parameter})

Key = tuple[int, int, int]  # The calling code and instruction, and the module or function.


class _Unknown(Exception):
    """A tensor that the tape has yet to admit."""


class CachedCall:
    """What was decided about one call from one line, for as long as `left` lasts."""

    # In the order of use, so that a repeat touches little memory.
    __slots__ = (
        *("left", "grad", "autocast", "is_direct", "training", "cells", "number", "draws"),
        *("relay", "is_model", "is_examined", "granted", "generators", "module", "first"),
    )

    def __init__(self, call: Call, caller: sites.Site, cells: memoryview, repeats: int) -> None:
        self.left = self.granted = repeats
        self.grad, self.training = call.grad, call.training
        self.autocast = call.autocast
        self.is_direct = caller is call.site  # Otherwise a library calls, on behalf of that line.
        self.cells, self.number = cells, (call.site or caller).number
        self.draws = bool(call.random)
        self.relay: Any = caller.relay
        self.is_model = False
        # Unless it is trained on.
        self.is_examined = call.function.is_loss or call.function.decides
        self.generators: list[Any] = []
        self.module: Any = None
        self.first = Call(call.callee, call.function, call.site)

    def compact_entry(
        self, known: dict[int, Ref], frame: FrameType, args: Any, kwargs: Any
    ) -> list[Any] | None:
        """The keyword arguments and then the others, encoded. None if this call is no repeat."""
        if not (
            self.left
            and self.grad is is_grad_enabled()
            and (self.autocast == autocast_state() if any_autocast_enabled() else not self.autocast)
            and (self.is_direct or sites.user_site(frame) is self.first.site)
        ):
            return None
        encoded = [kwargs or None]
        try:
            for arg in args:
                if type(arg) is Tensor:
                    arg = weak(arg)
                    if id(arg) not in known:
                        return None
                elif type(arg) not in ATOMS and not (
                    type(arg) is tuple and ATOMS.issuperset(map(type, arg))
                ):
                    if type(arg) not in _ENCODED:
                        return None
                    arg = encode(arg, partial(_refer, known))
                encoded.append(arg)
            if kwargs:
                if not ATOMS.issuperset(map(type, kwargs.values())):
                    if "out" in kwargs or "generator" in kwargs:
                        return None
                    encoded[0] = encode(kwargs, partial(_refer, known))
                if kwargs.get("inplace"):
                    return None
        except _Unknown:
            return None
        self.left -= 1
        self.cells[counters.SITE] = self.number
        return encoded

    def random_state(self) -> randomness.States:
        states = randomness.save_for(None)
        return states + randomness.save(self.generators) if self.generators else states

    def expand(
        self,
        encoded: list[Any],
        random: Any,
        made: Any = (),
        first_node: int = 0,
        end_node: int = 0,
    ) -> Call:
        first = self.first
        call = Call(first.callee, first.function, first.site)
        call.grad, call.training, call.autocast = self.grad, self.training, self.autocast
        call.kwargs, *call.args = encoded
        call.inputs = inputs_of(encoded)
        call.args[:0] = first.args
        call.outputs = [made] if type(made) is weak else made
        call.random, call.first_node, call.end_node = random or (), first_node, end_node
        return call


def inputs_of(encoded: list[Any]) -> list[Ref]:
    return refs_in(encoded if encoded[0] is None else [*encoded[1:], encoded[0]])


def _refer(known: dict[int, Ref], tensor: Tensor) -> Ref:
    ref, kind = weak(tensor), type(tensor)
    if kind is not nn.Parameter and (kind is not Tensor or id(ref) not in known):
        raise _Unknown
    return ref


def key_of(frame: FrameType, subject: object) -> Key:
    return id(frame.f_code), frame.f_lasti, id(subject)


def learn(
    cache: dict[Key, CachedCall],
    frame: FrameType,
    subject: object,
    call: Call,
    cells: memoryview,
    repeats: int,
) -> CachedCall | None:
    caller = sites.site_of(frame)
    if caller.relay is None or repeats < 1:  # No relay is kept for generated code.
        return None
    if len(cache) >= _MOST_CACHED:
        cache.clear()
    cached = cache[key_of(frame, subject)] = CachedCall(call, caller, cells, repeats)
    return cached
