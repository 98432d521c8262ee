"""Run a Paddle model so that it, its inputs and the random state stay as they were."""

from __future__ import annotations

import copy
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass
from typing import Any

import numpy as np
import paddle as _paddle

from firstfault.compare import metrics
from firstfault.compare.calls import Call, flattened
from firstfault.compare.job import one_line
from firstfault.compare.metrics import Array
from firstfault.errors import UsageError

paddle: Any = _paddle  # Its annotations do not describe the tensors of a dynamic graph.
VERSIONS = {"paddle": str(paddle.__version__)}


class PaddleCall(Call):
    KIND = paddle.Tensor


@dataclass(frozen=True)
class Side:
    model: Any
    call: PaddleCall

    @property
    def floor(self) -> float:
        tensors = [*self.model.parameters(), *self.call.tensors().values()]
        return max([metrics.SINGLE, *(metrics.roundoff(dtype_name(t)) for t in tensors)])

    def noise(self, outputs: metrics.Outputs) -> float:
        """How far its rounding takes it from the same model in float64."""
        call = self.call.map(lambda t: t.astype("float64") if paddle.is_floating_point(t) else t)
        try:
            model = fresh(self.model, share_parameters=False).to(dtype="float64")
            return metrics.rounding_noise(arrays_of(Side(model, call).run()), outputs)
        except Exception:  # Not every model runs in float64.
            return 0.0

    def run(
        self,
        watch: Callable[[Any, PaddleCall], AbstractContextManager[Any]] = lambda *_: nullcontext(),
        seed: int = 0,
    ) -> dict[str, Any]:
        model, call = fresh(self.model), self.call.map(lambda tensor: tensor.detach().clone())
        with seeded(seed), paddle.no_grad(), watch(model, call):
            return flattened(model(*call.args, **call.kwargs), paddle.Tensor)


def fresh(model: Any, *, share_parameters: bool = True) -> Any:
    """A copy for one run, so that caches and running statistics do not carry over to the next."""
    # Batch norm keeps its statistics in parameters that are not trained.
    shared = [p for p in model.parameters() if share_parameters and not p.stop_gradient]
    try:
        with paddle.utils.unique_name.guard():  # Copies would use up the names of later tensors.
            return copy.deepcopy(model, {id(parameter): parameter for parameter in shared})
    except Exception as error:
        raise UsageError(f"the model cannot be copied with deepcopy: {one_line(error)}") from None


@contextmanager
def seeded(seed: int = 0) -> Iterator[None]:
    states = paddle.get_rng_state("cpu"), paddle.get_rng_state()
    paddle.seed(seed)
    try:
        yield
    finally:
        paddle.set_rng_state(states[0], "cpu")
        paddle.set_rng_state(states[1])


def dtype_name(tensor: Any) -> str:
    return str(tensor.dtype).removeprefix("paddle.")


def as_array(tensor: Any) -> Array:
    is_half = dtype_name(tensor) in ("float16", "bfloat16")
    return np.asarray((tensor.astype("float32") if is_half else tensor).numpy())


def arrays_of(tensors: Mapping[str, Any]) -> dict[str, Array]:
    return {name: as_array(tensor) for name, tensor in tensors.items()}


def like(tensor: Any, array: Array) -> Any:
    return paddle.to_tensor(np.array(array, order="C"), place=tensor.place).astype(tensor.dtype)
