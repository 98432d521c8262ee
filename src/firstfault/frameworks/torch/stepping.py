"""Get inside each optimizer's `step`, behind the user's own pre-step hooks.

PyTorch wraps a class's `step` once, when its first instance is made.
"""

from __future__ import annotations

import functools
import sys
from collections.abc import Iterator
from typing import Any

import torch
from torch.compiler import is_dynamo_compiling

from firstfault.frameworks.torch import private
from firstfault.frameworks.torch.patching import Callee, put, replacing, undoing
from firstfault.frameworks.torch.private import frame_compiler, set_frame_compiler
from firstfault.frameworks.torch.watcher import Watcher
from firstfault.watched.patches import with_subclasses

__tracebackhide__ = True  # For pytest.


def install(watcher: Watcher) -> None:
    optimizer_class = torch.optim.Optimizer
    add_hooks, initialise = optimizer_class.profile_hook_step, optimizer_class.__init__
    is_lasting = not watcher.process.settings.in_process

    @functools.wraps(add_hooks)
    @private.never_compiled
    def profile_hook_step(step: Callee) -> Callee:
        compiler = set_frame_compiler(None)  # A compiled function may build its own optimizer.
        try:
            hook = _under(compiler, add_hooks)
            if is_lasting:
                return _untaped(watcher, hook(_checked(watcher, step)))
            _enter(watcher, hooked := hook(step))
            return hooked  # type: ignore[no-any-return]
        finally:
            set_frame_compiler(compiler)

    for kind in set(with_subclasses(optimizer_class)):
        _enter(watcher, vars(kind).get("step"))
    put(optimizer_class, "profile_hook_step", staticmethod(profile_hook_step))

    @replacing(optimizer_class, "__init__")
    @private.never_compiled
    def create_optimizer(self: Any, /, *args: Any, **kwargs: Any) -> None:
        if private.in_compiled_code():
            initialise(self, *args, **kwargs)
        else:
            watcher.process.relay_from(sys._getframe(1))(initialise, (self, *args), kwargs)
            with watcher.process.shield:
                ledger = watcher.updates.register(self, sys._getframe(1))
                given = args[0] if args else kwargs.get("params")
                ledger.used_up = given if isinstance(given, Iterator) else None
                watcher.audit.changed(is_new_run=True)


def _enter(watcher: Watcher, hooked: object) -> None:
    """Change what PyTorch's wrapper calls, and not the class: a scheduler keeps that wrapper."""
    if cell := private.cell_of_step(hooked):
        undoing.callback(setattr, cell, "cell_contents", cell.cell_contents)
        cell.cell_contents = _untaped(watcher, _checked(watcher, cell.cell_contents))


def _checked(watcher: Watcher, step: Callee) -> Callee:
    is_stock = _is_stock(step)

    @functools.wraps(step)
    @private.never_compiled
    def checked_step(*args: Any, **kwargs: Any) -> Any:
        if is_dynamo_compiling():
            return step(*args, **kwargs)
        if frame_compiler() is None:
            return watcher.updates.step(step, is_stock, args, kwargs)
        compiler = set_frame_compiler(None)  # Or Dynamo would compile our checks.
        try:
            with watcher.process.shield:
                watcher.before_compiled_update()
            return watcher.updates.step(_under(compiler, step), is_stock, args, kwargs)
        finally:
            set_frame_compiler(compiler)

    return checked_step


def _under(compiler: Any, step: Callee) -> Callee:
    def compiled_step(*args: Any, **kwargs: Any) -> Any:
        set_frame_compiler(compiler)
        try:
            return step(*args, **kwargs)
        finally:
            set_frame_compiler(None)

    return compiled_step


def _untaped(watcher: Watcher, step: Callee) -> Callee:
    @functools.wraps(step)
    @private.never_compiled
    def untaped_step(*args: Any, **kwargs: Any) -> Any:
        if is_dynamo_compiling():
            return step(*args, **kwargs)
        recorder = watcher.local.recorder
        compiler, run = frame_compiler(), step
        if compiler is not None:
            set_frame_compiler(None)
            run = _under(compiler, step)
        place = recorder.mode_place = recorder.enter()
        recorder.stepped_from = sys._getframe().f_back  # None in a hook on a device's thread.
        try:
            return run(*args, **kwargs)
        finally:
            recorder.stepped_from = None
            recorder.leave(place)
            if compiler is not None:
                set_frame_compiler(compiler)

    return untaped_step


def _is_stock(step: Callee) -> bool:
    """Rprop uses only the gradient's sign; an optimizer from elsewhere may clean it."""
    module = getattr(step, "__module__", None) or ""
    return module.startswith("torch.optim.") and module != "torch.optim.rprop"
