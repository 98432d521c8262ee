"""--checkpoint-dir: save the models, optimizers and random state of a program that does not."""

from __future__ import annotations

import functools
import io
import os
import re
import weakref
from collections.abc import Callable, Iterator, Mapping
from typing import TYPE_CHECKING, Any, BinaryIO

import paddle
from paddle import Tensor

from firstfault.frameworks.paddle import private, values
from firstfault.frameworks.paddle.names import Names
from firstfault.storage.tensor_file import DTYPES, Entry, write_tensors
from firstfault.watched.saving import Checkpoints, Files, Unsavable, host_random_state, unused

if TYPE_CHECKING:
    from firstfault.frameworks.paddle.watcher import Watcher

_STATE = "state.pdopt"


class Saver:
    def __init__(self, watcher: Watcher) -> None:
        self._watcher = watcher
        self.checkpoints = Checkpoints(watcher.process, self._files, _is_first_rank)
        self._trained: set[int] = set()
        self._models: dict[str, weakref.ref[Any]] = {}
        self._loose: dict[str, weakref.ref[Tensor]] = {}
        self._held: list[Any] = []

    def expect_end_of_epoch(self) -> None:
        """By the time that its end shows, the function that trains may have returned."""
        if self.checkpoints.by_epoch:
            self._find_models()
            self._held = [*self._optimizers(), *(ref() for ref in self._models.values())]

    def after_epoch(self, epochs: int) -> None:
        self.checkpoints.after_epoch(epochs)
        self._held = []

    def save_last_clean(self) -> str | None:
        return self.checkpoints.save_last_clean(self._loading)

    def _loading(self, path: Callable[[str], str]) -> Iterator[str]:
        names = Names()
        yield "from safetensors.paddle import load_file"
        for name, ref in self._models.items():
            variable = names.variable(ref()) or name
            yield f"{variable}.set_state_dict(load_file({path(f'{name}.safetensors')}))"
        if self._loose:
            yield f"parameters = load_file({path('parameters.safetensors')})  # By name."
        yield f"saved = paddle.load({path(_STATE)})"
        for number, optimizer in enumerate(self._optimizers()):
            variable = names.variable(optimizer) or "optimizer"
            yield f'{variable}.set_state_dict(saved["optimizers"][{number}])'
        yield 'paddle.set_rng_state(saved["paddle_rng"])'

    def _optimizers(self) -> list[Any]:
        return [optimizer for optimizer, _ in self._watcher.updates.ledgers.items()]

    def _parameters(self) -> dict[int, Tensor]:
        return {id(p): p for optimizer in self._optimizers() for p in private.parameters(optimizer)}

    def _find_models(self) -> None:
        """The outermost layers that hold what is being trained. This walks the heap."""
        trained = self._parameters()
        refs = [*self._models.values(), *self._loose.values()]
        if trained.keys() == self._trained and all(ref() is not None for ref in refs):
            return
        self._trained, self._models, self._loose = set(trained), {}, {}
        names = Names()
        found = [
            root
            for root in names.roots
            if [trained.pop(id(p)) for p in root.parameters() if id(p) in trained]
        ]
        for root in found:
            name = re.sub(r"\W", "_", names.layer(root)) if len(found) > 1 else "model"
            self._models[unused(name, {"parameters", *self._models})] = weakref.ref(root)
        for parameter in trained.values():
            name = unused(names.variable(parameter) or "parameter", self._loose)
            self._loose[name] = weakref.ref(parameter)

    def _files(self) -> Files | None:
        watcher, optimizers = self._watcher, self._optimizers()
        parameters = self._parameters().values()
        if watcher.policy.has_ruin or any(values.NAN in values.kinds_in(p) for p in parameters):
            return None
        self._find_models()
        states = {n: m.state_dict() for n, ref in self._models.items() if (m := ref()) is not None}
        if self._loose:
            states["parameters"] = {name: ref() for name, ref in self._loose.items()}
        weights = {
            f"{name}.safetensors": functools.partial(_write_weights, state)
            for name, state in states.items()
        }
        rest = {
            "optimizers": [optimizer.state_dict() for optimizer in optimizers],
            "paddle_rng": paddle.get_rng_state(),
            **host_random_state(),
        }
        summary = self.checkpoints.summary(watcher.loaders.counter.number, weights, optimizers)
        return {**weights, _STATE: functools.partial(_write_pickle, rest), **summary}


def _write_weights(state: Mapping[str, Any], file: BinaryIO) -> None:
    entries = {}
    for name, tensor in state.items():
        is_plain = isinstance(tensor, Tensor) and private.is_plain(tensor)
        if not is_plain or values.dtype_of(tensor) not in DTYPES:
            raise Unsavable(f"`{name}` is not a plain tensor")
        write = functools.partial(_write_elements, tensor)
        size = values.size_in_bytes(tensor)
        entries[name] = Entry(values.dtype_of(tensor), tuple(tensor.shape), size, write)
    write_tensors(file, entries, "paddle")


def _write_elements(tensor: Tensor, file: BinaryIO) -> None:
    file.write(tensor.numpy().tobytes())


def _write_pickle(state: Mapping[str, Any], file: BinaryIO) -> None:
    buffer = io.BytesIO()  # `paddle.save` takes no other kind of stream.
    paddle.save(state, buffer)
    file.write(buffer.getbuffer())


def _is_first_rank() -> bool:
    """A spawned process may learn its rank only after its imports."""
    return os.environ.get("PADDLE_TRAINER_ID", "0") == "0"
