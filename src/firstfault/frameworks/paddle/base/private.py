"""Everything of Paddle's that is not public. `probe` says at start-up whether it is there."""

from __future__ import annotations

import inspect
import sys
from contextlib import nullcontext
from types import BuiltinFunctionType, FrameType, ModuleType
from typing import Any

import paddle
from paddle import Tensor, _C_ops, _legacy_C_ops
from paddle.amp.grad_scaler import AmpScaler
from paddle.base import core
from paddle.base.framework import EagerParamBase
from paddle.io.dataloader import dataloader_iter
from paddle.io.dataloader.collate import default_collate_fn, default_convert_fn
from paddle.jit.dy2static.program_translator import StaticFunction
from paddle.nn.clip import GradientClipBase

Parameter: Any = EagerParamBase  # BatchNorm's statistics are of this type too.
Scaler: Any = AmpScaler
Compiled: Any = StaticFunction
Clipper: Any = GradientClipBase
ENGINE: Any = core.eager
BACKWARD, PARTIAL_BACKWARD = "run_backward", "run_partial_grad"
GET_ITEM, SET_ITEM, ADD_HOOK = "_getitem_dygraph", "_setitem_dygraph", "_register_grad_hook"
COPY_TO, ALIAS, READ_ELEMENT = "_copy_to", "_new_shared_tensor", "_getitem_from_offset"
CHOOSE_KERNEL = "_use_gpudnn"  # It gives a new tensor, as before adaptive pooling.
OWN_CLIPPER = "_grad_clip"
CLIP, APPLY_UPDATE = "_dygraph_clip", "_apply_optimize"
HOOK_METHODS = {
    "_forward_post_hooks": "register_forward_post_hook",
    "_forward_pre_hooks": "register_forward_pre_hook",
}
CORE: Any = core
WORKER_SIGNAL_SETUP = "_set_process_signal_handler"
LOADER_ITERATORS: tuple[Any, ...] = (
    dataloader_iter._DataLoaderIterSingleProcess,
    dataloader_iter._DataLoaderIterMultiProcess,
)
COLLATE, CONVERT = default_collate_fn, default_convert_fn
# For each optimizer's argument that picks parameters: where it is kept, and whether a true answer
# means that the parameter decays.
DECAY_FILTERS = {
    "apply_decay_param_fun": ("_apply_decay_param_fun", True),
    "exclude_from_weight_decay_fn": ("_exclude_from_weight_decay_fn", False),
}
_UPDATE_METHODS = ("_append_optimize_op", "_create_optimization_pass", APPLY_UPDATE)
_LAYER_CALL = paddle.nn.Layer.__call__.__code__

squared_norm = _C_ops.squared_l2_norm
stack = _C_ops.stack
own_gradient = Tensor._grad_ivar
add_hook = Tensor._register_grad_hook


def probe() -> None:
    """Raises AttributeError for what is missing."""
    wanted = {
        Tensor: (GET_ITEM, SET_ITEM, COPY_TO, READ_ELEMENT, "_is_initialized", "grad_"),
        ENGINE: (BACKWARD, PARTIAL_BACKWARD),
        core: (WORKER_SIGNAL_SETUP, "set_num_threads"),
        Clipper: (CLIP,),
        paddle.optimizer.Optimizer: (*_UPDATE_METHODS, "_get_auxiliary_var"),
    }
    for owner, names in wanted.items():
        for name in names:
            getattr(owner, name)


def kernels() -> dict[str, Any]:
    """The functions through which Paddle's Python reaches its operations."""
    found = {**vars(_legacy_C_ops), **vars(_C_ops)}
    return {name: f for name, f in found.items() if type(f) is BuiltinFunctionType}


def own_modules() -> list[ModuleType]:
    """Those that may have bound a kernel to a name of their own, for the dynamic graph."""
    return [
        module
        for name, module in list(sys.modules.items())
        if name.partition(".")[0] == "paddle" and type(module) is ModuleType
        if "libpaddle" not in name and name != "paddle._pir_ops"
    ]


def publish_as_kernel(wrapper: Any, name: str) -> None:
    """So that pickle finds it again."""
    wrapper.__module__, wrapper.__qualname__ = _C_ops.__name__, name


def dense(tensor: Tensor) -> Tensor | None:
    """Its elements, as an ordinary tensor on this rank."""
    if tensor.is_dense():
        return tensor if tensor._is_initialized() else None
    if tensor.is_selected_rows():
        return dense(tensor._get_tensor_from_selected_rows()) if tensor._is_initialized() else None
    return dense(tensor._local_value()) if tensor.is_dist() and tensor._is_initialized() else None


def is_plain(tensor: Tensor) -> bool:
    return bool(tensor.is_dense() and tensor._is_initialized())


def gradient(parameter: Tensor) -> Tensor | None:
    main = vars(parameter).get("main_grad")  # Where mixed precision keeps it in float32.
    return own_gradient(parameter) if main is None else main


def groups(optimizer: Any) -> list[dict[str, Any]]:
    """Empty for an optimizer that was given a plain list."""
    given = vars(optimizer).get("_param_groups")
    return given if given and isinstance(given[0], dict) else []


def parameters(optimizer: Any) -> list[Tensor]:
    if found := groups(optimizer):
        return [parameter for group in found for parameter in group["params"]]
    return vars(optimizer).get("_param_groups") or []


def group_defaults(optimizer: Any) -> dict[str, Any]:
    """The keys that the optimizer reads in a group, apart from the rate."""
    return {"weight_decay": None, "grad_clip": None, **vars(optimizer).get("_default_dict", {})}


def clippers(optimizer: Any) -> list[Any]:
    held = [group.get("grad_clip") for group in groups(optimizer)]
    return [c for c in (vars(optimizer).get(OWN_CLIPPER), *held) if c is not None]


def is_stock(thing: Any) -> bool:
    return type(thing).__module__.startswith("paddle.")


def schedule(optimizer: Any) -> Any:
    """A scheduler, or a number."""
    return vars(optimizer).get("_learning_rate")


def rate(optimizer: Any) -> float | None:
    if isinstance(optimizer, paddle.optimizer.LBFGS):
        return float(optimizer.learning_rate)
    given = schedule(optimizer)
    base = getattr(given, "last_lr", given)
    return float(base) if isinstance(base, float | int) else None


def rate_factor(parameter: Tensor) -> float:
    factor = (vars(parameter).get("optimize_attr") or {}).get("learning_rate", 1.0)
    return float(factor) if isinstance(factor, float | int) else 1.0


def coefficient(decay: Any) -> float | None:
    """Of a weight decay, be it a number or a regularizer."""
    number = getattr(decay, "_coeff", decay)
    return float(number) if isinstance(number, float | int) and type(number) is not bool else None


def decay(optimizer: Any) -> float:
    """The largest that any of its parameters is set to get."""
    state = vars(optimizer)
    names = ("_weight_decay", "_lamb_weight_decay", "regularization", "_regularization_coeff")
    given = [
        group.get("weight_decay", group.get("lamb_weight_decay")) for group in groups(optimizer)
    ]
    return max(coefficient(value) or 0.0 for value in given or map(state.get, names))


def settings_of(optimizer: Any) -> dict[str, Any]:
    """By the names of its constructor's arguments."""
    arguments = inspect.signature(type(optimizer)).parameters
    kept = {name.lstrip("_"): value for name, value in vars(optimizer).items()}
    own = {name: value for name, value in kept.items() if name in arguments and name != "name"}
    return {**own, "learning_rate": rate(optimizer), "weight_decay": decay(optimizer)}


def epsilon(optimizer: Any) -> float | None:
    value = vars(optimizer).get("_epsilon")
    return float(value) if isinstance(value, float | int) else None


def writes_bad_gradients(optimizer: Any) -> bool:
    """Known of Paddle's own. Rprop takes only signs, and clipping by value tames an infinity."""
    methods = (getattr(type(optimizer), name) for name in _UPDATE_METHODS)
    by_norm = (paddle.nn.ClipGradByGlobalNorm, paddle.nn.ClipGradByNorm)
    return (
        all(method.__module__.startswith("paddle.optimizer.") for method in methods)
        and not isinstance(optimizer, paddle.optimizer.Rprop)
        and all(type(clipper) in by_norm for clipper in clippers(optimizer))
    )


def scaler_overflowed(optimizer: Any) -> bool:
    """A GradScaler calls the optimizer despite an overflow, and tells it to do nothing."""
    return bool(vars(optimizer).get("_auxiliary_vars", {}).get("found_inf"))


def loss_scale(scaler: Any) -> float:
    return float(scaler._scale.item())


def state_of(optimizer: Any, parameter: Tensor) -> dict[str, Tensor]:
    held = optimizer._accumulators.items()
    return {name: each[parameter.name] for name, each in held if parameter.name in each}


def state_holders(optimizer: Any) -> list[Any]:
    """The dicts and sets whose contents an update changes."""
    accumulators = optimizer._accumulators
    more = ("_master_weights", "_already_create_accumulator", "state")
    return [accumulators, *accumulators.values(), *(vars(optimizer).get(n, {}) for n in more)]


def has_state(optimizer: Any) -> bool:
    """Of its own updates, or loaded and waiting for the first."""
    return any(optimizer._accumulators.values()) or bool(optimizer._accumulators_holder)


def children(layer: Any) -> dict[str, Any]:
    return {
        n: child for n, child in vars(layer).get("_sub_layers", {}).items() if child is not None
    }


def tensors_of(layer: Any) -> dict[str, dict[str, Any]]:
    """By role. BatchNorm registers its statistics as parameters."""
    parameters = dict(vars(layer).get("_parameters", {}))
    statistics = {n: parameters.pop(n) for n in ("_mean", "_variance") if n in parameters}
    return {"parameter": parameters, "buffer": {**statistics, **vars(layer).get("_buffers", {})}}


def kept_arguments(layer: Any) -> dict[str, Any]:
    """What one of Paddle's layers remembers of its constructor's arguments, by their names."""
    own = vars(layer)
    kept = {name.lstrip("_"): v for name, v in own.items() if name not in ("_dtype", "_weight")}
    if isinstance(layer, paddle.nn.Linear):
        kept["in_features"], kept["out_features"] = layer.weight.shape
    elif isinstance(layer, paddle.nn.BatchNorm):
        kept["num_channels"] = layer._mean.shape[0]
    elif len(own.get("_normalized_shape", ())) == 1:
        kept["normalized_shape"] = own["_normalized_shape"][0]
    elif own.get("num_directions") == 2:
        kept["direction"] = "bidirect"
    return kept


def layer_call_in(frame: FrameType) -> tuple[Any, Any, Any] | None:
    """The layer that this frame calls, and its arguments."""
    held = frame.f_locals if frame.f_code is _LAYER_CALL else None
    return (held["self"], held["inputs"], held["kwargs"]) if held else None


def is_compiler_or_layer(frame: FrameType) -> bool:
    return frame.f_code is _LAYER_CALL or frame.f_globals.get("__name__") == Compiled.__module__


def stop_compiling() -> None:
    Compiled.__call__ = lambda self, /, *args, **kwargs: self.dygraph_function(*args, **kwargs)


def use_one_thread() -> None:
    """A fork lacks the others."""
    core.set_num_threads(1)


def as_plain_call(args: Any) -> tuple[Any, Any] | None:
    """For a call of `to_static` code or of `recompute`: the user's function, and its arguments."""
    subject = args[0]
    if isinstance(subject, Compiled):
        return subject.dygraph_function, args[1:]
    if subject.__name__ == "RecomputeFunction" and subject.__module__.startswith("paddle."):
        return args[1], args[subject.forward.__code__.co_argcount :]  # Past its settings.
    return None


def is_on_host() -> bool:
    return bool(paddle.get_device() == "cpu")


def has_peers() -> bool:
    return bool(paddle.distributed.is_initialized() and paddle.distributed.get_world_size() > 1)


def dynamic_mode() -> Any:
    """Paddle leaves it at exit, before the last checkpoint is written."""
    return nullcontext() if paddle.in_dynamic_mode() else paddle.base.dygraph.guard()
