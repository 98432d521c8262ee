"""Tape a call whose inside is not taped: a module, a custom or compiled function, or clipping.

These are called by the wrappers in `hooks`, so the program's own frame is two up.
"""

from __future__ import annotations

import functools
import inspect
import sys
import threading
from collections.abc import Callable, Sequence
from contextlib import suppress
from types import FrameType
from typing import Any
from weakref import ref as weak

import torch
from torch import Tensor, nn

from firstfault.frameworks.torch import private, randomness, routines, values
from firstfault.frameworks.torch.encoding import Ref
from firstfault.frameworks.torch.functions import Function, Kind
from firstfault.frameworks.torch.module_habits import Audit, Habits
from firstfault.frameworks.torch.private import (
    function_modes,
    next_sequence_number,
    pop_function_mode,
    push_function_mode,
)
from firstfault.frameworks.torch.recorder import Recorder, parameters_of
from firstfault.frameworks.torch.tape import Call
from firstfault.watched import sites

__tracebackhide__ = True  # For pytest.

_MODULE = Kind.MODULE
FORWARD = Function("forward", _MODULE)
_getframe = sys._getframe


def tape_module(recorder: Recorder, callee: Callable[..., Any], args: Any, kwargs: Any) -> Any:
    """`tape_call` for `Module.__call__`, with a short way for a routine call."""
    encoded = mode = None
    try:
        frame, module = _getframe(2), args[0]
        routine = recorder.routines.get((id(frame.f_code), frame.f_lasti, id(module)))
        if routine and routine.training is getattr(module, "training", None) and function_modes():
            mode = pop_function_mode()
            if mode is recorder and (
                encoded := routine.sketch(recorder.tape.known, frame, args[1:], kwargs)
            ):
                random = routine.draws and routine.random_state()
                if routine.is_model:
                    recorder.model_calls += 1
                    if recorder.batch_shape is None:
                        _note_batch(recorder, routines.inputs_of(encoded))
                else:
                    encoded.insert(1, module)  # It may be dropped before the step ends.
    except Exception as error:
        routine = None
        recorder.process.fail(error)
    if not (routine and encoded):
        if mode is not None:
            push_function_mode(mode)
        return tape_call(recorder, callee, FORWARD, args, kwargs, 3)
    recorder.depth = 1
    try:
        recorder.uncounted += 1
        first_node = next_sequence_number()
        result = routine.relay(callee, args, kwargs)
    except Exception as error:
        with recorder.process.shield:
            recorder.note_failure(routine.spell_out(encoded, random, (), first_node), error)
        raise
    finally:
        recorder.depth = 0
        if recorder.has_mode:
            push_function_mode(recorder)
    try:
        tape = recorder.tape
        if type(result) is Tensor:
            made: Any = weak(result)
            tape.known[id(made)] = made
        else:
            made = tape.know(values.tensors_in(result))
        tape.entries.append((routine, encoded, random, made, first_node, next_sequence_number()))
    except Exception as error:
        recorder.process.fail(error)
    return result


def tape_call(
    recorder: Recorder,
    callee: Callable[..., Any],
    function: Function,
    args: Any,
    kwargs: Any,
    frames_up: int = 2,
) -> Any:
    """For a module, `args[0]` is the module."""
    watcher, tape = recorder.watcher, recorder.tape
    call = audit = relay = None
    place = recorder.enter()
    try:
        try:
            site, relay = sites.caller(_getframe(frames_up))
            if not watcher.active or private.backward_task() >= 0:
                pass
            elif private.is_capturing(recorder.own_dispatch_modes):
                recorder.go_blind()
            else:
                module = args[0] if function.kind is _MODULE else None
                watcher.before_model_call(recorder, site, module)
                call = tape.capture(callee, function, site, args, kwargs)
                tape.append(call)
                if module is None:
                    call.random = randomness.save_for(None)
                    if function.is_compiled:
                        _before_compiled(recorder, callee, args)
                else:
                    habits = watcher.habits.get(module) or watcher.habits.put(
                        module, Habits(module)
                    )
                    audit = _before_module(recorder, call, module, habits)
                    if call.grad and function is FORWARD and not audit:
                        _learn(recorder, _getframe(frames_up), call, module, habits)
                call.first_node = next_sequence_number()
        except Exception as error:
            recorder.process.fail(error)
        try:
            if recorder.tracer and function.kind is _MODULE:
                result = recorder.tracer.call_module(callee, args, kwargs)
            elif recorder.observer is not None and call and relay:
                run = functools.partial(relay, callee, args, kwargs)
                result = recorder.observer.outermost(call, run, args, kwargs)
            else:
                result = relay(callee, args, kwargs) if relay else callee(*args, **kwargs)
        except Exception as error:
            if call:
                with recorder.process.shield:
                    _end_audit(recorder, call, audit)
                    recorder.note_failure(call, error)
            raise
        if call is None:
            return result
        try:
            call.end_node = next_sequence_number()
            outputs = (result,) if type(result) is Tensor else values.tensors_in(result)
            tape.produced(call, outputs)
            if audit:
                _end_audit(recorder, call, audit)
            if not call.grad:
                watcher.suspicions.probe(recorder, call, outputs)
        except Exception as error:
            recorder.process.fail(error)
    finally:
        recorder.leave(place)
    if not recorder.has_mode and call.grad and watcher.active:
        with recorder.process.shield:
            if not threading.current_thread().daemon:
                watcher.adopt_thread(recorder)
    if watcher.guard.pending:
        watcher.guard.settle_if_full()
    return result


def _learn(
    recorder: Recorder, frame: FrameType, call: Call, module: nn.Module, habits: Habits
) -> None:
    watcher, known = recorder.watcher, recorder.routines
    key = routines.key_of(frame, module)
    if earlier := known.get(key):
        if earlier.left and earlier.training is call.training:
            return
        habits.calls += earlier.granted - earlier.left
        earlier.granted = earlier.left = 0
    if (
        habits.attributes
        or habits.writes_inputs
        or (habits.buffers and call.training)
        or watcher.audit.wants_calls
        or recorder.observer
        or watcher.deep
        or watcher.peers
    ):
        return
    # Few at first, so that a loop which soon runs out of memory leaves enough samples.
    repeats = min(routines.LONGEST_RUN, habits.calls // 4, habits.next_audit - habits.calls - 1)
    if routine := routines.learn(known, frame, module, call, watcher.process.pulse.cells, repeats):
        routine.module = weak(module, functools.partial(known.pop, key))  # Its id may recur.
        routine.first.args = call.args[:1] if habits.has_parameters else ()
        routine.is_model, routine.generators = habits.has_parameters, habits.generators


def _note_batch(recorder: Recorder, inputs: Sequence[Ref]) -> None:
    first = inputs[0]() if inputs else None
    if type(first) is Tensor and not first.is_nested and not private.is_jit_tracing():
        recorder.batch_shape = tuple(first.shape)


def _before_module(
    recorder: Recorder, call: Call, module: nn.Module, habits: Habits
) -> Audit | None:
    habits.calls += 1
    call.training = getattr(module, "training", None)
    if not habits.has_parameters:  # Often a loss that is built, called and dropped in one line.
        call.args[0] = module
    elif call.grad:
        recorder.model_calls += 1
        if recorder.watcher.peers:
            recorder.watcher.peers.replicas.on_model_call(call)
        if recorder.batch_shape is None:
            _note_batch(recorder, call.inputs)
    auditor = recorder.watcher.audit
    if habits.has_parameters and (
        auditor.wants_calls or (call.site, call.grad, call.training) not in habits.contexts
    ):
        auditor.on_model_call(recorder, call, module, habits)
    audit = None
    if habits.calls >= habits.next_audit or habits.writes_inputs:
        with private.without_torch_function():
            audit = _guard_inputs_and_audit(recorder, call, module, habits)
    if habits.may_draw:
        call.random = randomness.save_for(None) + randomness.save(habits.generators)
    if habits.attributes and not audit:
        call.state = recorder.tape.capture_state(habits.changing_state())
    if habits.buffers and call.training:
        _copy_buffers(recorder, habits)
    return audit


def _copy_buffers(recorder: Recorder, habits: Habits) -> None:
    if id(habits) not in recorder.trained:
        recorder.trained[id(habits)] = habits
        with private.without_torch_function():
            recorder.clean_buffers += habits.copy_buffers()


def _before_compiled(recorder: Recorder, compiled: Any, args: Any) -> None:
    """Its module calls are compiled away, so look at the modules that it names."""
    function, known = inspect.unwrap(compiled), recorder.watcher.habits
    named: list[Any] = [*args, getattr(function, "__self__", None)]
    if code := getattr(function, "__code__", None):
        named += map(function.__globals__.get, code.co_names)
        with suppress(ValueError):  # An empty cell.
            named += [cell.cell_contents for cell in function.__closure__ or ()]
    for module in (m for m in named if issubclass(type(m), nn.Module) and m.training):
        habits = known.get(module) or known.put(module, Habits(module))
        if not habits.calls:
            habits.calls = 1
            with private.without_torch_function():
                habits.begin_audit(module, [])
        if habits.buffers:
            _copy_buffers(recorder, habits)


def _guard_inputs_and_audit(
    recorder: Recorder, call: Call, module: nn.Module, habits: Habits
) -> Audit | None:
    inputs = [alive for ref in call.inputs if (alive := ref()) is not None]
    if habits.writes_inputs or habits.calls == 1:
        for tensor in inputs:
            if values.is_dense(tensor):
                recorder.tape.before_write(recorder.tape.base_of(tensor), tensor.numel())
    return habits.begin_audit(module, inputs) if habits.calls >= habits.next_audit else None


def _end_audit(recorder: Recorder, call: Call, audit: Audit | None) -> None:
    if audit:
        habits = audit.habits
        with private.without_torch_function():
            call.state = recorder.tape.capture_state(habits.end_audit(audit))
        used = [pair for pair in audit.host_random if any(pair[0] is g for g in habits.generators)]
        call.random = [*call.random, *used]
        if habits.needs != audit.needs:
            recorder.watcher.break_routines()


def tape_gradient_edit(
    recorder: Recorder, callee: Any, function: Function, args: Any, kwargs: Any, seen: Any = None
) -> Any:
    """Clipping or clearing. `seen` stands for `args[0]`, which the call may use up."""
    site = relay = result = failure = None
    place = recorder.enter()
    try:
        # Otherwise there is no gradient of this step to clear.
        if recorder.last_backward or function.name != "zero_grad":
            with recorder.process.shield:
                site, relay = sites.caller(sys._getframe(2))
        elif recorder.watcher.audit.is_due:
            with recorder.process.shield:
                recorder.watcher.audit.last_clearing = sites.user_site(sys._getframe(2))
        result = relay(callee, args, kwargs) if relay else callee(*args, **kwargs)
        return result
    except Exception as error:
        failure = error
        raise
    finally:
        if relay and recorder.watcher.active:
            with recorder.process.shield:
                first = args[0] if seen is None else seen
                if isinstance(first, torch.optim.Optimizer):
                    callee, first = _clear, parameters_of(first)
                if not recorder.stands_aside():
                    call = recorder.tape.capture(callee, function, site, (first, *args[1:]), kwargs)
                    recorder.tape.complete(call, values.tensors_in(result))
                    if failure:
                        recorder.note_failure(call, failure)
        failure = None  # It refers to this frame.
        recorder.leave(place)


def _clear(parameters: list[Tensor], *args: Any, **kwargs: Any) -> None:
    for parameter in parameters:
        parameter.grad = None
