"""Every patch of PyTorch that `firstfault diff` makes."""

from __future__ import annotations

import atexit
import os
import sys
from collections import deque
from collections.abc import Callable, Iterator, Sized
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer, lr_scheduler
from torch.optim.optimizer import register_optimizer_step_post_hook as after_each_step
from torch.optim.optimizer import register_optimizer_step_pre_hook as before_each_step
from torch.utils.data import DataLoader, IterableDataset

from firstfault.frameworks.torch.base import checksums, device, private, structure, values
from firstfault.frameworks.torch.base.patching import patches, replacing
from firstfault.frameworks.torch.diffing.modules import Modules
from firstfault.frameworks.torch.diffing.operations import Operations
from firstfault.frameworks.torch.diffing.updates import Updates
from firstfault.frameworks.torch.program.loaders import samplers_of
from firstfault.training import describing
from firstfault.training.diffing.log import Log
from firstfault.training.diffing.plan import Plan
from firstfault.training.diffing.statements import Statements
from firstfault.training.fingerprints import order_of
from firstfault.watched import sites
from firstfault.watched.identity import IdentityMap
from firstfault.watched.patches import with_subclasses
from firstfault.watched.settings import Settings

_Scaler: Any = torch.amp.GradScaler
_LARGEST_READ = 2**26  # Bytes of a tensor that a statement reads; a larger one is not hashed.


def install(run: Settings, plan: Plan, log: Log, statements: Statements, is_traced: bool) -> None:
    modules = Modules(statements)
    operations = Operations(log, statements, modules)
    updates = Updates(run, plan, log, statements, operations, modules)
    hooks = _Hooks(log, modules, operations, updates)
    hooks.watch_updates()
    hooks.watch_loaders()
    atexit.register(hooks.at_exit)
    if is_traced:
        statements.digester.special = _digest
        statements.framework_random = checksums.of_default_generators
        hooks.watch_models()

    def after_fork() -> None:
        """A loader's worker traces its statements alone. Any other child may go on to train."""
        frames = sites.frames_from(sys._getframe())
        is_worker = any(
            frame.f_globals.get("__name__") == DataLoader.__module__ for frame in frames
        )
        with log.shield:
            log.restart(keeps_trace=is_traced and not is_worker)
        if is_worker:
            log.is_busy = updates.is_traced = False
            operations.stop()
            statements.stop()
        if is_worker and is_traced:
            statements.forget()
            statements.start(from_here=True)

    os.register_at_fork(after_in_child=after_fork)
    updates.is_traced = is_traced
    updates.begin()


class _Hooks:
    def __init__(self, log: Log, modules: Modules, operations: Operations, updates: Updates):
        self._log, self._modules = log, modules
        self._operations, self._updates = operations, updates
        self._stepping: list[Any] = []  # A subclass's `step` may call that of its base.
        self._applied = 0
        self._is_in_backward = False

    @contextmanager
    def _ours(self) -> Iterator[None]:
        with self._log.busy(), private.without_modes():
            yield

    def _after(self, owner: Any, name: str, listener: Callable[[Any], object]) -> None:
        def make(original: Any) -> Any:
            @private.never_compiled
            def heard(subject: Any, /, *args: Any, **kwargs: Any) -> Any:
                result = original(subject, *args, **kwargs)
                if not private.in_compiled_code():
                    with self._log.shield:
                        listener(subject)
                return result

            return heard

        patches.wrap(owner, name, make)

    def _note_maker(self, thing: object) -> None:
        self._modules.made.put(thing, self._modules.here())

    def watch_updates(self) -> None:
        updates, backward, scaled_step = self._updates, torch.autograd.backward, _Scaler.step
        self._after(Optimizer, "__init__", self._note_maker)
        self._after(lr_scheduler.LRScheduler, "__init__", self._note_maker)
        self._after(lr_scheduler.ReduceLROnPlateau, "__init__", self._note_maker)
        for kind in set(with_subclasses(lr_scheduler.LRScheduler)):
            if "step" in vars(kind):
                self._after(kind, "step", self._on_scheduler_step)
        before_each_step(self._before_step)
        after_each_step(self._after_step)

        @replacing(torch.autograd, "backward")
        @private.never_compiled
        def run_backward(tensors: Any, *args: Any, **kwargs: Any) -> Any:
            # A mode hands the call back to this function, and a checkpoint makes one of its own.
            if self._is_in_backward:
                return backward(tensors, *args, **kwargs)
            roots, leaves = values.tensors_in(tensors), []
            with self._ours():
                leaves = updates.before_backward(roots)
            self._is_in_backward = True
            try:
                result = backward(tensors, *args, **kwargs)
            finally:
                self._is_in_backward = False
            with self._ours():
                updates.after_backward(leaves, len(roots))
            return result

        @replacing(_Scaler, "step")
        def step(scaler: Any, optimizer: Any, *args: Any, **kwargs: Any) -> Any:
            applied, result = self._applied, scaled_step(scaler, optimizer, *args, **kwargs)
            if applied == self._applied and isinstance(optimizer, Optimizer):
                with self._ours():
                    updates.skipped(optimizer)
            return result

    def _on_scheduler_step(self, scheduler: Any) -> None:
        is_traced = self._updates.is_traced
        self._updates.schedulers.put(scheduler, self._modules.here() if is_traced else {})

    @private.never_compiled
    def _before_step(self, optimizer: Any, args: Any, kwargs: Any) -> Any:
        if private.in_compiled_code():
            return None
        self._stepping.append(optimizer)
        if len(self._stepping) > 1:
            return None
        closure = kwargs.get("closure", args[1] if len(args) > 1 else None)
        if not callable(closure):
            self._with_gradients(optimizer)
            return None

        def evaluate(*args: Any, **kwargs: Any) -> Any:
            self._log.is_busy = False
            loss = closure(*args, **kwargs)
            self._with_gradients(optimizer)
            return loss

        if "closure" in kwargs:
            return args, {**kwargs, "closure": evaluate}
        return (args[0], evaluate, *args[2:]), kwargs

    def _with_gradients(self, optimizer: Any) -> None:
        with self._ours():
            self._updates.before_step(optimizer)
        self._log.is_busy = not _is_users(optimizer)

    @private.never_compiled
    def _after_step(self, optimizer: Any, args: Any, kwargs: Any) -> None:
        if private.in_compiled_code() or not self._stepping:
            return
        self._stepping.pop()
        if not self._stepping:
            self._log.is_busy, self._applied = False, self._applied + 1
            with self._ours():
                self._updates.after_step(optimizer, is_opaque=not _is_users(optimizer))

    def at_exit(self) -> None:
        with self._ours():
            self._updates.close_by_hand()

    def watch_models(self) -> None:
        modules, operations, compile_ = self._modules, self._operations, torch.compile
        self._after(nn.Module, "__init__", self._note_maker)
        self._after(nn.Module, "train", lambda one: modules.switched.put(one, modules.here()))
        for name in ("clip_grad_norm_", "clip_grad_value_"):
            patches.wrap(nn.utils, name, self._as_one_operation)

        @replacing(torch, "compile")
        def compile_later(*args: Any, **kwargs: Any) -> Any:
            if not operations.may_be_compiled:
                operations.may_be_compiled = True
                operations.keep_eager()
                self._log.write("compiled", origin=modules.here())
            return compile_(*args, **kwargs)

    def _as_one_operation(self, clip: Any) -> Any:
        def clip_gradients(parameters: Any, *args: Any, **kwargs: Any) -> Any:
            if not self._operations.is_recording:
                return clip(parameters, *args, **kwargs)
            given = [parameters] if isinstance(parameters, Tensor) else list(parameters)
            gradients = structure.gradients_of(given)
            return self._operations.record(clip, (given, *args), kwargs, gradients)

        return clip_gradients

    def watch_loaders(self) -> None:
        kind, passes = private.LoaderIterator, IdentityMap[tuple[Any, deque[Any]]]()
        begin, next_batch = kind.__init__, kind.__next__
        next_index, reset = getattr(kind, private.NEXT_INDEX), kind._reset
        self._after(DataLoader, "__init__", self._note_maker)

        @replacing(kind, "__init__")
        def begin_pass(iterator: Any, loader: Any) -> None:
            with self._log.shield:
                about = self._describe(loader) if self._updates.is_traced else None
                passes.put(iterator, (about, deque()))
            with self._inside(iterator, passes):
                begin(iterator, loader)

        @replacing(kind, "_reset")
        def begin_again(iterator: Any, *args: Any, **kwargs: Any) -> Any:
            if known := passes.get(iterator):
                known[1].clear()
            return reset(iterator, *args, **kwargs)

        @replacing(kind, private.NEXT_INDEX)
        def note_indices(iterator: Any) -> Any:
            with self._inside(iterator, passes):
                indices = next_index(iterator)
            if known := passes.get(iterator):
                known[1].append(indices if isinstance(indices, list) else [indices])
            return indices

        @replacing(kind, "__next__")
        def note_batch(iterator: Any) -> Any:
            batch, known = next_batch(iterator), passes.get(iterator)
            if known and known[1]:
                indices, is_recording = known[1].popleft(), self._operations.is_recording
                with self._ours():
                    self._updates.order = order_of(indices)
                    if is_recording:
                        self._trace_batch(iterator, known[0], indices, values.tensors_in(batch))
            return batch

    @contextmanager
    def _inside(self, iterator: Any, passes: IdentityMap[tuple[Any, Any]]) -> Iterator[None]:
        """Its draws are the loader's."""
        known, modules = passes.get(iterator), self._modules
        outer, modules.loader = modules.loader, known and known[0]
        try:
            yield
        finally:
            modules.loader = outer

    def _describe(self, loader: Any) -> dict[str, Any]:
        samplers = [type(one).__name__ for one in samplers_of(loader) if one is not None]
        own = vars(loader)
        found = {name: own.get(name) for name in ("batch_size", "drop_last", "num_workers")}
        found["sampler"] = samplers[-1] if samplers else None
        if isinstance(loader.dataset, Sized) and not isinstance(loader.dataset, IterableDataset):
            found["samples"] = len(loader.dataset)
        return {
            "settings": describing.settings_in(found, words=True),
            "made": self._modules.made.get(loader),
            "has_generator": loader.generator is not None,
        }

    def _trace_batch(self, iterator: Any, loader: Any, indices: Any, fields: list[Tensor]) -> None:
        tensors = self._operations.tensors
        for tensor in fields:
            tensors.keep(tensor)
        self._log.write(
            "batch",
            loader=loader,
            indices=[*map(int, indices)] if order_of(indices) is not None else None,
            fields=[*map(tensors.known, fields)],
            seed=getattr(iterator, private.BASE_SEED, None),
            origin=self._modules.here(),
        )


def _is_users(optimizer: Any) -> bool:
    """Its own arithmetic is then traced, like any other of the user's."""
    module = sys.modules.get(type(optimizer).__module__)
    has_own_step = "step" in vars(type(optimizer)) and type(optimizer).__base__ is Optimizer
    return has_own_step and sites.owner(getattr(module, "__file__", None) or "<") == sites.USER


def _digest(value: Any) -> tuple[int | None, int] | None:
    if issubclass(type(value), torch.Generator):
        return checksums.of_generator(value), 0
    if not issubclass(type(value), Tensor):
        return None
    with private.without_modes():
        # The operations follow the weights. In a worker, a device cannot be read.
        is_data = type(value) is Tensor and values.is_dense(value)
        if not (is_data and (value.is_cpu or device.started)) or value.nbytes > _LARGEST_READ:
            return None, 0
        return checksums.of_tensor(value), value.nbytes
