"""Keep a bad index from reaching a CUDA kernel, whose assert would destroy the context.

Each index is clamped on the device, and how far it moved is kept there too. That is read with the
next gradient check, or before the program reads any value, and only then is IndexError raised.
"""

from __future__ import annotations

import sys
import threading
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
from torch import Tensor

from firstfault.frameworks.torch import lookups, private, values
from firstfault.frameworks.torch.lookups import Lookup
from firstfault.frameworks.torch.patching import undoing
from firstfault.observations.index import BadIndex, Use
from firstfault.watched import sites
from firstfault.watched.audit_schedule import is_sampled

if TYPE_CHECKING:
    from firstfault.frameworks.torch.watcher import Watcher

__tracebackhide__ = True  # For pytest.

_FREE_DIAGNOSES = 2  # Of one line. Then ever fewer.
_SETTLE_AT = 512
_PRUNE_AT = 4096  # Only reached by a loop that calls no model and reads no value.


class Clamp(NamedTuple):
    below: Tensor  # How far the lowest and the highest index were moved.
    above: Tensor
    kernel: str
    use: Use
    lowest: int
    size: int
    site: sites.Site | None
    step: int


class IndexGuard:
    def __init__(self, watcher: Watcher) -> None:
        self._watcher = watcher
        self._devices: set[str] = set()
        self._libraries: list[torch.library.Library] = []
        self._inside = threading.local()
        self._trips: Counter[object] = Counter()
        self._finding_at: dict[object, str] = {}
        self.pending: list[Clamp] = []

    def settle_if_full(self) -> None:
        if len(self.pending) >= _SETTLE_AT:
            self.settle()

    def install(self, backend: str) -> None:
        """Clamp above autograd, which saves the index for backward, and again below it, since
        inference mode skips autograd."""
        library = torch.library.Library("aten", "IMPL")
        for kernel in sorted(lookups.KERNELS):
            for operation in private.overloads_of(kernel):
                original = torch.library.get_kernel(operation, f"Autograd{backend}")
                guarded = self._guarded(kernel, original.call_boxed)
                library.impl(operation, guarded, f"Autograd{backend}", with_keyset=True)
                if not self._libraries:
                    guarded = self._guarded(kernel, private.below_backend_select(operation))
                    library.impl(operation, guarded, "BackendSelect", with_keyset=True)
        self._libraries.append(library)
        undoing.callback(private.unregister, library)
        self._devices.add(backend.lower())

    @contextmanager
    def lifted(self) -> Iterator[None]:
        earlier, self._inside.active = getattr(self._inside, "active", False), True
        try:
            yield
        finally:
            self._inside.active = earlier

    def _guarded(self, kernel: str, proceed: Callable[..., Any]) -> Callable[..., Any]:
        watcher, inside = self._watcher, self._inside

        def guarded(keys: Any, *args: Any, **kwargs: Any) -> Any:
            with private.without_torch_function():
                if getattr(inside, "active", False):
                    return proceed(keys, *args, **kwargs)
                inside.active = True
                try:
                    with watcher.process.shield:
                        if watcher.active and self._applies(args[0]):
                            args = self._clamp(kernel, args)
                    return proceed(keys, *args, **kwargs)
                finally:
                    inside.active = False

        return guarded

    def _applies(self, table: Tensor) -> bool:
        if type(table) not in values.PLAIN or table.device.type not in self._devices:
            return False
        in_backward = private.backward_task() >= 0 and not torch.is_grad_enabled()
        return not in_backward and not self._watcher.local.recorder.stands_aside()

    def _clamp(self, kernel: str, args: tuple[Any, ...]) -> tuple[Any, ...]:
        arguments = list(args)
        for lookup in lookups.of_kernel(kernel, args):
            if not lookup.size:
                continue
            index = _without_broadcast(lookup.index)
            safe = index.clamp(lookup.lowest, lookup.size - 1)
            if lookup.ignore_index is not None:
                safe = torch.where(index == lookup.ignore_index, index, safe)
            self._note(kernel, lookup, index - safe)
            safe = safe.expand(lookup.index.shape)
            if lookup.part is None:
                arguments[lookup.argument] = safe
            else:
                arguments[lookup.argument] = list(arguments[lookup.argument])
                arguments[lookup.argument][lookup.part] = safe
        return tuple(arguments)

    def _note(self, kernel: str, lookup: Lookup, moved: Tensor) -> None:
        if len(self.pending) >= _PRUNE_AT:
            self.pending = self._tripped()[:1]
        below, above = torch.aminmax(moved.long())
        site, step = sites.user_site(sys._getframe()), self._watcher.step
        self.pending.append(
            Clamp(below, above, kernel, lookup.use, lookup.lowest, lookup.size, site, step)
        )

    def flags(self) -> list[Tensor]:
        """One value per device, true if any index was moved. Nothing waits for the device."""
        by_device: dict[torch.device, list[Tensor]] = {}
        for clamp in self.pending:
            by_device.setdefault(clamp.below.device, []).extend(clamp[:2])
        return [torch.stack(moves).any().float() for moves in by_device.values()]

    def _tripped(self) -> list[Clamp]:
        pending, self.pending = self.pending, []
        moves = values.read([move for clamp in pending for move in clamp[:2]], together=True)
        return [clamp for n, clamp in enumerate(pending) if moves[2 * n] or moves[2 * n + 1]]

    def settle(self, *, raising: bool = True) -> None:
        """Wait for the device, and raise what its kernel would have asserted."""
        watcher, message = self._watcher, None
        if not self.pending:
            return
        with watcher.process.shield, watcher.aside():
            if tripped := self._tripped():
                clamp = tripped[0]
                above = int(clamp.above)
                value = clamp.size - 1 + above if above else clamp.lowest + int(clamp.below)
                message = f"index {value} is out of range for size {clamp.size} in {clamp.kernel}"
                self._report(clamp, value, raising)
        if message and raising:
            raise IndexError(f"{message} (held back from the device by firstfault)")

    def _report(self, clamp: Clamp, value: int, raising: bool) -> None:
        from firstfault.frameworks.torch.index_diagnosis import diagnose_clamped
        from firstfault.rules.index import judge_index

        place = (clamp.site, clamp.kernel)
        self._trips[place] += 1
        if place in self._finding_at and not is_sampled(self._trips[place], _FREE_DIAGNOSES):
            self._watcher.verdicts.recurred(self._finding_at[place])  # The program catches it.
            return
        found = diagnose_clamped(self._watcher, clamp.step)
        unreplayed = BadIndex(
            step=clamp.step,
            op=clamp.kernel,
            use=clamp.use,
            value=value,
            size=clamp.size,
            location=sites.location_of(clamp.site),
            reproduced=False,
        )
        finding = found.finding if found else judge_index(unreplayed)
        self.pending, self._finding_at[place] = [], finding.id
        then = "IndexError was raised before any update" if raising else "the program then ended"
        self._watcher.verdicts.publish(finding, f"The index never reached the kernel; {then}.")


def _without_broadcast(index: Tensor) -> Tensor:
    """An expanded index is small in memory, and a clamp of all of it would not be."""
    for dim, stride in enumerate(index.stride()):
        if stride == 0:
            index = index.narrow(dim, 0, 1)
    return index
