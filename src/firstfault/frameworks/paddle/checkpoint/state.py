"""Paddle's part in saving and restoring."""

from __future__ import annotations

import functools
import io
import os
import sys
import zlib
from collections.abc import Callable, Mapping
from typing import Any, BinaryIO

import paddle

from firstfault.frameworks.paddle.base import private, values
from firstfault.storage.tensor_file import DTYPES, Entry, Stored, write_tensors
from firstfault.training.state.framework import Framework, State
from firstfault.training.state.variables import is_a
from firstfault.watched.muting import without_warnings

_SCHEDULE = "LR_Scheduler"


class Paddle(Framework):
    NAME, STATE_FILE, SUFFIX = "paddle", "state.pdopt", ".pdparams"
    Tensor, Module, Optimizer = paddle.Tensor, paddle.nn.Layer, paddle.optimizer.Optimizer
    Loader, Scheduler, Scaler = (
        paddle.io.DataLoader,
        paddle.optimizer.lr.LRScheduler,
        private.Scaler,
    )

    def unwrapped(self, value: Any) -> Any:
        if is_a(value, paddle.DataParallel):
            return next(iter(private.children(value).values()), value)
        return self.unwrapped(vars(value).get("network")) if is_a(value, paddle.Model) else value

    def children(self, module: Any) -> Mapping[str, Any]:
        return private.children(module)

    def own_parameters(self, module: Any) -> Mapping[str, Any]:
        own = private.registered(module).items()
        return {name: tensor for name, tensor in own if not private.is_buffer(module, name)}

    def own_buffers(self, module: Any) -> Mapping[str, Any]:
        own = private.registered(module).items()
        return {name: tensor for name, tensor in own if private.is_buffer(module, name)}

    def groups(self, optimizer: Any) -> list[list[Any]]:
        return [private.parameters(optimizer)]

    def is_frozen(self, parameter: Any) -> bool:
        return bool(parameter.stop_gradient)

    def has_gradient(self, parameter: Any) -> bool:
        return False  # `clear_grad` leaves zeros, and a deep copy takes them along.

    def has_nan(self, tensor: Any) -> bool:
        return values.NAN in values.kinds_in(tensor)

    def shape(self, tensor: Any) -> list[int] | None:
        return list(tensor.shape)

    def address(self, tensor: Any) -> int:
        return int(tensor.data_ptr()) if private.is_plain(tensor) else 0

    def size(self, tensor: Any) -> int:
        return values.size_in_bytes(tensor)

    def is_storable(self, value: Any) -> bool:
        is_plain = is_a(value, paddle.Tensor) and private.is_plain(value)
        return is_plain and values.dtype_of(value) in DTYPES

    def checksums(self, tensors: list[Any]) -> list[str]:
        return [f"{tensor.shape} {zlib.crc32(tensor.numpy().tobytes()):08x}" for tensor in tensors]

    def write_tensors(self, tensors: State, file: BinaryIO) -> None:
        entries = {}
        for name, tensor in tensors.items():
            write = functools.partial(_write_elements, tensor)
            entries[name] = Entry(
                values.dtype_of(tensor), tuple(tensor.shape), self.size(tensor), write
            )
        write_tensors(file, entries, "paddle")

    def tensor(self, stored: Stored) -> Any:
        numpy = sys.modules["numpy"]
        is_byte = stored.dtype.startswith("float8")  # NumPy lacks these, and bfloat16.
        kind = "int8" if is_byte else "uint16" if stored.dtype == "bfloat16" else stored.dtype
        tensor = paddle.to_tensor(numpy.frombuffer(stored.data, kind).reshape(stored.shape))
        return tensor.view(getattr(paddle, stored.dtype)) if is_byte else tensor

    def overwrite(self, tensor: Any, contents: Any) -> None:
        values.overwrite(
            tensor, contents if contents.dtype == tensor.dtype else contents.astype(tensor.dtype)
        )

    def dump(self, value: Any, file: BinaryIO) -> None:
        buffer = io.BytesIO()  # `paddle.save` takes no other kind of stream.
        paddle.save(_mapped(value, _without_sparse), buffer)
        file.write(buffer.getbuffer())

    def load(self, path: str) -> Any:
        return _mapped(paddle.load(path), _with_sparse)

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

    def group_sizes(self, state: State) -> list[int] | None:
        return None

    def random_state(self) -> State:
        return {"paddle_rng": paddle.get_rng_state()}

    def set_random_state(self, state: State) -> None:
        paddle.set_rng_state(state["paddle_rng"])

    def has_workers(self, loader: Any) -> bool:
        return False

    def rank(self) -> int:
        """A spawned process may learn its rank only after its imports."""
        rank = os.environ.get("PADDLE_TRAINER_ID", "")
        return int(rank) if rank.isdecimal() else 0

    def sharded_models(self, folder: str) -> list[str]:
        raise ValueError(f"{folder} holds PyTorch's shards")

    def sharded_loading(
        self, folder: str, objects: Mapping[str, tuple[str, Any]]
    ) -> Callable[[], None]:
        raise ValueError(f"{folder} holds PyTorch's shards")


def _write_elements(tensor: Any, file: BinaryIO) -> None:
    file.write(tensor.numpy().tobytes())


def _is_sparse(value: Any) -> bool:
    return is_a(value, paddle.Tensor) and bool(value.is_sparse())


def _mapped(state: Any, change: Callable[[Any], Any]) -> Any:
    return (
        {key: change(value) for key, value in state.items()}
        if type(state) is dict
        else change(state)
    )


def _without_sparse(value: Any) -> Any:
    """`paddle.save` cannot store them."""
    if not _is_sparse(value):
        return value
    places = [value.indices()] if value.is_sparse_coo() else [value.crows(), value.cols()]
    return {"sparse": [*places, value.values()], "shape": list(value.shape)}


def _with_sparse(value: Any) -> Any:
    if not (type(value) is dict and value.keys() == {"sparse", "shape"}):
        return value
    is_coo = len(value["sparse"]) == 2
    make = paddle.sparse.sparse_coo_tensor if is_coo else paddle.sparse.sparse_csr_tensor
    return make(*value["sparse"], value["shape"])


FRAMEWORK = Paddle()
