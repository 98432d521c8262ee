"""One step as it was recorded. This is what a diagnosis is given."""

from __future__ import annotations

import copy
import weakref
from collections import deque
from collections.abc import Callable, Sequence
from typing import Any, ClassVar

import torch
from torch import Tensor

from firstfault.frameworks.torch.base import device, private, values
from firstfault.frameworks.torch.base.encoding import Ref
from firstfault.frameworks.torch.record.side_effects import BufferCopies, SideEffects
from firstfault.frameworks.torch.record.tape import Call, Tape
from firstfault.observations.common import Shape

_RECENT_LOSSES = 128  # Of one update; gradients are seldom accumulated over more.


class RecordedStep:
    """All since the last update. Its tape holds the two steps before as well."""

    number: int | None = None  # Of a copy; the live one is at the run's step.
    on_inputs: ClassVar[Callable[[Tensor], None] | None] = None  # While a fingerprint is due.

    def __init__(self) -> None:
        self.tape = Tape()
        self.losses: deque[tuple[Tensor, Ref]] = deque(maxlen=_RECENT_LOSSES)
        self.trained: dict[int, SideEffects] = {}  # Of the models with buffers to check.
        self.clean_buffers: BufferCopies = []
        self.last_backward: Call | None = None
        self.scaled = False  # A GradScaler has a part in the gradients.
        self.batch_shape: Shape | None = None
        self.model_calls = 0
        self.has_scores = False  # Losses without gradients, taken outside any module.
        self.is_accounted = False  # Its fault has been dealt with.

    def end(self) -> None:
        self.tape.end_step()
        self.losses.clear()
        if self.trained:
            self.trained, self.clean_buffers = {}, []
        self.scaled = self.is_accounted = self.has_scores = False
        self.last_backward = self.batch_shape = None
        self.model_calls = 0

    def copy(self, number: int) -> RecordedStep:
        """Just before `end`: one that later steps leave alone."""
        kept = copy.copy(self)
        kept.number, kept.tape, kept.losses = number, self.tape.so_far(), self.losses.copy()
        return kept

    def account_for_fault(self) -> None:
        self.is_accounted = True

    def copy_buffers(self, effects: SideEffects) -> None:
        if id(effects) not in self.trained:
            self.trained[id(effects)] = effects
            with private.without_torch_function():
                self.clean_buffers += effects.copy_buffers()

    def note_batch(self, inputs: Sequence[Ref]) -> None:
        self._note_shape(inputs[0]() if inputs else None)

    def _note_shape(self, first: Any) -> None:
        if type(first) is Tensor and not first.is_nested and not torch.jit.is_tracing():
            self.batch_shape = tuple(first.shape)
            if RecordedStep.on_inputs:
                RecordedStep.on_inputs(first)

    def note_untaped_batch(self, args: Any, kwargs: Any) -> None:
        first = args[1] if len(args) > 1 else None
        if type(first) is not Tensor:
            first = next(iter(values.tensors_in([args[1:], kwargs])), None)
        self._note_shape(first)

    def note_losses(self, roots: Any) -> None:
        if type(roots) is tuple and len(roots) == 1:
            (roots,) = roots
        if (
            type(roots) is Tensor
            and not private.function_modes()
            and device.is_at_hand(roots)
            and not roots.dim()
            and roots.dtype is torch.float32
        ):
            self.losses.append(
                (roots.detach(), weakref.ref(roots))
            )  # The usual case, in fewer calls.
            return
        with private.without_torch_function():
            for root in values.tensors_in(roots):
                if root.numel() == 1 and values.floats(root) is root:
                    scalar = root.detach().view(()) if root.dim() else root.detach()
                    if not device.is_at_hand(root):  # A CUDA graph's next run takes its memory.
                        scalar = scalar.clone()
                    self.losses.append((scalar, weakref.ref(root)))
