"""Trace each call on tensors: its operands, results and constants, and what it draws."""

from __future__ import annotations

import functools
import inspect
import sys
import threading
from collections.abc import Callable, Sequence
from contextlib import ExitStack, suppress
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from firstfault.frameworks.torch.base import checksums, private, values
from firstfault.frameworks.torch.base.operations import Kind, classify
from firstfault.frameworks.torch.diffing.modules import Modules
from firstfault.frameworks.torch.diffing.tensors import Tensors, describe
from firstfault.training import describing
from firstfault.training.diffing.log import Log
from firstfault.training.diffing.statements import Statements
from firstfault.watched import trees

_MOST_OPERATIONS = 30_000  # In one update: about 10 s. A model of 100 layers makes 5,000.
_MOST_IN_A_LOOP = 2048  # Of one line that no model runs, such as one that makes each sample.
_MOST_INPUTS = 4  # Of models, kept to say how two batches are related.
_FREEZING = ("__set__", "requires_grad")
_UNWRITTEN = ("empty", "empty_like", "empty_strided", "new_empty")  # Their results are garbage.
_OVERWRITES = ("copy_", "fill_", "zero_", "constant_", "zeros_like", "ones_like", "data")


class Operations(TorchFunctionMode):
    def __init__(self, log: Log, statements: Statements, modules: Modules) -> None:
        super().__init__()
        self._log, self._statements, self._modules = log, statements, modules
        self.tensors = Tensors(log)
        self.is_on = False
        self.may_be_compiled = False
        self._undo = ExitStack()
        self._left = self._inputs_left = 0
        self._inside: set[int] = set()  # The values that modules have made or been given.
        self._at_line: dict[object, int] = {}

    def start(self) -> None:
        """For one update."""
        self._left, self._inputs_left, self._at_line = _MOST_OPERATIONS, _MOST_INPUTS, {}
        if not self.is_on:
            self.is_on = True
            self.tensors.forget_writes()
            private.insert_function_mode(self, private.place_under_users_modes())
            self.keep_eager()

    def keep_eager(self) -> None:
        """Compiled code shows no operations."""
        if self.is_on and self.may_be_compiled:
            self._undo.enter_context(torch.compiler.set_stance("force_eager"))

    def stop(self) -> None:
        if self.is_on:
            self.is_on = False
            private.lift_function_mode(self)
            self._undo.close()

    @property
    def is_recording(self) -> bool:
        log = self._log
        is_free = self.is_on and not (log.is_busy or log.has_failed)
        return is_free and threading.get_ident() == log.thread and not private.is_capturing(0)

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, name = kwargs or {}, getattr(func, "__name__", "")
        if name in ("__get__", "__set__"):
            attribute = getattr(getattr(func, "__self__", None), "__name__", "")
            if attribute not in ("data", "T", "mT") and (name, attribute) != _FREEZING:
                return func(*args, **kwargs)
        if name == "backward" or not self.is_recording:
            return func(*args, **kwargs)
        return self.record(func, args, kwargs)

    def record(
        self, function: Any, args: Any, kwargs: Any, written: Sequence[Tensor] | None = None
    ) -> Any:
        """Make the call, as one operation. `written` are operands that it reaches another way."""
        name, log, given, before = _name_of(function), self._log, list[Tensor](), None
        line = self._statements.current
        self._at_line[line] = self._at_line.get(line, 0) + 1
        if self._left <= 0 or (self._at_line[line] > _MOST_IN_A_LOOP and not _is_in_a_model()):
            return function(*args, **kwargs)
        with log.busy():
            given = [*(values.tensors_in([args, kwargs]) if written is None else written)]
            self._statements.note_draws(by={})  # Not this call's: as by `manual_seed`.
            generators = trees.leaves([args, kwargs], torch.Generator)
            states = [*map(checksums.of_generator, generators)]
            if written is not None or _may_write(function, name, kwargs):
                before = [(self.tensors.known(t), checksums.of_tensor(t)) for t in given]
        log.is_busy = True
        try:
            result = function(*args, **kwargs)
        finally:
            log.is_busy = False
        with log.busy():
            outputs = values.tensors_in(result)
            if outputs or before is not None:
                call: dict[str, Any] = {
                    "name": name,
                    "constants": _constants(function, args, kwargs),
                }
                call["has_data"] = any(map(_is_data, [*args, *kwargs.values()]))
                call |= {"generator": states[0]} if states else {}
                self._write(call, given, before, outputs)
        return result

    def _write(
        self,
        call: dict[str, Any],
        given: list[Tensor],
        before: list[tuple[int, int]] | None,
        outputs: list[Tensor],
    ) -> None:
        tensors, name = self.tensors, call["name"]
        operands = [n for n, _ in before] if before is not None else [*map(tensors.known, given)]
        pairs = zip(given, before or (), strict=False)
        changed = [t for t, (_, earlier) in pairs if checksums.of_tensor(t) != earlier]
        fresh = [t for t in outputs if not any(t is other for other in given)]
        if not (changed or fresh or before is not None or "training" in call["constants"]):
            return  # It has handed its operand back.
        self._left -= 1
        call |= self._modules.context(sys._getframe(2))
        shape = next(([*t.shape] for t in (*changed, *fresh) if values.is_dense(t)), [])
        drew = self._statements.note_draws(by={**call, "shape": shape})
        if changed and (drew or "generator" in call or name in _OVERWRITES):
            operands = operands[1:]  # What it held makes no difference.
        elif name.endswith("_like") or name.startswith("new_"):
            operands = []
        elif name == "batch_norm" and call["constants"].get("training"):
            operands = [n for n, t in zip(operands, given, strict=True) if not _is_in(t, changed)]
        if device_types := [t for t in ("cpu", "cuda") if torch.is_autocast_enabled(t)]:
            call["autocast"] = values.dtype_name(torch.get_autocast_dtype(device_types[0]))
        is_view = not changed and all(_shares_memory(t, given) for t in fresh)
        checksum = 0 if name in _UNWRITTEN else None
        results = [tensors.made(t, is_write=True) for t in changed]
        results += [tensors.made(t, checksum) for t in fresh]
        for number, tensor in zip(results, [*changed, *fresh], strict=True):
            with suppress(RuntimeError):  # A view that was made without gradients refuses to tell.
                if torch.is_grad_enabled() and tensor.grad_fn is not None:
                    tensor.register_hook(functools.partial(self._on_gradient, number))
        if "module" in call:
            self._keep_inputs(operands, given)
            self._inside.update(results)
        call |= {"drew": drew, "is_view": is_view, "has_grad": torch.is_grad_enabled()}
        self._log.write("operation", operands=operands, results=results, **call)

    def _keep_inputs(self, operands: list[int], given: list[Tensor]) -> None:
        for number, tensor in zip(operands, given, strict=False):
            is_data = type(tensor) is Tensor and not tensor.requires_grad
            is_wanted = self._inputs_left and torch.is_grad_enabled() and number not in self._inside
            if is_data and is_wanted:
                self._inside.add(number)
                self._inputs_left -= 1
                self.tensors.keep(tensor)
                self._log.write("inputs", value=number)

    def note(self, name: str, operands: list[int], results: list[Tensor], **more: Any) -> None:
        """One parameter's share of a backward pass or an update."""
        numbers = [self.tensors.made(tensor, is_write=True) for tensor in results]
        self._log.write("operation", name=name, operands=operands, results=numbers, **more)

    def _on_gradient(self, number: int, gradient: Tensor | None) -> None:
        if gradient is not None and self.is_on:
            with self._log.shield, private.without_modes():
                figures = {"checksum": checksums.of_tensor(gradient), **describe(gradient)}
                self._log.write("gradient", of=number, **figures)


def _name_of(function: Any) -> str:
    name = getattr(function, "__name__", "")
    if name in ("__get__", "__set__"):
        return str(function.__self__.__name__)
    return name if name.startswith("clip_grad") else str(classify(function).name)


def _may_write(function: Any, name: str, kwargs: Any) -> bool:
    is_named_so = name.endswith("_") or name in ("batch_norm", "instance_norm")
    is_told = kwargs.get("inplace") or kwargs.get("out") is not None
    is_setter = getattr(function, "__name__", "") == "__set__"
    return bool(is_named_so or is_told or is_setter or classify(function).kind is Kind.WRITE)


def _is_in_a_model() -> bool:
    frame: Any = sys._getframe()
    while frame is not None and frame.f_code is not private.CALL_CODE:
        frame = frame.f_back
    return frame is not None


def _is_in(tensor: Tensor, others: list[Tensor]) -> bool:
    return any(tensor is other for other in others)


def _shares_memory(tensor: Tensor, others: list[Tensor]) -> bool:
    dense = [own for own in map(values.dense, [tensor, *others]) if own is not None]
    keys = [*map(private.storage_key, dense)]
    return bool(keys) and keys[0] in keys[1:]


@functools.lru_cache(maxsize=1024)
def _signature(function: Callable[..., Any]) -> inspect.Signature | None:
    with suppress(TypeError, ValueError):
        return inspect.signature(function) if inspect.isfunction(function) else None
    return None


def _constants(function: Any, args: Any, kwargs: Any) -> dict[str, Any]:
    """By name where the function is written in Python, and otherwise by position."""
    given = {**{str(place): value for place, value in enumerate(args)}, **kwargs}
    if inspect.isfunction(function) and (signature := _signature(function)):
        with suppress(TypeError):
            bound = signature.bind(*args, **kwargs)
            bound.apply_defaults()
            given = dict(bound.arguments)
    shown = {name: _shown(value) for name, value in given.items() if name != "inplace"}
    found = describing.settings_in(shown, words=True)
    return {name: value for name, value in found.items() if value is not None}


def _is_data(value: Any) -> bool:
    """An array or a long list, which the constants leave out."""
    if type(value) is tuple:
        return any(map(_is_data, value))
    is_list = type(value) is list and bool(value) and not isinstance(value[0], Tensor)
    return is_list or type(value).__name__ == "ndarray"


def _shown(value: Any) -> Any:
    if isinstance(value, torch.dtype):
        return values.dtype_name(value)
    if type(value) is slice:
        return ":".join("" if n is None else str(n) for n in (value.start, value.stop, value.step))
    if type(value).__module__ == "numpy" and getattr(value, "shape", None) == ():
        return value.item()
    return [*map(_shown, value)] if isinstance(value, tuple) else value
