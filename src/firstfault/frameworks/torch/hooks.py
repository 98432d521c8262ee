"""The patches that feed the tape and the tripwire.

Inside compiled code each wrapper only calls through, and adds nothing to any graph.
"""

from __future__ import annotations

import functools
import sys
import types
from collections.abc import Iterator
from typing import Any

import torch
from torch import nn
from torch.compiler import is_dynamo_compiling

from firstfault.frameworks.torch import loaders, private, stepping, unclipped
from firstfault.frameworks.torch.audit import hooks as audit_hooks
from firstfault.frameworks.torch.functions import Function, Kind
from firstfault.frameworks.torch.outermost import tape_call, tape_gradient_edit, tape_module
from firstfault.frameworks.torch.patching import Callee, patches, put, replacing
from firstfault.frameworks.torch.private import frame_compiler, in_compiled_code, never_compiled
from firstfault.frameworks.torch.python_functions import short_cut
from firstfault.frameworks.torch.ranks import peers
from firstfault.frameworks.torch.watcher import Watcher
from firstfault.watched import imports
from firstfault.watched.stack_room import SHALLOW, lend_frames, take_back_frames

__tracebackhide__ = True  # For pytest.

_MODULE = Function("forward", Kind.MODULE)
_latest: list[Watcher] = []  # A compiled function may outlive one `firstfault.watch()`.


def install(watcher: Watcher) -> None:
    _latest[:] = [watcher]
    never_compiled(imports.Finder.find_spec)  # Compiled code may import.
    for patch in (
        _modules,
        _fused_inference,
        _functions,
        _compile,
        stepping.install,
        _scaler,
        _gradient_edits,
        unclipped.install,
        _cached_memory,
    ):
        patch(watcher)
    _parameters(watcher)
    loaders.install(watcher)
    audit_hooks.install(watcher)
    peers.install(watcher)
    watcher.start()


def _modules(watcher: Watcher) -> None:
    call, local = nn.Module.__call__, watcher.local

    @replacing(nn.Module, "__call__")
    @never_compiled
    def call_module(*args: Any, **kwargs: Any) -> Any:
        if is_dynamo_compiling() or frame_compiler() is not None:  # Spelt out, for speed.
            return call(*args, **kwargs)
        recorder = local.recorder
        if not recorder.depth:
            return tape_module(recorder, call, args, kwargs)
        recorder.nesting = nesting = recorder.nesting + 1
        frames = nesting >= SHALLOW and lend_frames(
            nesting, 3 if recorder.observer or recorder.tracer else 1
        )
        try:
            if recorder.tracer is not None:
                return recorder.tracer.call_module(call, args, kwargs)
            if recorder.observer is None:
                return call(*args, **kwargs)
            return recorder.observer.module(functools.partial(call, *args, **kwargs), args, kwargs)
        finally:
            recorder.nesting = nesting - 1
            if frames:
                take_back_frames(frames)


def _fused_inference(watcher: Watcher) -> None:
    """These take a fused path, with other bits, only when no function mode is on."""
    for layer in (nn.MultiheadAttention, nn.TransformerEncoderLayer, nn.TransformerEncoder):
        put(layer, "forward", _without_modes(watcher, layer.forward))


def _without_modes(watcher: Watcher, original: Any) -> Any:
    compiling, tape, function, bind = in_compiled_code, tape_call, _MODULE, functools.partial

    @never_compiled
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
    for module in private.PYTHON_FUNCTIONS:
        patches.wrap(module, "handle_torch_function", functools.partial(short_cut, watcher.local))
    method = vars(torch.autograd.Function)["apply"]
    apply = getattr(method, "__func__", method)  # From PyTorch 2.14 on, it is written in C.

    @functools.wraps(apply)
    @never_compiled
    def apply_function(cls: Any, /, *args: Any, **kwargs: Any) -> Any:
        if in_compiled_code():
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

    put(torch.autograd.Function, "apply", classmethod(apply_function))


def _compile(watcher: Watcher) -> None:
    compile_ = torch.compile

    @replacing(torch, "compile")
    @never_compiled
    def compile_and_tape(*args: Any, **kwargs: Any) -> Any:
        compiled = compile_(*args, **kwargs)
        model = args[0] if args else kwargs.get("model")
        if in_compiled_code() or model is None or compiled is model:
            return compiled
        with watcher.process.shield:
            watcher.after_compile()
        if not isinstance(compiled, types.FunctionType):
            return compiled  # A module, which is taped when it is called.
        function = Function(compiled.__name__, Kind.OPAQUE, is_compiled=True)

        @functools.wraps(compiled)
        def call_compiled(*args: Any, **kwargs: Any) -> Any:
            if in_compiled_code():
                return compiled(*args, **kwargs)
            recorder = _latest[0].local.recorder
            if not recorder.depth:
                return tape_call(recorder, compiled, function, args, kwargs)
            if recorder.observer is None:
                return compiled(*args, **kwargs)
            run = functools.partial(compiled, *args, **kwargs)
            return recorder.observer.unseen(run, function.name, args, kwargs)

        return call_compiled


def _scaler(watcher: Watcher) -> None:
    scaler_class = torch.amp.GradScaler
    scale, step = scaler_class.scale, scaler_class.step
    unscale = getattr(scaler_class, private.UNSCALE)

    @replacing(scaler_class, "scale")
    @never_compiled
    def scale_loss(self: Any, outputs: Any) -> Any:
        if not in_compiled_code() and watcher.active:
            recorder = watcher.local.recorder
            with watcher.process.shield:
                if not recorder.depth and not recorder.stands_aside():
                    recorder.note_losses(outputs)
                    recorder.loss_was_scaled, recorder.scaled = True, self.is_enabled()
        return scale(self, outputs)

    @replacing(scaler_class, private.UNSCALE)
    @never_compiled
    def unscale_untaped(*args: Any, **kwargs: Any) -> Any:
        if in_compiled_code():
            return unscale(*args, **kwargs)
        recorder = watcher.local.recorder
        place = recorder.enter()
        watcher.audit.clipping.unscalings += 1
        try:
            return unscale(*args, **kwargs)
        finally:
            recorder.leave(place)

    @replacing(scaler_class, "step")
    @never_compiled
    def step_or_skip(self: Any, optimizer: Any, *args: Any, **kwargs: Any) -> Any:
        if in_compiled_code() or not self.is_enabled():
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
        put(nn.utils.clip_grad, name, getattr(nn.utils, name))


def _tape_zero_grad(watcher: Watcher, owner: Any) -> None:
    original, function = owner.zero_grad, Function("zero_grad", Kind.GRADIENT_EDIT)

    @replacing(owner, "zero_grad")
    @never_compiled
    def zero_grad(self: Any, /, *args: Any, **kwargs: Any) -> Any:
        if in_compiled_code() or (recorder := watcher.local.recorder).depth:
            return original(self, *args, **kwargs)
        return tape_gradient_edit(recorder, original, function, (self, *args), kwargs)


def _tape_clipping(watcher: Watcher, name: str) -> None:
    original, function = getattr(nn.utils, name), Function(name, Kind.GRADIENT_EDIT)

    @replacing(nn.utils, name)
    @never_compiled
    def clip(parameters: Any, *args: Any, **kwargs: Any) -> Any:
        if in_compiled_code():
            return original(parameters, *args, **kwargs)
        given = seen = parameters
        if isinstance(parameters, Iterator):
            seen = list(parameters)
            parameters = seen or given  # PyTorch warns of an empty generator.
        recorder, shield, noted = watcher.local.recorder, watcher.process.shield, None
        with shield:
            limit = (args[0] if args else kwargs.get("max_norm")) if "norm" in name else None
            noted = unclipped.Clipping(watcher, seen, limit)
        if recorder.depth:
            result = original(parameters, *args, **kwargs)
        else:
            result = tape_gradient_edit(
                recorder, original, function, (parameters, *args), kwargs, seen
            )
        if noted:
            with shield:
                noted.end(result)
        if watcher.audit.is_due and not recorder.depth:
            clipping, frame = watcher.audit.clipping, sys._getframe(1)
            watcher.audit.tell(
                clipping, lambda: clipping.on_call(name, frame, given, seen, args, kwargs)
            )
        return result


def _cached_memory(watcher: Watcher) -> None:
    def settling(empty: Callee) -> Callee:
        @never_compiled
        def empty_cache() -> Any:
            if not in_compiled_code():
                watcher.latch.make_room()
            return empty()

        return empty_cache

    for owner in (torch.cuda, torch.accelerator):
        patches.wrap(owner, "empty_cache", settling)


def _parameters(watcher: Watcher) -> None:
    swap: Callee = torch.utils.swap_tensors
    register = nn.Module.register_parameter

    @replacing(torch.utils, "swap_tensors")
    def swap_tensors(*args: Any, **kwargs: Any) -> Any:
        with watcher.process.shield:
            watcher.forget_tensors()  # It refuses a tensor that has a weak reference.
        return swap(*args, **kwargs)

    @replacing(nn.Module, "register_parameter")
    @never_compiled
    def register_parameter(self: nn.Module, name: str, param: Any) -> None:
        register(self, name, param)
        if not in_compiled_code() and watcher.active and param is not None:
            watcher.latch.make_room()
            with watcher.process.shield:
                watcher.parameters.created(self, name, watcher.local.recorder, sys._getframe(1))
