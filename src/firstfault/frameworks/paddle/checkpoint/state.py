"""Paddle's part in saving and restoring."""

from __future__ import annotations

import io
import sys
import zlib
from typing import Any, BinaryIO

import paddle

from firstfault.frameworks.paddle.base import private, values
from firstfault.frameworks.paddle.base.names import PaddleStructure
from firstfault.storage.tensor_file import DTYPES, Entry, Stored
from firstfault.training.state.framework import Framework, State
from firstfault.training.state.variables import is_a
from firstfault.watched.muting import without_warnings

_SCHEDULE = "LR_Scheduler"


class Paddle(PaddleStructure, Framework):
    """`has_gradient` stays false: `clear_grad` leaves zeros, and a deep copy takes them along."""

    NAME, STATE_FILE, SUFFIX = "paddle", "state.pdopt", ".pdparams"
    TENSOR_FORMAT, RANK_VARIABLE = "paddle", "PADDLE_TRAINER_ID"
    Optimizer, Loader = paddle.optimizer.Optimizer, paddle.io.DataLoader
    Scheduler, Scaler = paddle.optimizer.lr.LRScheduler, private.Scaler

    def unwrapped(self, value: Any) -> Any:
        return super().unwrapped(vars(value).get("network") if is_a(value, paddle.Model) else value)

    def groups(self, optimizer: Any) -> list[list[Any]]:
        return [private.parameters(optimizer)]

    def is_frozen(self, parameter: Any) -> bool:
        return bool(parameter.stop_gradient)

    def has_nan(self, tensor: Any) -> bool:
        return values.NAN in values.kinds_in(tensor)

    def shape(self, tensor: Any) -> list[int] | None:
        return list(tensor.shape)

    def address(self, tensor: Any) -> int:
        return int(tensor.data_ptr()) if private.is_plain(tensor) else 0

    def is_storable(self, value: Any) -> bool:
        is_plain = is_a(value, paddle.Tensor) and private.is_plain(value)
        return is_plain and values.dtype_of(value) in DTYPES

    def checksums(self, tensors: list[Any]) -> list[str]:
        return [f"{tensor.shape} {zlib.crc32(tensor.numpy().tobytes()):08x}" for tensor in tensors]

    def entry(self, tensor: Any) -> Entry:
        dtype, shape, size = values.dtype_of(tensor), tensor.shape, values.size_in_bytes(tensor)
        return Entry(dtype, tuple(shape), size, lambda file: file.write(tensor.numpy().tobytes()))

    def tensor(self, stored: Stored) -> Any:
        numpy = sys.modules["numpy"]
        is_byte = stored.dtype.startswith("float8")  # NumPy lacks these, and bfloat16.
        kind = "int8" if is_byte else "uint16" if stored.dtype == "bfloat16" else stored.dtype
        tensor = paddle.to_tensor(numpy.frombuffer(stored.data, kind).reshape(stored.shape))
        return tensor.view(getattr(paddle, stored.dtype)) if is_byte else tensor

    def overwrite(self, tensor: Any, contents: Any) -> None:
        is_same = contents.dtype == tensor.dtype
        values.overwrite(tensor, contents if is_same else contents.astype(tensor.dtype))

    def dump(self, value: Any, file: BinaryIO) -> None:
        buffer = io.BytesIO()  # `paddle.save` takes no other kind of stream.
        paddle.save(_without_sparse(value), buffer)
        file.write(buffer.getbuffer())

    def load(self, path: str) -> Any:
        return _with_sparse(paddle.load(path))

    def module_state(self, module: Any) -> State:
        state: State = type(module).state_dict(module)
        return state

    def set_module_state(self, module: Any, state: State) -> None:
        own = self.module_state(module)
        sparse = {key: value for key, value in state.items() if _is_sparse(value)}
        # `set_state_dict` takes no sparse tensor, and warns of every key that it misses.
        with without_warnings(UserWarning):
            module.set_state_dict({key: state[key] for key in state if key not in sparse})
        for key, value in sparse.items():
            own[key].copy_(value, True)

    def settings(self, optimizer: Any) -> State:
        rate = private.schedule(optimizer)
        return {
            "rate": rate.state_dict() if is_a(rate, self.Scheduler) else rate,
            "names": [parameter.name for parameter in private.parameters(optimizer)],
        }

    def set_optimizer_state(self, optimizer: Any, state: State | None, settings: State) -> None:
        """Its keys begin with the parameters' names, which count the layers made before them."""
        own = [parameter.name for parameter in private.parameters(optimizer)]
        names = dict(zip(settings.get("names", own), own, strict=False))

        def renamed(key: str) -> str:
            ends = (end for end in range(len(key), 0, -1) if key[end : end + 1] in ("_", ""))
            return next((names[key[:n]] + key[n:] for n in ends if key[:n] in names), key)

        state = {renamed(key): value for key, value in (state or {}).items()}
        if "master_weights" in state:
            state["master_weights"] = {renamed(k): v for k, v in state["master_weights"].items()}
        if isinstance(rate := settings.get("rate"), dict):
            state[_SCHEDULE] = rate
        optimizer.set_state_dict(state)
        if isinstance(rate, float) and isinstance(private.schedule(optimizer), float):
            optimizer.set_lr(rate)

    def random_state(self) -> State:
        return {"paddle_rng": paddle.get_rng_state()}

    def set_random_state(self, state: State) -> None:
        paddle.set_rng_state(state["paddle_rng"])


def _is_sparse(value: Any) -> bool:
    return is_a(value, paddle.Tensor) and bool(value.is_sparse())


def _without_sparse(value: Any) -> Any:
    """`paddle.save` cannot store them."""
    if type(value) is dict:
        return {key: _without_sparse(item) for key, item in value.items()}
    if not _is_sparse(value):
        return value
    places = [value.indices()] if value.is_sparse_coo() else [value.crows(), value.cols()]
    return {"sparse": [*places, value.values()], "shape": list(value.shape)}


def _with_sparse(value: Any) -> Any:
    if type(value) is not dict:
        return value
    if value.keys() != {"sparse", "shape"}:
        return {key: _with_sparse(item) for key, item in value.items()}
    is_coo = len(value["sparse"]) == 2
    make = paddle.sparse.sparse_coo_tensor if is_coo else paddle.sparse.sparse_csr_tensor
    return make(*value["sparse"], value["shape"])


FRAMEWORK = Paddle()
