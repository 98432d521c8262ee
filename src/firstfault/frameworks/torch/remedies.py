"""The public fixes for PyTorch. They survive a copy of the model; pickles refer to this file."""

from __future__ import annotations

import functools
from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor, nn

from firstfault.frameworks.torch.base import structure
from firstfault.watched.trees import leaves, mapped

_HALVES = (torch.float16, torch.bfloat16)
_CHUNK_STEPS = 8  # Even at 1,000-fold growth a step, so many stay within float32.


class ErrorClipping:
    def __init__(self, module: nn.Module, threshold: float) -> None:
        self._threshold = threshold
        self._hook = _checked(module).register_forward_hook(self._after)
        self._recurrent = None
        is_stock = type(module) in (nn.RNN, nn.GRU, nn.LSTM) and "forward" not in vars(module)
        if is_stock and not module.bidirectional:
            self._recurrent, module.forward = module, self._in_chunks

    def remove(self) -> None:
        self._hook.remove()
        if self._recurrent is not None:
            vars(self._recurrent).pop("forward", None)

    def _in_chunks(self, input: Any, hx: Any = None) -> Any:
        """A recurrent layer hides its steps, so run it a few at a time and clamp in between."""
        layer: Any = self._recurrent
        forward = functools.partial(type(layer).forward, layer)
        if not (torch.is_grad_enabled() and isinstance(input, Tensor)):
            return forward(input, hx)
        time, outputs = int(layer.batch_first and input.dim() == 3), []
        for chunk in input.split(_CHUNK_STEPS, time):
            output, hx = forward(chunk, hx)
            self._after(layer, (), hx)
            outputs.append(output)
        return torch.cat(outputs, time), hx

    def _after(self, module: nn.Module, args: Any, output: Any) -> None:
        for tensor in leaves(output, Tensor):
            clip_gradient(tensor, self._threshold)


def clip_gradient(tensor: Tensor, threshold: float) -> Tensor:
    if tensor.requires_grad and tensor.is_floating_point():
        tensor.register_hook(functools.partial(_clamped, threshold))
    return tensor


def _clamped(threshold: float, gradient: Tensor | None) -> Tensor | None:
    return None if gradient is None else gradient.clamp(-threshold, threshold)


class Float32:
    def __init__(self, module: nn.Module) -> None:
        self._calls: list[tuple[ExitStack, torch.dtype | None]] = []
        self._hooks = [
            _checked(module).register_forward_pre_hook(self._before, with_kwargs=True),
            module.register_forward_hook(self._after, always_call=True, prepend=True),
        ]

    def remove(self) -> None:
        for hook in self._hooks:
            hook.remove()

    def _before(self, module: nn.Module, args: Any, kwargs: Any) -> Any:
        given = [*leaves([args, kwargs], Tensor), *structure.parameters_in(module)]
        autocast = {t.device.type for t in given if _is_autocast(t.device.type)}
        narrow = next((tensor.dtype for tensor in given if tensor.dtype in _HALVES), None)
        undo = ExitStack()
        self._calls.append((undo, None if autocast else narrow))
        for device in autocast:
            undo.enter_context(torch.autocast(device, enabled=False))
        widen_weights(module, undo)
        return mapped((args, kwargs), lambda t: t.float() if t.dtype in _HALVES else t, Tensor)

    def _after(self, module: nn.Module, args: Any, output: Any) -> Any:
        if not self._calls:  # An earlier hook raised before ours ran.
            return output
        undo, narrow = self._calls.pop()
        undo.close()
        return mapped(
            output, lambda t: t.to(narrow) if narrow and t.dtype is torch.float32 else t, Tensor
        )


def widen_weights(module: nn.Module, undo: ExitStack) -> None:
    for submodule in nn.Module.modules(module):
        for holder in (submodule._parameters, submodule._buffers):
            for name, tensor in list(holder.items()):
                if tensor is not None and tensor.dtype in _HALVES:
                    holder[name] = tensor.float()  # type: ignore[assignment]
                    undo.callback(_put_back, holder, name, tensor)


def _is_autocast(device: str) -> bool:
    return torch.amp.is_autocast_available(device) and torch.is_autocast_enabled(device)


def _put_back(holder: dict[str, Any], name: str, original: Tensor) -> None:
    wide, holder[name] = holder[name], original
    if not isinstance(original, nn.Parameter) and wide is not None:  # Forward may have updated it.
        is_same_size = wide.shape == original.shape
        holder[name] = original if is_same_size else wide.to(original.dtype)
        if is_same_size:
            original.data.copy_(wide)


def drop_bad_samples(batch: Any, limit: float) -> Any:
    tensors = [tensor for tensor in leaves(batch, Tensor) if tensor.dim()]
    if not tensors:
        raise TypeError("expected a tensor, or a tuple, list or dict of tensors")
    size = len(tensors[0])
    if sizes := {len(tensor) for tensor in tensors} - {size}:
        raise ValueError(f"the batch has tensors of {size} and of {min(sizes)} samples")
    keep = torch.ones(size, dtype=torch.bool, device=tensors[0].device)
    for tensor in tensors:
        if tensor.is_floating_point():
            keep &= sound_rows(tensor, limit).to(keep.device)
    if keep.all():
        return batch
    return mapped(batch, lambda t: t[keep.to(t.device)] if t.dim() else t, Tensor)


def sound_rows(tensor: Tensor, limit: float) -> Tensor:
    sound = tensor.isfinite() & (tensor.abs() <= limit)
    return sound.flatten(1).all(1) if sound.dim() > 1 else sound


def _checked(module: nn.Module) -> nn.Module:
    if not isinstance(module, nn.Module):
        raise TypeError(f"expected a torch.nn.Module, not {type(module).__name__}")
    return module
