"""How PyTorch's functions that are written in Python, such as `F.relu`, reach a mode."""

from __future__ import annotations

from collections.abc import Callable
from sys import _getframe
from types import FrameType
from typing import Any

import torch
from torch.compiler import is_dynamo_compiling

from firstfault.frameworks.torch.base.private import (
    frame_compiler,
    function_modes,
    never_compiled,
    pop_function_mode,
    push_function_mode,
)

__tracebackhide__ = True  # For pytest.

HANDLER_CODE = torch.overrides.handle_torch_function.__code__
_NO_OVERRIDE = frozenset({torch.Tensor, torch.nn.Parameter, type(None), int, float})


def short_cut(local: Any, handle: Callable[..., Any]) -> Callable[..., Any]:
    """PyTorch's handler takes longer to find the recorder than that takes to tape the call."""

    @never_compiled
    def handle_torch_function(api: Any, relevant: Any, /, *args: Any, **kwargs: Any) -> Any:
        if not is_dynamo_compiling() and frame_compiler() is None:
            recorder = local.recorder
            is_plain = type(relevant) is tuple and _NO_OVERRIDE.issuperset(map(type, relevant))
            if is_plain and not recorder.depth and function_modes():
                try:
                    caller = _getframe(2)
                except ValueError:  # Called from C, as at exit.
                    caller = _getframe(1)
                mode = pop_function_mode()
                try:
                    if mode is recorder:
                        return mode.__torch_function__(api, (), args, kwargs, caller)
                finally:
                    push_function_mode(mode)
        return handle(api, relevant, *args, **kwargs)

    return handle_torch_function


_SHORT_CUT_CODE = short_cut(None, print).__code__


def caller_of_mode(frame: FrameType) -> FrameType:
    """From the frame that called a mode, the one that called the torch function."""
    if frame.f_code is not HANDLER_CODE or not (called := frame.f_back):
        return frame
    if called.f_code is _SHORT_CUT_CODE and called.f_back:
        called = called.f_back
    return called.f_back or frame
