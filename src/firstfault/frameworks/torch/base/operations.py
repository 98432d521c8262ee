"""Sort PyTorch's functions by what the tape must do about them."""

from __future__ import annotations

import re
from collections.abc import Callable
from enum import Enum, auto
from typing import Any, NamedTuple

import torch


class Kind(Enum):
    IGNORED = auto()  # Shapes, flags and the like.
    PURE = auto()
    WRITE = auto()  # Changes its first argument.
    DECORATE = auto()  # Changes how autograd treats its first argument.
    ALIAS = auto()  # Shares memory with its argument without being a view of it.
    FROM_HOST = auto()  # Builds a tensor from Python or NumPy data.
    READ = auto()  # Hands values to Python.
    TEST = auto()  # Asks whether values are finite.
    GET_GRAD = auto()
    SET_GRAD = auto()
    SET_DATA = auto()
    BACKWARD = auto()
    GRADIENT_EDIT = auto()  # Clipping or clearing.
    MODULE = auto()
    OPAQUE = auto()  # A custom autograd function, or a compiled one.


GRADIENT_KINDS = (Kind.BACKWARD, Kind.GRADIENT_EDIT, Kind.SET_GRAD)


class Function(NamedTuple):
    name: str
    kind: Kind
    random: bool = False
    is_loss: bool = False
    decides: bool = False  # Turns scores into a choice, and so hides a NaN.
    partial: bool = False  # Can be undefined or overflow.
    examined: bool = False  # One of the last three, or a test: `Suspicions` wants to see it.
    is_compiled: bool = False


_BY_NAME = {
    name: kind
    for kind, names in {
        Kind.IGNORED: (
            "size dim ndimension numel nelement stride storage_offset element_size data_ptr "
            "get_device is_contiguous is_floating_point is_complex is_shared is_pinned "
            "untyped_storage share_memory_ __len__ __hash__ __dir__ __deepcopy__ "
            "__reduce_ex__ __setstate__ __delete__ _set_grad_enabled _parse_to device "
            "_has_compatible_shallow_copy_type _record_function_enter_new _record_function_exit "
            "register_post_accumulate_grad_hook"
        ),
        Kind.WRITE: (
            "__setitem__ __iadd__ __isub__ __imul__ __idiv__ __itruediv__ __ifloordiv__ __imod__ "
            "__ipow__ __iand__ __ior__ __ixor__ __ilshift__ __irshift__"
        ),
        Kind.DECORATE: "requires_grad_ register_hook retain_grad detach_",
        Kind.ALIAS: "detach",
        Kind.FROM_HOST: "tensor as_tensor asarray new_tensor",
        Kind.READ: "item tolist numpy __float__ __format__ __repr__ __array__ __bool__ __int__",
        Kind.TEST: "isnan isinf isfinite isposinf isneginf nan_to_num nanmean nansum nanmedian",
        Kind.BACKWARD: "backward grad",
    }.items()
    for name in names.split()
}
_GETTERS = {"grad": Kind.GET_GRAD, "_grad": Kind.GET_GRAD, "data": Kind.ALIAS}
_GETTERS |= dict.fromkeys(("T", "mT", "H", "mH", "real", "imag"), Kind.PURE)
_SETTERS = {"grad": Kind.SET_GRAD, "_grad": Kind.SET_GRAD, "data": Kind.SET_DATA}
_SETTERS |= {"requires_grad": Kind.DECORATE}
_OPERATORS = {"truediv": "div", "getitem": "index", "setitem": "index_put", "floordiv": "div"}

_RANDOM = re.compile(
    r"rand|normal_?$|uniform|dropout|bernoulli|multinomial|gumbel|poisson$|exponential|geometric"
    r"|cauchy|gamma$|dirichlet|binomial|rrelu|attention|fractional|orthogonal|lstm|gru|rnn"
)
_LOSS = re.compile(r"_loss$|cross_entropy|kl_div")
_DECIDES = re.compile(r"(arg)?(max|min|sort)|topk|[gl][te]|round|sign")
_PARTIAL = re.compile(r"(div|true_divide|log|log2|log10|log1p|r?sqrt|pow|exp|acos|asin|half)_?")
_MOST_KNOWN = 4096

KNOWN: dict[Any, Function] = {}


def classify(function: Callable[..., Any]) -> Function:
    if function not in KNOWN:
        if len(KNOWN) >= _MOST_KNOWN:
            KNOWN.clear()
        KNOWN[function] = _describe(function)
    return KNOWN[function]


def is_loss(name: str) -> bool:
    return bool(_LOSS.search(name))


def _describe(function: Callable[..., Any]) -> Function:
    raw = str(getattr(function, "__name__", type(function).__name__)).partition(".")[0]
    if raw in ("__get__", "__set__"):
        attribute = getattr(getattr(function, "__self__", None), "__name__", "")
        table = _GETTERS if raw == "__get__" else _SETTERS
        return Function(attribute, table.get(attribute, Kind.IGNORED))
    in_place = raw.endswith("_") and not raw.endswith("__")
    kind = _BY_NAME.get(raw, Kind.WRITE if in_place else Kind.PURE)
    if str(getattr(function, "__module__", "")).startswith(torch.distributed.__name__):
        kind = Kind.IGNORED  # A collective is never replayed.
    name = _users_name(raw)
    found = Function(
        name,
        kind,
        random=bool(_RANDOM.search(name)),
        is_loss=is_loss(name),
        decides=bool(_DECIDES.fullmatch(name)),
        partial=bool(_PARTIAL.fullmatch(name)),
    )
    examined = kind is Kind.TEST or found.is_loss or found.decides or found.partial
    return found._replace(examined=examined)


def _users_name(raw: str) -> str:
    if not raw.startswith("__"):
        return re.sub(r"^(linalg|special|fft)_", "", raw)
    name = raw.strip("_")
    name = re.sub(r"^[ri](?=add|sub|mul|div|truediv|floordiv|pow|matmul|mod)", "", name)
    return _OPERATORS.get(name, name)
