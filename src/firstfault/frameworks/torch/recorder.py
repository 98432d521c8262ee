"""One thread's tape, and the loose operations that go on it.

Loose operations are those between modules. They arrive through a torch function mode, which is off
inside any other taped call. This runs for every one of them, so the common case is kept flat.
"""

from __future__ import annotations

import sys
import weakref
from collections import deque
from types import FrameType, FunctionType
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling
from torch.overrides import TorchFunctionMode

from firstfault.frameworks.torch import private, randomness, values
from firstfault.frameworks.torch.encoding import Ref
from firstfault.frameworks.torch.functions import KNOWN, Function, Kind, classify
from firstfault.frameworks.torch.module_habits import BufferCopies, Habits
from firstfault.frameworks.torch.private import insert_function_mode, lift_function_mode
from firstfault.frameworks.torch.tape import Call, Tape
from firstfault.observations.common import Shape
from firstfault.watched import sites

if TYPE_CHECKING:
    from firstfault.frameworks.torch.audit.observer import Observer
    from firstfault.frameworks.torch.tracer import Tracer
    from firstfault.frameworks.torch.watcher import Watcher

__tracebackhide__ = True  # For pytest.

_HANDLER_CODE = torch.overrides.handle_torch_function.__code__
_RECENT_LOSSES = 128
_PLAIN = (Tensor,)
_IGNORED, _PURE, _READ, _BACKWARD = Kind.IGNORED, Kind.PURE, Kind.READ, Kind.BACKWARD
_WRITES = (Kind.WRITE, Kind.DECORATE, Kind.SET_DATA)


def caller_of_mode(frame: FrameType) -> FrameType:
    """From the frame that called a mode, the one that called the torch function."""
    if frame.f_code is _HANDLER_CODE and frame.f_back:
        return frame.f_back.f_back or frame
    return frame


class Recorder(TorchFunctionMode):
    def __init__(self, watcher: Watcher) -> None:
        self.watcher = watcher
        self.process = watcher.process
        self.tape = Tape()
        self.depth = 0
        self.has_mode = False
        self.tracer: Tracer | None = None
        self.observer: Observer | None = None
        self.own_dispatch_modes = 0
        self.failed: Call | None = None
        self.update: Any = None  # The optimizer step that this thread is in.
        self.mode_place = -1  # Where the mode was, while that step runs.
        self.lowest_place = 0  # Above a remedy's mode, which may arrive while ours is off.
        self.loss_was_scaled = False
        # The rest describes the step since the last update.
        self.last_backward: Call | None = None
        self.losses: deque[tuple[Tensor, Ref]] = deque(maxlen=_RECENT_LOSSES)
        self.trained: dict[int, Habits] = {}  # Of the models with buffers to check.
        self.clean_buffers: BufferCopies = []
        self.scaled = False  # A GradScaler has a part in the gradients.
        self.batch_shape: Shape | None = None
        self.model_calls = 0

    def start(self) -> None:
        if not self.has_mode:
            self.has_mode = True
            insert_function_mode(self, private.place_under_users_modes())

    def stop(self) -> None:
        self.has_mode = False
        lift_function_mode(self)

    def enter(self) -> int:
        self.depth += 1
        return lift_function_mode(self)

    def leave(self, place: int) -> None:
        self.depth -= 1
        if self.has_mode:
            insert_function_mode(self, place if place < 0 else max(place, self.lowest_place))

    def end_step(self) -> None:
        self.tape.end_step()
        self.losses.clear()
        self.trained, self.clean_buffers, self.scaled = {}, [], False
        self.last_backward = self.batch_shape = None
        self.model_calls = 0

    def forget(self) -> None:
        """Drop every reference to the program's tensors."""
        self.end_step()
        self.tape, self.failed = Tape(), None

    def stands_aside(self) -> bool:
        return private.is_capturing(self.own_dispatch_modes)

    def note_failure(self, call: Call, error: BaseException) -> None:
        call.error_id = id(error)
        self.failed = call
        if not self.tape.calls or self.tape.calls[-1] is not call:
            self.tape.calls.append(call)

    def note_losses(self, roots: Any) -> None:
        with private.without_torch_function():
            for root in [roots] if type(roots) is Tensor else values.tensors_in(roots):
                if root.numel() == 1 and values.floats(root) is root:
                    scalar = root.detach().view(()) if root.dim() else root.detach()
                    self.losses.append((scalar, weakref.ref(root)))

    def __torch_function__(
        self, func: Any, types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        if kwargs is None:
            kwargs = {}
        if is_dynamo_compiling():
            return func(*args, **kwargs)
        call = relay = None
        try:
            function = KNOWN.get(func) or classify(func)
            kind = function.kind
            if kind is not _IGNORED or type(func) is FunctionType:
                frame = sys._getframe(1)
                if frame.f_code is _HANDLER_CODE:
                    frame = caller_of_mode(frame)
                site, relay = sites.caller(frame)
                if kind is _IGNORED or self.depth or not self.watcher.active:
                    pass
                elif private.is_capturing(self.own_dispatch_modes) or (
                    types and types != _PLAIN and _has_proxy(types)
                ):
                    self.tape.blind = True
                else:
                    self.process.mark(site)
                    may_write = "out" in kwargs or "inplace" in kwargs
                    if kind is _PURE and not may_write and not self.watcher.manual.in_progress:
                        call = self.tape.capture(func, function, site, args, kwargs)
                    else:
                        call = self._before_special(func, function, site, args, kwargs)
                    if call and function.random:
                        call.random = randomness.save_for(kwargs.get("generator"))
        except Exception as error:
            self.process.fail(error)
        if relay is None:
            return func(*args, **kwargs)
        if call is None:
            return relay(func, args, kwargs)
        if kind is _READ and self.watcher.guard.pending:
            self.watcher.guard.settle()
        self.depth += 1
        try:
            result = relay(func, args, kwargs)
        except Exception as error:
            self.note_failure(call, error)
            raise
        finally:
            self.depth -= 1
        try:
            if kind is _PURE and type(result) is Tensor:
                self.tape.complete(call, (result,))
                if function.examined and not (function.is_loss and result.requires_grad):
                    self.watcher.suspicions.after_operation(self, call, args, result, frame)
            else:
                self._after_special(call, args, result, frame)
            if self.observer is not None:
                self.observer.loose(call, args, kwargs, result)
        except Exception as error:
            self.process.fail(error)
        return result

    def _before_special(
        self, func: Any, function: Function, site: sites.Site | None, args: Any, kwargs: Any
    ) -> Call | None:
        kind, manual = function.kind, self.watcher.manual
        if kind is Kind.FROM_HOST and any(
            isinstance(a, Tensor) for a in args[function.name == "new_tensor" :]
        ):
            function = function._replace(kind=_PURE)
        elif kind in (_READ, Kind.FROM_HOST):
            call = Call(func, function, site)
            call.may_not_replay = True
            return call
        if manual.in_progress and (kind is _BACKWARD or (kind is _PURE and _is_forward(args))):
            manual.finish(self)
        if kind in _WRITES or kwargs.get("inplace"):
            targets = values.tensors_in(args[0] if args else next(iter(kwargs.values()), None))
        else:
            targets = values.tensors_in(kwargs["out"]) if "out" in kwargs else []
        if targets:
            return self._before_write(Call(func, function, site), targets, args, kwargs)
        call = self.tape.capture(func, function, site, args, kwargs)
        if kind is _BACKWARD:
            self._before_backward(call, args)
        return call

    def _before_write(
        self, call: Call, targets: list[Tensor], args: Any, kwargs: Any
    ) -> Call | None:
        """Writes to parameters are never taped: a replay must not repeat them."""
        tape, changes_values = self.tape, call.function.kind is not Kind.DECORATE
        with private.without_torch_function():
            bases = [tape.base_of(target) for target in targets]
            if changes_values and any(map(values.is_trained_leaf, bases)):
                operands = values.tensors_in([*args[1:], *kwargs.values()])
                self.watcher.before_parameter_write(self, call, bases, operands)
                return None
            if not changes_values and isinstance(targets[0], torch.nn.Parameter):
                self.watcher.before_parameter_flag(call, targets[0], args, kwargs)
            call = tape.capture(call.callee, call.function, call.site, args, kwargs)
            call.writes = [weakref.ref(tensor) for tensor in (*targets, *bases)]
            for target, base in zip(targets, bases, strict=True):
                if changes_values and values.is_dense(base):
                    tape.before_write(
                        base, 0 if call.function.name == "index_put" else target.numel()
                    )
        return call

    def _before_backward(self, call: Call, args: Any) -> None:
        self.tape.append(call)  # Now, since an optimizer may step from a hook inside it.
        self.last_backward = call
        if self.watcher.peers and call.function.name == "backward":
            self.watcher.peers.collectives.before_backward(call.site)
        self.watcher.verdicts.drop_tentative()
        if call.function.name == "backward" and not self.loss_was_scaled:
            self.note_losses(args[0])
        self.loss_was_scaled = False
        self.watcher.audit.before_backward(self, call, args[0])

    def _after_special(self, call: Call, args: Any, result: Any, frame: FrameType) -> None:
        function, tape, suspicions = call.function, self.tape, self.watcher.suspicions
        kind = function.kind
        if kind is _READ:
            suspicions.after_read(self, args[0], result, frame)
            return
        outputs = [] if result is None else values.tensors_in(result)
        if kind is _BACKWARD:
            tape.produced(call, outputs)
            self.watcher.audit.after_backward(call)
        elif outputs or call.writes or kind is Kind.SET_GRAD:
            tape.complete(call, outputs)
        if outputs and kind is Kind.ALIAS:
            tape.aliases[id(call.outputs[0])] = (call.outputs[0], call.inputs[0])
        elif outputs and function.examined:
            suspicions.after_operation(self, call, args, outputs[0], frame)


def parameters_of(optimizer: Any) -> list[Tensor]:
    return [parameter for group in optimizer.param_groups for parameter in group["params"]]


def _has_proxy(types: Any) -> bool:
    return not all(issubclass(kind, Tensor) for kind in types)


def _is_forward(args: Any) -> bool:
    with private.without_torch_function():
        return torch.is_grad_enabled() and any(t.requires_grad for t in values.tensors_in(args))
