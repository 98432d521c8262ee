"""One thread's tape, and the loose operations that go on it.

Loose operations are those between modules. They arrive through a torch function mode, which is off
inside any other taped call. This runs for every one of them, so the common case is kept flat.
"""

from __future__ import annotations

import sys
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager
from types import FrameType, FunctionType
from typing import TYPE_CHECKING, Any
from weakref import ref as weak

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling
from torch.overrides import TorchFunctionMode

from firstfault.frameworks.torch import private, randomness, routines, values
from firstfault.frameworks.torch.encoding import Ref
from firstfault.frameworks.torch.functions import KNOWN, Function, Kind, classify
from firstfault.frameworks.torch.module_habits import BufferCopies, Habits
from firstfault.frameworks.torch.private import (
    function_modes,
    insert_function_mode,
    lift_function_mode,
)
from firstfault.frameworks.torch.python_functions import HANDLER_CODE, caller_of_mode
from firstfault.frameworks.torch.routines import Routine
from firstfault.frameworks.torch.tape import Call, Tape
from firstfault.frameworks.torch.trace.reruns import Reruns
from firstfault.observations.common import Shape
from firstfault.watched import sites
from firstfault.watched.pulse import MODEL_CALLS

if TYPE_CHECKING:
    from firstfault.frameworks.torch.audit.observer import Observer
    from firstfault.frameworks.torch.tracer import Tracer
    from firstfault.frameworks.torch.watcher import Watcher

__tracebackhide__ = True  # For pytest.

_getframe = sys._getframe
_RECENT_LOSSES = 128
_OF_A_STEP = ("last_backward", "scaled", "batch_shape", "model_calls")
_PLAIN = (Tensor,)
_IGNORED, _PURE, _READ, _BACKWARD = Kind.IGNORED, Kind.PURE, Kind.READ, Kind.BACKWARD
_WRITES = (Kind.WRITE, Kind.DECORATE, Kind.SET_DATA)


class Recorder(TorchFunctionMode):
    def __init__(self, watcher: Watcher) -> None:
        self.watcher = watcher
        self.process = watcher.process
        self.tape = Tape()
        self.routines: dict[routines.Key, Routine] = {}
        self.depth = 0
        self.nesting = 0  # Of module calls, within an outermost one.
        self.has_mode = False
        self.tracer: Tracer | None = None
        self.observer: Observer | None = None
        self.own_dispatch_modes = 0
        self.failed: Call | None = None
        self.reruns = Reruns()
        self.update: Any = None  # The optimizer step that this thread is in.
        self.stepped_from: FrameType | None = None  # The frame that called that step.
        self.mode_place = -1  # Where the mode was, while that step runs.
        self.lowest_place = 0  # Above a remedy's mode, which may arrive while ours is off.
        self.loss_was_scaled = False
        self.uncounted = 0  # Routine module calls that the pulse has yet to be told of.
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
        try:
            return lift_function_mode(self)
        except Exception as error:
            self.process.fail(error)
            return -1

    def leave(self, place: int) -> None:
        self.depth -= 1
        try:
            if self.has_mode:
                lowest = self.lowest_place
                insert_function_mode(self, lowest if 0 <= place < lowest else place)
        except Exception as error:
            self.process.fail(error)

    def end_step(self) -> None:
        self.tape.end_step()
        self.losses.clear()
        if self.trained:
            self.trained, self.clean_buffers = {}, []
        self.scaled = False
        self.last_backward = self.batch_shape = None
        self.model_calls = 0

    def step_so_far(self) -> dict[str, Any]:
        """Just before `end_step`: what `back_at` needs to return to this step."""
        step = {name: getattr(self, name) for name in _OF_A_STEP}
        step |= {"trained": dict(self.trained), "clean_buffers": list(self.clean_buffers)}
        return step | {"tape": self.tape.so_far(), "losses": self.losses.copy()}

    @contextmanager
    def back_at(self, step: dict[str, Any]) -> Iterator[None]:
        now = {name: getattr(self, name) for name in step}
        for name, value in step.items():
            setattr(self, name, value)
        try:
            yield
        finally:
            for name, value in now.items():
                setattr(self, name, value)

    def forget(self) -> None:
        """Drop every reference to the program's tensors."""
        self.end_step()
        self.tape, self.failed = Tape(), None
        self.reruns.forget_audited()
        self.routines.clear()

    def stands_aside(self) -> bool:
        return private.is_capturing(self.own_dispatch_modes)

    def go_blind(self) -> None:
        self.tape.blind = True
        self.routines.clear()

    def note_failure(self, call: Call, error: BaseException) -> None:
        call.error_id = id(error)
        self.failed = call
        if not self.tape.calls or self.tape.calls[-1] is not call:
            self.tape.calls.append(call)

    def note_losses(self, roots: Any) -> None:
        if (
            type(roots) is Tensor
            and not function_modes()
            and roots.is_cpu
            and not roots.dim()
            and roots.dtype is torch.float32
        ):
            self.losses.append((roots.detach(), weak(roots)))  # The usual case, in fewer calls.
            return
        with private.without_torch_function():
            for root in values.tensors_in(roots):
                if root.numel() == 1 and values.floats(root) is root:
                    scalar = root.detach().view(()) if root.dim() else root.detach()
                    self.losses.append((scalar, weak(root)))

    def __torch_function__(
        self,
        func: Any,
        types: Any,
        args: Any = (),
        kwargs: dict[str, Any] | None = None,
        frame: Any = None,  # Of the caller, if the short cut knows it.
    ) -> Any:
        if kwargs is None:
            kwargs = {}
        if is_dynamo_compiling():
            return func(*args, **kwargs)
        try:
            if frame is None:
                frame = _getframe(1)
            routine = self.routines.get((id(frame.f_code), frame.f_lasti, id(func)))
            if routine is None or self.depth:
                encoded = None
            elif encoded := routine.sketch(self.tape.known, frame, args, kwargs):
                random = routine.draws and routine.random_state()
        except Exception as error:
            routine = encoded = None
            self.process.fail(error)
        if not (routine and encoded):
            return self._record(func, types, args, kwargs, frame, routine)
        self.depth = 1
        try:
            result = routine.relay(func, args, kwargs)
        except Exception as error:
            with self.process.shield:
                self.note_failure(routine.spell_out(encoded, random), error)
            raise
        finally:
            self.depth = 0
        try:
            if type(result) is Tensor and (not routine.is_examined or result.requires_grad):
                tape, ref = self.tape, weak(result)
                tape.known[id(ref)] = ref
                tape.entries.append((routine, encoded, random, ref))
            else:
                self._after(routine.spell_out(encoded, random), args, result, frame)
        except Exception as error:
            self.process.fail(error)
        return result

    @private.never_compiled
    def _record(
        self, func: Any, types: Any, args: Any, kwargs: Any, frame: Any, routine: Routine | None
    ) -> Any:
        call = relay = None
        try:
            function = KNOWN.get(func) or classify(func)
            kind = function.kind
            if kind is not _IGNORED or type(func) is FunctionType:
                caller = caller_of_mode(frame) if frame.f_code is HANDLER_CODE else frame
                site, relay = sites.caller(caller)
                if kind is not _IGNORED and not self.depth and self.watcher.active:
                    call = self._before(func, function, site, types, args, kwargs)
                    if (
                        kind is _PURE
                        and call
                        and caller is frame
                        and not (routine and routine.left)
                    ):
                        self._learn(frame, call)
        except Exception as error:
            call = None
            self.process.fail(error)
        if relay is None:
            return func(*args, **kwargs)
        if call is None:
            return relay(func, args, kwargs)
        if kind is _READ and (self.watcher.guard.pending or self.watcher.latch.unchecked):
            self.watcher.before_read(args[0])
        operation = None
        if self.observer is not None:
            with self.process.shield:
                operation = self.observer.begin(func, function, args, kwargs)
        self.depth += 1
        try:
            result = relay(func, args, kwargs)
        except Exception as error:
            with self.process.shield:
                self.note_failure(call, error)
            raise
        finally:
            self.depth -= 1
        try:
            self._after(call, args, result, caller)
            if operation and self.observer is not None:
                self.observer.loose(call, operation, args, kwargs, result)
        except Exception as error:
            self.process.fail(error)
        return result

    def _before(
        self,
        func: Any,
        function: Function,
        site: sites.Site | None,
        types: Any,
        args: Any,
        kwargs: Any,
    ) -> Call | None:
        if private.is_capturing(self.own_dispatch_modes) or (
            types and types != _PLAIN and _has_proxy(types)
        ):
            self.go_blind()
            return None
        self.process.mark(site)
        kind, may_write = function.kind, "out" in kwargs or kwargs.get("inplace")
        call: Call | None
        if (kind is _PURE or kind is _BACKWARD) and not (
            may_write or self.watcher.manual.in_progress
        ):
            call = self.tape.capture(func, function, site, args, kwargs)
        else:
            call = self._before_special(func, function, site, args, kwargs)
        if call and kind is _BACKWARD:
            self._before_backward(call, args)
        if call and function.random:
            call.random = randomness.save_for(kwargs.get("generator"))
        return call

    def _learn(self, frame: FrameType, call: Call) -> None:
        watcher, cells = self.watcher, self.process.pulse.cells
        if cells[MODEL_CALLS] and not (watcher.manual.in_progress or self.observer):
            routines.learn(self.routines, frame, call.callee, call, cells, routines.LONGEST_RUN)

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
        return self.tape.capture(func, function, site, args, kwargs)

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
            call.writes = [weak(tensor) for tensor in (*targets, *bases)]
            for target, base in zip(targets, bases, strict=True):
                if changes_values and values.is_dense(base):
                    tape.before_write(
                        base, 0 if call.function.name == "index_put" else target.numel()
                    )
        return call

    def _before_backward(self, call: Call, args: Any) -> None:
        self.tape.append(call)  # Now, since an optimizer may step from a hook inside it.
        self.last_backward = call
        watcher = self.watcher
        if call.function.name == "backward":
            if watcher.peers:
                watcher.peers.collectives.before_backward(call.site)
            if not self.loss_was_scaled:
                self.note_losses(args[0])
        self.loss_was_scaled = False
        watcher.verdicts.drop_tentative()
        watcher.audit.before_backward(self, call, args[0])

    def _after(self, call: Call, args: Any, result: Any, frame: FrameType) -> None:
        function, tape, suspicions = call.function, self.tape, self.watcher.suspicions
        kind = function.kind
        if kind is _READ:
            suspicions.after_read(self, args[0], result, frame)
            return
        outputs = [] if result is None else values.tensors_in(result)
        if kind is _BACKWARD:
            if outputs:
                tape.produced(call, outputs)
            self.watcher.audit.after_backward(call)
        elif outputs or call.writes or kind is Kind.SET_GRAD:
            tape.complete(call, outputs)
        if outputs and kind is Kind.ALIAS:
            tape.aliases[id(call.outputs[0])] = (call.outputs[0], call.inputs[0])
        elif outputs and function.examined and not (function.is_loss and outputs[0].requires_grad):
            suspicions.after_operation(self, call, args, outputs[0], frame)


def parameters_of(optimizer: Any) -> list[Tensor]:
    return [parameter for group in optimizer.param_groups for parameter in group["params"]]


def _has_proxy(types: Any) -> bool:
    return not all(issubclass(kind, Tensor) for kind in types)


def _is_forward(args: Any) -> bool:
    with private.without_torch_function():
        return torch.is_grad_enabled() and any(t.requires_grad for t in values.tensors_in(args))
