"""The patches that feed the tape and the tripwire.

Each wrapper first asks whether Dynamo is tracing it. If so it only calls through, and adds nothing
to the graph.
"""

from __future__ import annotations

import functools
import sys
import types
from collections.abc import Iterable, Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torch.compiler import is_dynamo_compiling

from firstfault.frameworks.torch import loaders, private
from firstfault.frameworks.torch.audit import hooks as audit_hooks
from firstfault.frameworks.torch.functions import Function, Kind
from firstfault.frameworks.torch.outermost import tape_call, tape_gradient_edit
from firstfault.frameworks.torch.patching import Callee, replacing
from firstfault.frameworks.torch.watcher import Watcher

__tracebackhide__ = True  # For pytest.

_MODULE = Function("forward", Kind.MODULE)


def install(watcher: Watcher) -> None:
    for patch in (
        _modules,
        _fused_inference,
        _functions,
        _compile,
        _optimizers,
        _scaler,
        _gradient_edits,
    ):
        patch(watcher)
    _parameters(watcher)
    loaders.install(watcher)
    audit_hooks.install(watcher)
    watcher.start()


def _modules(watcher: Watcher) -> None:
    call, local = nn.Module.__call__, watcher.local

    @replacing(nn.Module, "__call__")
    def call_module(*args: Any, **kwargs: Any) -> Any:
        if is_dynamo_compiling():
            return call(*args, **kwargs)
        recorder = local.recorder
        if not recorder.depth:
            return tape_call(recorder, call, _MODULE, args, kwargs)
        if recorder.tracer is not None:
            return recorder.tracer.call_module(call, args, kwargs)
        if recorder.observer is None:
            return call(*args, **kwargs)
        return recorder.observer.module(lambda: call(*args, **kwargs), args, kwargs)


def _fused_inference(watcher: Watcher) -> None:
    """These take a fused path, with other bits, only when no function mode is on."""
    for layer in (nn.MultiheadAttention, nn.TransformerEncoderLayer, nn.TransformerEncoder):
        layer.forward = _without_modes(watcher, layer.forward)  # type: ignore[method-assign]


def _without_modes(watcher: Watcher, original: Any) -> Any:
    compiling, tape, function, bind = is_dynamo_compiling, tape_call, _MODULE, functools.partial

    def forward(*args: Any, **kwargs: Any) -> Any:
        if compiling():
            return original(*args, **kwargs)
        recorder = watcher.local.recorder
        callee = recorder.tracer.unnamed(original, args[0]) if recorder.tracer else original
        if recorder.depth:
            if recorder.observer is None or args[0].training:
                return callee(*args, **kwargs)
            return recorder.observer.unseen(bind(callee, *args, **kwargs), "forward", args, kwargs)
        return tape(recorder, forward, function, args, kwargs)

    # TorchScript compiles the source of `__wrapped__`, but looks its names up in our globals.
    rehomed = types.FunctionType(
        forward.__code__, original.__globals__, closure=forward.__closure__
    )
    return functools.wraps(original)(rehomed)


def _functions(watcher: Watcher) -> None:
    method = vars(torch.autograd.Function)["apply"]
    apply = getattr(method, "__func__", method)  # From PyTorch 2.14 on, it is written in C.

    @functools.wraps(apply)
    def apply_function(cls: Any, /, *args: Any, **kwargs: Any) -> Any:
        if is_dynamo_compiling():
            return apply(cls, *args, **kwargs)
        recorder = watcher.local.recorder
        if recorder.tracer:
            recorder.tracer.name_next_node(cls.__name__)
        if recorder.depth:
            if recorder.observer is None:
                return apply(cls, *args, **kwargs)
            run = functools.partial(apply, cls, *args, **kwargs)
            return recorder.observer.custom_function(run, cls.__name__, args)
        return tape_call(recorder, cls.apply, Function(cls.__name__, Kind.OPAQUE), args, kwargs)

    torch.autograd.Function.apply = classmethod(apply_function)  # type: ignore[method-assign,assignment]


def _compile(watcher: Watcher) -> None:
    compile_ = torch.compile

    @replacing(torch, "compile")
    def compile_and_tape(*args: Any, **kwargs: Any) -> Any:
        compiled = compile_(*args, **kwargs)
        model = args[0] if args else kwargs.get("model")
        if is_dynamo_compiling() or model is None or compiled is model:
            return compiled
        watcher.after_compile()
        if not isinstance(compiled, types.FunctionType):
            return compiled  # A module, which is taped when it is called.
        function = Function(compiled.__name__, Kind.OPAQUE)

        @functools.wraps(compiled)
        def call_compiled(*args: Any, **kwargs: Any) -> Any:
            if is_dynamo_compiling():
                return compiled(*args, **kwargs)
            recorder = watcher.local.recorder
            if not recorder.depth:
                return tape_call(recorder, compiled, function, args, kwargs)
            if recorder.observer is None:
                return compiled(*args, **kwargs)
            run = functools.partial(compiled, *args, **kwargs)
            return recorder.observer.unseen(run, function.name, args, kwargs)

        return call_compiled


def _optimizers(watcher: Watcher) -> None:
    optimizer_class = torch.optim.Optimizer
    add_hooks, initialise = optimizer_class.profile_hook_step, optimizer_class.__init__

    # PyTorch passes each class's `step` through this. We go inside its hooks, so that we see the
    # gradients after the user's own pre-step hooks have dealt with them.
    @functools.wraps(add_hooks)
    def profile_hook_step(step: Callee) -> Callee:
        @functools.wraps(step)
        def checked_step(*args: Any, **kwargs: Any) -> Any:
            if is_dynamo_compiling():
                return step(*args, **kwargs)
            compiler = private.set_frame_compiler(None)  # Or Dynamo would compile our checks.
            try:
                return watcher.updates.step(step, compiler, args, kwargs)
            finally:
                private.set_frame_compiler(compiler)

        hooked = add_hooks(checked_step)

        @functools.wraps(step)
        def untaped_step(*args: Any, **kwargs: Any) -> Any:
            if is_dynamo_compiling():
                return hooked(*args, **kwargs)
            recorder = watcher.local.recorder
            compiler = private.set_frame_compiler(None)
            place = recorder.mode_place = recorder.enter()
            try:
                private.set_frame_compiler(compiler)
                return hooked(*args, **kwargs)
            finally:
                private.set_frame_compiler(None)
                recorder.leave(place)
                private.set_frame_compiler(compiler)

        return untaped_step

    optimizer_class.profile_hook_step = staticmethod(profile_hook_step)  # type: ignore[method-assign,assignment]

    @replacing(optimizer_class, "__init__")
    def create_optimizer(self: Any, /, *args: Any, **kwargs: Any) -> None:
        initialise(self, *args, **kwargs)
        if not is_dynamo_compiling():
            with watcher.process.shield:
                ledger = watcher.updates.register(self, sys._getframe(1))
                given = args[0] if args else kwargs.get("params")
                ledger.used_up = given if isinstance(given, Iterator) else None
                watcher.audit.changed(is_new_run=True)


def _scaler(watcher: Watcher) -> None:
    scaler_class = torch.amp.GradScaler
    scale, step = scaler_class.scale, scaler_class.step
    unscale = getattr(scaler_class, private.UNSCALE)

    @replacing(scaler_class, "scale")
    def scale_loss(self: Any, outputs: Any) -> Any:
        if not is_dynamo_compiling() and watcher.active:
            recorder = watcher.local.recorder
            with watcher.process.shield:
                if not recorder.depth and not recorder.stands_aside():
                    recorder.note_losses(outputs)
                    recorder.loss_was_scaled, recorder.scaled = True, self.is_enabled()
        return scale(self, outputs)

    @replacing(scaler_class, private.UNSCALE)
    def unscale_untaped(*args: Any, **kwargs: Any) -> Any:
        if is_dynamo_compiling():
            return unscale(*args, **kwargs)
        recorder = watcher.local.recorder
        place = recorder.enter()
        watcher.audit.clipping.unscalings += 1
        try:
            return unscale(*args, **kwargs)
        finally:
            recorder.leave(place)

    @replacing(scaler_class, "step")
    def step_or_skip(self: Any, optimizer: Any, *args: Any, **kwargs: Any) -> Any:
        if is_dynamo_compiling() or not self.is_enabled():
            return step(self, optimizer, *args, **kwargs)
        applied = watcher.updates.applied
        result = step(self, optimizer, *args, **kwargs)
        if watcher.updates.applied == applied:
            compiler = private.set_frame_compiler(None)
            try:
                watcher.updates.skipped(optimizer, private.scale_of(self))
            finally:
                private.set_frame_compiler(compiler)
        return result


def _gradient_edits(watcher: Watcher) -> None:
    """Tape these as one call each; as loose operations they are several per parameter."""
    for owner in (torch.optim.Optimizer, nn.Module):
        _tape_zero_grad(watcher, owner)
    for name in ("clip_grad_norm_", "clip_grad_value_"):
        _tape_clipping(watcher, name)
        setattr(nn.utils.clip_grad, name, getattr(nn.utils, name))


def _tape_zero_grad(watcher: Watcher, owner: Any) -> None:
    original, function = owner.zero_grad, Function("zero_grad", Kind.GRADIENT_EDIT)

    @replacing(owner, "zero_grad")
    def zero_grad(self: Any, /, *args: Any, **kwargs: Any) -> Any:
        if is_dynamo_compiling() or watcher.local.recorder.depth:
            return original(self, *args, **kwargs)
        return tape_gradient_edit(watcher.local.recorder, original, function, (self, *args), kwargs)


def _tape_clipping(watcher: Watcher, name: str) -> None:
    original, function = getattr(nn.utils, name), Function(name, Kind.GRADIENT_EDIT)

    @replacing(nn.utils, name)
    def clip(parameters: Any, *args: Any, **kwargs: Any) -> Any:
        if is_dynamo_compiling() or watcher.local.recorder.depth:
            return original(parameters, *args, **kwargs)
        given = seen = parameters
        if isinstance(parameters, types.GeneratorType):  # PyTorch warns of an empty one.
            seen = []
            parameters = _noting(parameters, seen)
        elif isinstance(parameters, Iterator):
            seen = parameters = list(parameters)
        recorder = watcher.local.recorder
        result = tape_gradient_edit(recorder, original, function, (parameters, *args), kwargs, seen)
        if watcher.audit.is_due:
            clipping, frame = watcher.audit.clipping, sys._getframe(1)
            watcher.audit.tell(
                clipping, lambda: clipping.on_call(name, frame, given, seen, args, kwargs)
            )
        return result


def _noting(parameters: Iterable[Tensor], seen: list[Tensor]) -> Iterator[Tensor]:
    for parameter in parameters:
        seen.append(parameter)
        yield parameter


def _parameters(watcher: Watcher) -> None:
    swap: Callee = torch.utils.swap_tensors
    register = nn.Module.register_parameter

    @replacing(torch.utils, "swap_tensors")
    def swap_tensors(*args: Any, **kwargs: Any) -> Any:
        with watcher.process.shield:
            watcher.forget_tensors()  # It refuses a tensor that has a weak reference.
        return swap(*args, **kwargs)

    @replacing(nn.Module, "register_parameter")
    def register_parameter(self: nn.Module, name: str, param: Any) -> None:
        register(self, name, param)
        if not is_dynamo_compiling() and watcher.active and param is not None:
            with watcher.process.shield:
                watcher.parameters.created(self, name, watcher.local.recorder, sys._getframe(1))
