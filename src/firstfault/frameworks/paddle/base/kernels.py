"""What is known of each operation that the tape records."""

from __future__ import annotations

import re
from collections.abc import Callable
from enum import Enum, auto
from typing import Any


class Kind(Enum):
    PLAIN = auto()
    VIEW = auto()  # Its result may share the memory of its first operand.
    WRITE = auto()  # To its first operand.
    FLAG = auto()  # Sets `stop_gradient`.
    HOOK = auto()
    IMPORT = auto()  # Its result cannot be computed again: data from NumPy, or raw memory.
    BACKWARD = auto()
    PARTIAL_BACKWARD = auto()
    GET_GRADIENT = auto()
    SET_GRADIENT = auto()
    CUSTOM = auto()  # A PyLayer.
    COMPILED = auto()


CHANGES_OPERAND = (Kind.WRITE, Kind.FLAG, Kind.HOOK)
RUNS_USER_CODE = (Kind.CUSTOM, Kind.COMPILED)
OPERATORS = {
    "add": "add",
    "sub": "sub",
    "mul": "mul",
    "truediv": "div",
    "div": "div",
    "pow": "pow",
    "matmul": "matmul",
    "floordiv": "floor_divide",
    "mod": "remainder",
}
COMPARISONS = ("eq", "ne", "lt", "le", "gt", "ge")

# The rules' names for what Paddle calls otherwise.
_NEUTRAL = {
    "divide": "div",
    "multiply": "mul",
    "scale": "mul",
    "subtract": "sub",
    "add_n": "add",
    "elementwise_pow": "pow",
    "cast": "to_copy",
    "warpctc": "ctc_loss",
    "mean_all": "mean",
    **dict.fromkeys(("matmul", "linear", "linear_v2"), "mm"),
    **dict.fromkeys(("conv2d", "conv3d", "depthwise_conv2d"), "convolution"),
    "cross_entropy_with_softmax": "nll_loss",
}
_ELEMENTWISE = re.compile(
    r"add|sub|mul|div|pow|square|r?sqrt|reciprocal|log(2|10|1p|it)?|exp(m1)?|a?(sin|cos|tan)h?"
    r"|atan2|erfinv|abs|clip|maximum|minimum|remainder|floor_divide|where|masked_fill|to_copy"
    r"|sigmoid|softplus|lgamma|digamma|assign|clone|detach"
)
_VIEWS = re.compile(
    r"index|detach|data|contiguous|reshape|transpose|(un)?squeeze|flatten|(strided_)?slice|split"
    r"|split_with_num|unbind|view_\w+|as_strided|diagonal|expand|tensor_unfold|real|imag"
)
_RANDOM = re.compile(
    r"dropout|rand|uniform|gauss|bernoulli|multinomial|poisson$|exponential|binomial|gamma$"
    r"|dirichlet|gumbel|rrelu|^rnn|attn|attention|sampl|shuffle"
)
_COLLECTIVE = re.compile(r"^(c_|all_(gather|reduce|to)|p_(send|recv)|sync_|global_)|reduce_scatter")
# Gradient kernels run only inside backward, where nothing is taped.
_NEVER_CALLED = re.compile(r"_grad_?$")


class Kernel:
    def __init__(
        self,
        function: Callable[..., Any],
        name: str,
        kind: Kind | None = None,
        *,
        reflected: bool = False,
    ) -> None:
        self.function = function
        self.name = name
        self.kind = kind or _kind_of(name)
        self.reflected = reflected  # As in `1 / x`, whose operands arrive the other way round.
        self.is_random = self.kind in RUNS_USER_CODE or bool(_RANDOM.search(name))
        # Gets the call and its live arguments, before the operation runs.
        self.before: Callable[[Any, Any], None] | None = None

    @property
    def neutral(self) -> str:
        return neutral(self.name)

    @property
    def is_elementwise(self) -> bool:
        return bool(_ELEMENTWISE.fullmatch(self.neutral)) and self.name != "add_n"

    @property
    def is_collective(self) -> bool:
        return bool(_COLLECTIVE.search(self.name))


def neutral(name: str) -> str:
    return _NEUTRAL.get(name.rstrip("_"), name.rstrip("_"))


def is_taped(name: str) -> bool:
    return not _NEVER_CALLED.search(name)


def is_loss(op: str) -> bool:
    return bool(re.search(r"loss|cross_entropy|kl_div|square_error", op))


def _kind_of(name: str) -> Kind:
    if name.endswith("_"):
        return Kind.WRITE
    if name in ("empty", "empty_like"):
        return Kind.IMPORT
    return Kind.VIEW if _VIEWS.fullmatch(name) else Kind.PLAIN
