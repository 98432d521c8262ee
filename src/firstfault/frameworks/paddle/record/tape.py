"""The operations of this step and the two before it.

Only tensors that came from outside a step are held. All others are known by their slots, and a
replay computes them again.
"""

from __future__ import annotations

import weakref
from collections import deque
from collections.abc import Container, Iterable, Iterator
from typing import Any

from paddle import Tensor

from firstfault.frameworks.paddle.base import private, values
from firstfault.frameworks.paddle.base.kernels import CHANGES_OPERAND, Kernel, Kind
from firstfault.observations.common import Maker
from firstfault.watched import sites

_MOST_CALLS = 32_768  # A cap on memory. Every operation is taped, inside layers too.
_MOST_BYTES = 128 * 2**20  # Of outside tensors: the memory that watching may add.
_SEGMENTS = 3  # This step, a healthy one to compare with, and one for a second optimizer.


class Slot:
    """One tensor, within one segment."""

    pinned: Tensor | None = None  # An outside tensor, or a copy from before it was written to.
    first_stopped = True
    base: Slot | None = None  # Whose memory it may share.
    earlier: Slot | None = None  # The same tensor, in the segment that made it.
    is_parameter = False
    is_gradient = False

    def __init__(self, tensor: Tensor) -> None:
        self.ref = weakref.ref(tensor)
        self.stopped: bool = tensor.stop_gradient


class LayerCall:
    """One call of a layer, within the call of its parent."""

    outputs: Any = None  # Slots, nested as the result was.

    def __init__(self, layer: Any, site: sites.Site | None, parent: LayerCall | None) -> None:
        self.layer, self.site, self.parent = layer, site, parent

    def outwards(self) -> Iterator[LayerCall]:
        call: LayerCall | None = self
        while call:
            yield call
            call = call.parent


class Call:
    args: Any = ()
    kwargs: Any = None
    outputs: Iterable[Slot] = ()
    entry: str | None = None  # The function of Paddle's that the program called.
    site: sites.Site | None = None
    caller: sites.Site | None = None
    library: sites.Site | None = None
    is_direct = False  # No layer or library lies between the user's line and `entry`.
    random_state: Any = None
    edits_gradient = False
    reads_out_of_bounds = False

    def __init__(self, kernel: Kernel, layer: LayerCall | None, grad: bool, serial: int) -> None:
        self.kernel, self.layer, self.grad, self.serial = kernel, layer, grad, serial

    @property
    def op(self) -> str:
        if self.kernel.kind is Kind.CUSTOM and self.args:
            return str(self.args[0].__name__)
        return self.entry or self.kernel.name

    @property
    def inputs(self) -> list[Slot]:
        return values.leaves([self.args, self.kwargs], Slot)

    def maker(self) -> Maker:
        return Maker(self.op, sites.location_of(self.site))


class Segment:
    """The calls between two updates."""

    def __init__(self) -> None:
        self.calls: list[Call] = []
        self.passes: list[Call] = []  # Those of backward.
        self.slots: dict[int, Slot] = {}
        self.pins: list[Slot] = []
        self.imports: dict[int, tuple[weakref.ref[Tensor], Call]] = {}
        self.bytes = 0
        self.is_accounted = False  # Its fault has been reported.

    def slot(self, tensor: Tensor) -> Slot | None:
        slot = self.slots.get(id(tensor))
        return slot if slot and slot.ref() is tensor else None


class Tape:
    def __init__(self) -> None:
        self.now = Segment()
        self.segments = deque([self.now])
        self.lost_until = 0  # The serial number of the last call that has dropped off.

    @property
    def calls(self) -> list[Call]:
        return [call for segment in self.segments for call in segment.calls]

    def passes(self, serials: Container[int]) -> list[Call]:
        return [c for segment in self.segments for c in segment.passes if c.serial in serials]

    def turn(self) -> None:
        self.now = Segment()
        self.segments.append(self.now)
        if len(self.segments) > _SEGMENTS:
            dropped = self.segments.popleft()
            for slot in dropped.pins:
                slot.earlier = None  # Or a carried state would chain all steps together.
            if dropped.calls:
                self.lost_until = dropped.calls[-1].serial

    def turn_if_full(self) -> None:
        now = self.now
        if len(now.calls) + len(now.imports) >= _MOST_CALLS or now.bytes > _MOST_BYTES:
            self.turn()

    def pin(self, tensor: Tensor) -> Slot:
        now = self.now
        slot = now.slots[id(tensor)] = Slot(tensor)
        slot.pinned, slot.first_stopped = tensor, slot.stopped
        if isinstance(tensor, private.Parameter):
            slot.is_parameter = True
            return slot
        now.pins.append(slot)
        known = next(filter(None, (s.slot(tensor) for s in self.segments if s is not now)), None)
        if known:
            slot.earlier = known if known.pinned is None else known.earlier
        if known is None or known.pinned is None:  # A data set is held by the program anyway.
            now.bytes += values.size_in_bytes(tensor)
        return slot

    def find(self, tensor: Tensor) -> Slot | None:
        return next(filter(None, (s.slot(tensor) for s in reversed(self.segments))), None)

    def maker_of(self, tensor: Tensor) -> Call | None:
        for segment in reversed(self.segments):
            ref, call = segment.imports.get(id(tensor), (None, None))
            if ref and ref() is tensor:
                return call
            if slot := segment.slot(tensor):
                makers = (c for c in reversed(segment.calls) if slot in c.outputs)
                if found := next(makers, None):
                    return found
        return None

    def select(
        self, roots: Iterable[Call], wanted: Iterable[Slot] = (), *, follow_bad: bool = False
    ) -> list[Call]:
        """The roots, and the calls that they and the wanted tensors depend on."""
        needed: set[Slot] = set()

        def need(slots: Iterable[Slot]) -> None:
            pending: list[Slot | None] = list(slots)
            while pending:
                if (slot := pending.pop()) is None or slot in needed:
                    continue
                needed.add(slot)
                pending.append(slot.base)
                # A graph can span two updates. Other old values were made by other weights.
                if slot.earlier and (
                    not slot.first_stopped or (follow_bad and values.kinds_in(slot.pinned))
                ):
                    pending.append(slot.earlier)

        need(wanted)
        roots, chosen = set(roots), []
        for call in reversed(self.calls):
            changed = call.inputs[:1] if call.kernel.kind in CHANGES_OPERAND else []
            if call.kernel.kind is Kind.WRITE:
                changed += [slot.base for slot in changed if slot.base]
            if call in roots or not needed.isdisjoint([*call.outputs, *changed]):
                chosen.append(call)
                need(call.inputs)
        return chosen[::-1]
