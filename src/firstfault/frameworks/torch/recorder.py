"""Tape one thread's outermost calls.

A call is a module, a custom or compiled function, or a loose operation between those. Loose
operations arrive through a torch function mode, which is off inside any other call.
"""

from __future__ import annotations

import sys
import threading
import weakref
from collections import deque
from collections.abc import Callable
from types import FrameType
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn
from torch.compiler import is_compiling
from torch.overrides import TorchFunctionMode

from firstfault.frameworks.torch import private, randomness, values
from firstfault.frameworks.torch.encoding import Ref
from firstfault.frameworks.torch.functions import Function, Kind, classify
from firstfault.frameworks.torch.module_habits import Audit, Habits
from firstfault.frameworks.torch.tape import Call, Tape
from firstfault.observations.common import Shape
from firstfault.watch import sites

if TYPE_CHECKING:
    from firstfault.frameworks.torch.tracer import Tracer
    from firstfault.frameworks.torch.watcher import Watcher

__tracebackhide__ = True  # For pytest.

_HANDLER_CODE = torch.overrides.handle_torch_function.__code__
_RECENT_LOSSES = 128
_IGNORED, _PURE, _READ, _WRITE = Kind.IGNORED, Kind.PURE, Kind.READ, Kind.WRITE


def caller_of_mode(frame: FrameType) -> FrameType:
    """From the frame that called a mode, the one that called the torch function."""
    if frame.f_code is _HANDLER_CODE and frame.f_back and frame.f_back.f_back:
        return frame.f_back.f_back
    return frame


class Recorder(TorchFunctionMode):
    def __init__(self, watcher: Watcher) -> None:
        self.watcher = watcher
        self.tape = Tape()
        self.depth = 0
        self.has_mode = False
        self.tracer: Tracer | None = None
        self.own_dispatch_modes = 0
        self.failed: Call | None = None
        self.last_backward: Call | None = None  # Since the last update.
        self.losses: deque[tuple[Tensor, Ref]] = deque(maxlen=_RECENT_LOSSES)
        self.loss_was_scaled = False
        self.trained: dict[int, Habits] = {}
        self.batch_shape: Shape | None = None
        self.model_calls = 0
        self.update: Any = None  # The optimizer step that this thread is in.
        self._shield = watcher.process.shield

    def start(self) -> None:
        if not self.has_mode:
            self.has_mode = True
            private.insert_function_mode(self, private.place_under_users_modes())

    def stop(self) -> None:
        self.has_mode = False
        private.lift_function_mode(self)

    def enter(self) -> int:
        self.depth += 1
        return private.lift_function_mode(self)

    def leave(self, place: int) -> None:
        self.depth -= 1
        if self.has_mode:
            private.insert_function_mode(self, place)

    def end_step(self) -> None:
        self.tape.end_step()
        self.losses.clear()
        self.trained = {}
        self.last_backward = self.batch_shape = None
        self.model_calls = 0

    def forget(self) -> None:
        """Drop every reference to the program's tensors."""
        self.end_step()
        self.tape, self.failed = Tape(), None

    def stands_aside(self) -> bool:
        """Whether the program is capturing or transforming its code, not just running it."""
        return bool(
            is_compiling()
            or private.is_jit_tracing()
            or private.in_functorch_transform()
            or private.dispatch_modes() > self.own_dispatch_modes
            or (private.cuda_in_use() and torch.cuda.is_current_stream_capturing())
        )

    def __torch_function__(
        self, func: Any, types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        if is_compiling():
            return func(*args, **kwargs)
        call = relay = None
        with self._shield:
            function = classify(func)
            frame = caller_of_mode(sys._getframe(1))
            relay = sites.relay_for(frame)
            if function.kind is not _IGNORED and not self.depth and self.watcher.active:
                call = self._before_operation(func, function, types, args, kwargs, frame)
        if call is None:
            return relay(func, args, kwargs) if relay else func(*args, **kwargs)
        assert relay
        if call.function.kind is _READ:
            self.watcher.before_read()
        self.depth += 1
        try:
            result = relay(func, args, kwargs)
        except Exception as error:
            self._note_failure(call, error)
            raise
        finally:
            self.depth -= 1
        with self._shield:
            self._after_operation(call, args, result, frame)
        return result

    def _before_operation(
        self, func: Any, function: Function, types: Any, args: Any, kwargs: Any, frame: FrameType
    ) -> Call | None:
        if self.stands_aside() or (types and not all(issubclass(t, Tensor) for t in types)):
            self.tape.blind = True
            return None
        watcher, kind = self.watcher, function.kind
        call = Call(func, function, sites.user_site(frame))
        watcher.process.mark(call.site)
        if kind is _READ:
            return call
        if kind is Kind.FROM_HOST:
            if not any(isinstance(arg, Tensor) for arg in args[function.name == "new_tensor" :]):
                return call
            call.function = function._replace(kind=_PURE)
        if watcher.manual.in_progress and kind is _PURE and call.grad:
            watcher.manual.before_forward(self, args)
        targets = _written(function, args, kwargs) if kwargs or kind is not _PURE else None
        if targets:
            if not self._before_write(call, targets, args, kwargs):
                return None
        else:
            self.tape.capture(call, args, kwargs)
        if function.random:
            own = kwargs.get("generator")
            call.random = randomness.save([own] if own else randomness.framework_generators())
        if kind is Kind.BACKWARD:
            self._before_backward(call, args)
        return call

    def _before_write(self, call: Call, targets: list[Tensor], args: Any, kwargs: Any) -> bool:
        """Writes to parameters are never taped: a replay must not repeat them."""
        tape, changes_values = self.tape, call.function.kind is not Kind.DECORATE
        with private.without_torch_function():
            bases = [tape.base_of(target) for target in targets]
            if changes_values and any(base.requires_grad and _is_leaf(base) for base in bases):
                self.watcher.before_parameter_write(
                    self, call, bases, values.tensors_in([*args[1:], *kwargs.values()])
                )
                return False
            tape.capture(call, args, kwargs)
            call.writes = [weakref.ref(tensor) for tensor in (*targets, *bases)]
            if changes_values:
                for target, base in zip(targets, bases, strict=True):
                    if values.dense(base) is base:
                        tape.before_write(
                            base, 0 if call.function.name == "index_put" else target.numel()
                        )
        return True

    def _before_backward(self, call: Call, args: Any) -> None:
        self.watcher.manual.finish(self)
        self.tape.append(call)  # Now, since an optimizer may step from a hook inside it.
        self.last_backward = call
        if self.watcher.verdicts.holding:
            self.watcher.verdicts.drop_tentative()
        if call.function.name == "backward" and not self.loss_was_scaled:
            self.note_losses(args[0])
        self.loss_was_scaled = False

    def note_losses(self, roots: Any) -> None:
        with private.without_torch_function():
            for root in values.tensors_in(roots):
                if values.floats(root) is root and root.numel() == 1:
                    scalar = root.detach()
                    self.losses.append(
                        (scalar.view(()) if root.dim() else scalar, weakref.ref(root))
                    )

    def _after_operation(self, call: Call, args: Any, result: Any, frame: FrameType) -> None:
        function, tape, watcher = call.function, self.tape, self.watcher
        kind = function.kind
        if kind is _READ:
            watcher.suspicions.after_read(self, args[0], result, frame)
            return
        outputs = [result] if type(result) is Tensor else values.tensors_in(result)
        if outputs:
            tape.produced(call, outputs)
        if kind is not Kind.BACKWARD and (outputs or call.writes or kind is Kind.SET_GRAD):
            tape.append(call)
        if kind is Kind.ALIAS and outputs:
            tape.aliases[id(call.outputs[0])] = (call.outputs[0], call.inputs[0])
        elif kind is Kind.TEST or function.decides or function.partial or function.is_loss:
            watcher.suspicions.after_operation(self, call, args, outputs, frame)

    def _note_failure(self, call: Call, error: BaseException) -> None:
        call.error_id = id(error)
        self.failed = call
        if not self.tape.calls or self.tape.calls[-1] is not call:
            self.tape.append(call)

    def outermost(
        self, callee: Callable[..., Any], function: Function, args: Any, kwargs: Any
    ) -> Any:
        """Tape a call whose inside is not taped. For a module, `args[0]` is the module."""
        call = audit = habits = None
        place = self.enter()
        try:
            with self._shield:
                if self.watcher.active and private.backward_task() < 0:
                    call, habits, audit = self._before_outermost(callee, function, args, kwargs)
            try:
                if self.tracer and function.kind is Kind.MODULE:
                    result = self.tracer.call_module(callee, args, kwargs)
                else:
                    result = sites.relay_for(sys._getframe(2))(callee, args, kwargs)
            except Exception as error:
                if call:
                    with self._shield:
                        self._end_audit(call, habits, audit)
                    self._note_failure(call, error)
                raise
            if call:
                with self._shield:
                    self._after_outermost(call, result, habits, audit)
        finally:
            self.leave(place)
        if call and not self.has_mode and call.grad and not threading.current_thread().daemon:
            self.watcher.adopt_thread(self)
        if call and function.kind is Kind.MODULE:
            self.watcher.after_model_call()
        return result

    def edit_gradients(
        self, callee: Any, function: Function, args: Any, kwargs: Any, seen: Any = None
    ) -> Any:
        """Tape clipping or clearing. `seen` stands for `args[0]`, which may be used up."""
        result = failure = None
        place = self.enter()
        try:
            result = sites.relay_for(sys._getframe(2))(callee, args, kwargs)
            return result
        except Exception as error:
            failure = error
            raise
        finally:
            with self._shield:
                if self.watcher.active and self.last_backward and not self.stands_aside():
                    call = Call(callee, function, sites.user_site(sys._getframe(2)))
                    first = args[0] if seen is None else seen
                    if isinstance(first, torch.optim.Optimizer):
                        call.callee, first = _clear, parameters_of(first)
                    self.tape.capture(call, (first, *args[1:]), kwargs)
                    self.tape.produced(call, values.tensors_in(result))
                    self.tape.append(call)
                    if failure:
                        self._note_failure(call, failure)
            self.leave(place)

    def _before_outermost(
        self, callee: Any, function: Function, args: Any, kwargs: Any
    ) -> tuple[Call | None, Habits | None, Audit | None]:
        watcher, tape = self.watcher, self.tape
        if self.stands_aside():
            tape.blind = True
            return None, None, None
        if watcher.manual.in_progress:
            watcher.manual.finish(self)
        call = Call(callee, function, sites.user_site(sys._getframe(3)))
        watcher.process.mark(call.site)
        tape.capture(call, args, kwargs)
        tape.append(call)
        watcher.before_model_call(args[0] if function.kind is Kind.MODULE else None)
        call.random = randomness.save(randomness.framework_generators())
        start = private.next_sequence_number()
        call.sequence = range(start, start + 1)
        if function.kind is not Kind.MODULE:
            return call, None, None
        with private.without_torch_function():
            return call, *self._before_module(call, args[0], args)

    def _before_module(
        self, call: Call, module: nn.Module, args: Any
    ) -> tuple[Habits, Audit | None]:
        habits = self.watcher.habits.get(module) or self.watcher.habits.put(module, Habits(module))
        call.training = module.training
        if not habits.has_parameters:  # Often a loss that is built, called and dropped in one line.
            call.args = (module, *call.args[1:])
        elif call.grad:
            self.model_calls += 1
            if self.batch_shape is None and call.inputs and not call.inputs[0]().is_nested:  # type: ignore[union-attr]
                self.batch_shape = tuple(call.inputs[0]().shape)  # type: ignore[union-attr]
        audit = None
        if habits.audit_is_due() or habits.writes_inputs:
            inputs = [tensor for ref in call.inputs if (tensor := ref()) is not None]
            if habits.calls & (habits.calls - 1) == 0:
                audit = habits.begin_audit(module, inputs)
            for tensor in inputs if habits.writes_inputs or habits.calls == 1 else ():
                if values.dense(tensor) is tensor:
                    self.tape.before_write(self.tape.base_of(tensor), tensor.numel())
        if habits.generators:
            call.random = [*call.random, *randomness.save(habits.generators)]
        if habits.attributes and not audit:
            call.state = self.tape.capture_state(habits.changing_state())
        if habits.buffers and call.training:
            self.trained[id(habits)] = habits
        return habits, audit

    def _after_outermost(
        self, call: Call, result: Any, habits: Habits | None, audit: Audit | None
    ) -> None:
        outputs = [result] if type(result) is Tensor else values.tensors_in(result)
        if call.sequence:
            call.sequence = range(
                call.sequence.start, max(call.sequence.stop, private.next_sequence_number())
            )
        self.tape.produced(call, outputs)
        self._end_audit(call, habits, audit)
        if call.sequence and not call.grad:
            self.watcher.suspicions.probe(self, call, outputs)

    def _end_audit(self, call: Call, habits: Habits | None, audit: Audit | None) -> None:
        if habits and audit:
            with private.without_torch_function():
                call.state = self.tape.capture_state(habits.end_audit(audit))
            used = [
                pair for pair in audit.host_random if any(pair[0] is g for g in habits.generators)
            ]
            call.random = [*call.random, *used]


def parameters_of(optimizer: Any) -> list[Tensor]:
    return [parameter for group in optimizer.param_groups for parameter in group["params"]]


def _clear(parameters: list[Tensor], *args: Any, **kwargs: Any) -> None:
    for parameter in parameters:
        parameter.grad = None


def _written(function: Function, args: Any, kwargs: dict[str, Any]) -> list[Tensor] | None:
    if function.kind in (_WRITE, Kind.DECORATE, Kind.SET_DATA) or kwargs.get("inplace"):
        return values.tensors_in(args[0] if args else next(iter(kwargs.values()), None))
    return values.tensors_in(kwargs["out"]) if "out" in kwargs else None


def _is_leaf(tensor: Tensor) -> bool:
    return tensor.grad_fn is None  # Safe here: only a view can raise, and this is a base.
