"""Paddle has no global hooks, so its functions are wrapped. Each wrapper is made here."""

from __future__ import annotations

import functools
import os
import sys
from _thread import get_ident
from collections.abc import Callable
from typing import Any

import paddle
from paddle import Tensor, in_dynamic_mode, nn

from firstfault.frameworks.paddle import kernels, loaders, private, unclipped
from firstfault.frameworks.paddle.kernels import Kernel, Kind
from firstfault.frameworks.paddle.tape import LayerCall
from firstfault.frameworks.paddle.watcher import Watcher
from firstfault.watched import sites
from firstfault.watched.patches import Callee, with_subclasses

__tracebackhide__ = True  # For pytest.

Listener = Callable[[Any, Any, Any], None]  # Gets the arguments, the keywords and the result.

_METHODS = {
    private.GET_ITEM: ("index", Kind.VIEW),
    private.SET_ITEM: ("index_put", Kind.WRITE),
    private.ADD_HOOK: ("register_hook", Kind.HOOK),
    private.COPY_TO: ("copy", Kind.PLAIN),
    private.ALIAS: ("alias", Kind.VIEW),
    "set_value": ("set_value", Kind.WRITE),
    **{name: (name, None) for name in ("clone", "detach", "contiguous", "copy_")},
}
_ATTRIBUTES = {
    "grad": (Kind.GET_GRADIENT, Kind.SET_GRADIENT),
    "grad_": (Kind.GET_GRADIENT, Kind.SET_GRADIENT),
    "data": (Kind.VIEW, Kind.WRITE),
}


def install(watcher: Watcher) -> None:
    _tape_functions(watcher)
    _tape_methods(watcher)
    _tape_opaque_calls(watcher)
    _watch_layers(watcher)
    _watch_updates(watcher)
    _watch_loaders(watcher)
    loaders.install(watcher)
    unclipped.install(watcher)
    _watch_signals(watcher)
    for owner, name, listener in watcher.listeners():
        watcher.patches.wrap(owner, name, functools.partial(_telling, watcher, listener))


def _taping(watcher: Watcher, kernel: Kernel) -> Callee:
    recorder, function = watcher.recorder, kernel.function
    run = recorder.run
    kernel.before = watcher.observer_of(kernel)

    def taped(*args: Any, **kwargs: Any) -> Any:
        if recorder.busy or get_ident() != recorder.thread or not in_dynamic_mode():
            return function(*args, **kwargs)
        return run(kernel, args, kwargs)

    return functools.wraps(function)(taped)


def _telling(watcher: Watcher, listener: Listener, original: Callee) -> Callee:
    recorder, process = watcher.recorder, watcher.process

    def told(*args: Any, **kwargs: Any) -> Any:
        result = original(*args, **kwargs)
        if not (recorder.busy or recorder.divert) and get_ident() == recorder.thread:
            recorder.busy = True
            try:
                listener(args, kwargs, result)
            except Exception as error:
                process.fail(error)
            finally:
                recorder.busy = False
        return result

    return told


def _tape_functions(watcher: Watcher) -> None:
    wrappers = {}
    for name, function in private.kernels().items():
        if kernels.is_taped(name):
            wrapper = wrappers[id(function)] = _taping(watcher, Kernel(function, name))
            private.publish_as_kernel(wrapper, name)
    importing = Kernel(paddle.to_tensor, "to_tensor", Kind.IMPORT)
    wrappers[id(paddle.to_tensor)] = _taping(watcher, importing)
    for module in private.own_modules():  # Many bind a kernel at import.
        for name, value in list(vars(module).items()):
            if id(value) in wrappers:
                watcher.patches.put(module, name, wrappers[id(value)])


def _tape_methods(watcher: Watcher) -> None:
    """These bypass the kernels' functions."""

    def tape(owner: Any, attribute: str, name: str, kind: Kind | None, **more: bool) -> None:
        if function := getattr(owner, attribute, None):
            kernel = Kernel(function, name, kind, **more)
            watcher.patches.put(owner, attribute, _taping(watcher, kernel))

    for short, name in kernels.OPERATORS.items():
        tape(Tensor, f"__{short}__", name, Kind.PLAIN)
        tape(Tensor, f"__r{short}__", name, Kind.PLAIN, reflected=True)
    for name in kernels.COMPARISONS:
        tape(Tensor, f"__{name}__", name, Kind.PLAIN)
    for attribute, (name, kind) in _METHODS.items():
        tape(Tensor, attribute, name, kind)
    tape(private.ENGINE, private.BACKWARD, "backward", Kind.BACKWARD)
    tape(private.ENGINE, private.PARTIAL_BACKWARD, "grad", Kind.PARTIAL_BACKWARD)
    for name, (reading, writing) in _ATTRIBUTES.items():
        field = vars(Tensor)[name]
        get = _taping(watcher, Kernel(field.__get__, name, reading))
        put = _taping(watcher, Kernel(field.__set__, name, writing))
        watcher.patches.put(Tensor, name, property(get, put, doc=field.__doc__))


def _tape_opaque_calls(watcher: Watcher) -> None:
    custom, patches = paddle.autograd.PyLayer, watcher.patches

    def apply(kind: Any, /, *args: Any, **kwargs: Any) -> Any:
        return super(custom, kind).apply(*args, **kwargs)

    patches.put(custom, "apply", classmethod(_taping(watcher, Kernel(apply, "apply", Kind.CUSTOM))))
    call_compiled = private.Compiled.__call__

    @functools.wraps(call_compiled)
    def unwatched(*args: Any, **kwargs: Any) -> Any:
        """The translator reads the bytecode of all that runs, and must see Paddle as it is."""
        with patches.lifted():
            return call_compiled(*args, **kwargs)

    compiled = Kernel(unwatched, "to_static", Kind.COMPILED)
    patches.put(private.Compiled, "__call__", _taping(watcher, compiled))


def _watch_layers(watcher: Watcher) -> None:
    recorder, process = watcher.recorder, watcher.process

    def watching(call: Callee) -> Callee:
        def __call__(layer: Any, /, *args: Any, **kwargs: Any) -> Any:
            if recorder.busy or get_ident() != recorder.thread or not in_dynamic_mode():
                return call(layer, *args, **kwargs)
            parent = recorder.layer
            try:
                own = recorder.layer = LayerCall(layer, sites.user_site(sys._getframe(1)), parent)
                if parent is None and not recorder.divert:
                    watcher.before_model_call(own, args)
            except Exception as error:
                recorder.layer = parent
                process.fail(error)
                return call(layer, *args, **kwargs)
            try:
                result = call(layer, *args, **kwargs)
            finally:
                recorder.layer = parent
            try:
                recorder.returned(own, result)
            except Exception as error:
                process.fail(error)
            return result

        return __call__

    watcher.patches.wrap(nn.Layer, "__call__", watching)


def _watch_updates(watcher: Watcher) -> None:
    recorder = watcher.recorder

    def gating(original: Callee) -> Callee:
        def update(optimizer: Any, /, *args: Any, **kwargs: Any) -> Any:
            if not recorder.busy and recorder.thread and in_dynamic_mode():
                if get_ident() != recorder.thread:
                    watcher.process.gap("Paddle updates outside the main thread")
                elif recorder.divert:
                    return None  # A replay never updates.
                else:
                    return watcher.updates.step(original, optimizer, args, kwargs)
            return original(optimizer, *args, **kwargs)

        return update

    for kind in with_subclasses(paddle.optimizer.Optimizer):
        if kind.__module__.startswith("paddle.optimizer."):
            for name in {"step", "minimize"} & vars(kind).keys():
                watcher.patches.wrap(kind, name, gating)


def _watch_loaders(watcher: Watcher) -> None:
    recorder, shield = watcher.recorder, watcher.process.shield

    def counting(original: Callee) -> Callee:
        def __next__(iterator: Any) -> Any:
            if recorder.busy or get_ident() != recorder.thread:
                return original(iterator)
            try:
                with recorder.aside():
                    batch = original(iterator)
            except StopIteration:
                with shield, recorder.aside():
                    watcher.loaders.on_end(iterator, sys._getframe(1))
                raise
            with shield, recorder.aside():
                watcher.loaders.on_batch(iterator)
            return batch

        return __next__

    for kind in private.LOADER_ITERATORS:
        watcher.patches.wrap(kind, "__next__", counting)


def _watch_signals(watcher: Watcher) -> None:
    process = watcher.process

    def in_worker(set_handlers: Callee) -> Callee:
        def start_worker() -> None:
            with process.shield:
                watcher.retire()
                process.channel.send("worker", parent=os.getppid())
            process.around_signal_setup(set_handlers)

        return start_worker

    watcher.patches.wrap(private.CORE, private.WORKER_SIGNAL_SETUP, in_worker)
    watcher.patches.wrap(
        private.CORE,
        "disable_signal_handler",
        lambda disable: lambda: process.around_signal_setup(disable),
    )
