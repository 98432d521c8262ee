"""The user's names for Paddle's layers and tensors."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

import paddle

from firstfault.frameworks.paddle.base import private
from firstfault.training import names
from firstfault.training.modules import Structure


class PaddleStructure(Structure):
    Tensor, Module = paddle.Tensor, paddle.nn.Layer
    children = staticmethod(private.children)
    own_tensors = staticmethod(private.tensors_of)

    def wrapped_by(self, module: Any) -> Any:
        is_wrapper = issubclass(type(module), paddle.DataParallel)
        return next(iter(private.children(module).values()), None) if is_wrapper else None


class Names(names.Names):
    STRUCTURE = PaddleStructure()
    layer = names.Names.module

    def labels(self, parameters: Iterable[paddle.Tensor]) -> tuple[str, ...]:
        return tuple(self.label(parameter) or parameter.name for parameter in parameters)
