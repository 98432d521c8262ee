"""Where an operand outside an operation's domain came from.

One that only touches the edge, by rounding or underflow, is cured by an epsilon or a clamp. Any
other is bad data or a missing step, and a guard would only hide it.
"""

from __future__ import annotations

import math
import re
from dataclasses import dataclass, replace
from enum import Enum, auto

from firstfault.observations.dialect import Dialect
from firstfault.observations.nonfinite import Operand, Operation
from firstfault.rules import mechanisms, words
from firstfault.rules.mechanisms import Mechanism
from firstfault.rules.words import number

_DOMAINS = {
    **dict.fromkeys(("log", "log2", "log10", "sqrt", "rsqrt", "xlogy"), (0.0, math.inf)),
    **dict.fromkeys(("acos", "asin", "atanh", "erfinv"), (-1.0, 1.0)),
    "log1p": (-1.0, math.inf),
    "acosh": (1.0, math.inf),
    "logit": (0.0, 1.0),
}
_ROUNDING = {"float16": 4e-3, "bfloat16": 3e-2}  # Four units in the last place.
_ROUNDING_OTHERWISE = 1e-5  # Eighty of float32's, as a long sum gathers.
_LEARNED_SLACK = 0.01  # Of its range: a layer may have run in bfloat16, whose unit is 0.008.
_GAP = 0.01  # Of their range. Values that fade out towards 0 come closer than this.
_GAP_IN_SPACINGS = 2  # An even spread that starts at 0 leaves a gap of about one.
_SMALLEST_HIGH_MARKER = 99  # Below this, a positive number is an ordinary value.
_SELECTIONS = re.compile(r"index(_select|_put)?|gather|cat|stack|to|float|cast|astype|(to_)?tensor")
_LOG_SOFTMAX_DIMS = {"nll_loss": 1, "kl_div": -1, "ctc_loss": -1}


class Kind(Enum):
    MARKER = auto()  # One round value of the data, such as -999.
    ZERO = auto()  # In the data, far from all its other values.
    DATA = auto()  # Other values that no weight had a part in.
    UNBOUNDED = auto()  # A model's result, which nothing keeps inside the domain.


@dataclass(frozen=True)
class Stray:
    kind: Kind
    operand: Operand
    low: float  # The domain.
    high: float


def stray_operand(first_op: Operation, turned: Operation | None = None) -> Stray | None:
    """None if the operand is inside the domain or only at its edge."""
    if (first_op.backward and not first_op.hand_written) or first_op.circumstance:
        return None
    if (found := _domain(first_op)) is None:
        return None
    operand, low, high = found
    value = operand.value
    if value is None or operand.low is None or operand.high is None or not math.isfinite(value):
        return None
    is_edge = low <= value <= high
    if not operand.learned and _stands_apart(operand, low, high):
        # A logarithm of 0 that is then multiplied by 0 is a term that should vanish.
        is_used = math.isinf(first_op.result.value) and not (turned and turned.kernel == "mul")
        is_odd = operand.raw is not None and not 0 <= operand.raw < _SMALLEST_HIGH_MARKER
        if is_odd and (is_used or not is_edge):
            return Stray(Kind.MARKER, operand, low, high)
        if operand.raw == value == 0 and is_used and _is_far_from_zero(operand):
            return Stray(Kind.ZERO, operand, low, high)
    slack = _ROUNDING.get(operand.dtype or "", _ROUNDING_OTHERWISE) * max(1.0, operand.terms)
    if operand.learned and operand.name is None:
        slack = max(slack, _LEARNED_SLACK * max(abs(operand.low), abs(operand.high)))
    if mechanisms.is_overflow(first_op):
        slack = high  # An exponent that creeps up to its limit may pass it in one update.
    if max(low - operand.low, operand.high - high) <= slack:
        return None
    return Stray(Kind.UNBOUNDED if operand.learned else Kind.DATA, operand, low, high)


def log_softmax_dim(first_op: Operation) -> int | None:
    """Set if this `log` feeds a loss that takes log-probabilities, and is not the second one."""
    maker = first_op.operands[0].maker if first_op.operands else None
    is_first = first_op.op == "log" and not (maker and "log" in maker.op)
    return _LOG_SOFTMAX_DIMS.get(first_op.used_by or "") if is_first else None


def explain(first_op: Operation, turned: Operation | None = None) -> Mechanism:
    """The operation's own mechanism, with the cause behind its operand if that is a stray."""
    mechanism, stray = mechanisms.explain(first_op), stray_operand(first_op, turned)
    if stray is None:
        return mechanism
    verdict, why, fix = (_of_model if stray.kind is Kind.UNBOUNDED else _of_data)(first_op, stray)
    return replace(
        mechanism,
        verdict=verdict,
        why=words.sentences(mechanism.why, why),
        fix=mechanism.fix if first_op.kernel == "xlogy" and stray.kind is not Kind.MARKER else fix,
        culprit=stray.operand,
    )


def _domain(first_op: Operation) -> tuple[Operand, float, float] | None:
    kernel, operands = first_op.kernel, first_op.operands
    place = int(kernel in ("xlogy", "div"))
    if place >= len(operands):
        return None
    operand = operands[place]
    if kernel in ("div", "reciprocal"):
        return (operand, -math.inf, math.inf) if operand.value == 0 else None
    if kernel in ("exp", "expm1") and (largest := words.LARGEST.get(first_op.result.dtype)):
        return operand, -math.inf, math.log(largest)
    if kernel == "pow" and len(operands) > 1 and math.isnan(first_op.result.value):
        return operand, 0.0, math.inf
    return (operand, *_DOMAINS[kernel]) if kernel in _DOMAINS else None


def _stands_apart(operand: Operand, low: float, high: float) -> bool:
    """One round number of the data, among others that vary and are all inside the domain."""
    if operand.raw is None or abs(operand.raw - round(operand.raw, 1)) > 1e-6 * abs(operand.raw):
        return False
    if operand.others is None:
        return operand.raw not in (0, -1)
    least, most = operand.others
    is_binary = least == most and operand.raw in (0, -1)
    return low <= least and most <= high and not is_binary


def _is_far_from_zero(operand: Operand) -> bool:
    is_given = operand.maker is None or _SELECTIONS.fullmatch(operand.maker.op)
    if not (is_given and operand.others):
        return False
    least, most = operand.others
    spacing = (most - least) / max(1, math.prod(operand.shape) - operand.alike)
    # Among shares and probabilities, 0 is an ordinary value.
    return most > 1 and least >= max(_GAP * most, _GAP_IN_SPACINGS * spacing)


def _span(low: float | None, high: float | None) -> str:
    return f"from {number(low)} to {number(high)}"


def _of_data(first_op: Operation, stray: Stray) -> tuple[str, str, str]:
    operand, op = stray.operand, mechanisms.written_op(first_op)
    holder = f"`{operand.name}`" if operand.name else "the data"
    if stray.kind is Kind.DATA:
        is_given = operand.maker is None or _SELECTIONS.fullmatch(operand.maker.op)
        fix = "Correct or drop those values where the data is loaded"
        if not is_given:
            fix = f"Correct the step that takes the values out of range, or apply `{op}` before it"
        return (
            f"{holder} is out of its range",
            f"The operand runs {_span(operand.low, operand.high)}, which is more than rounding, "
            "and no weight of this step has a part in it.",
            f"{fix}; if they are valid, use a function that is defined for them.",
        )
    raw = f"{operand.raw or 0:g}"
    turned = "" if operand.raw == operand.value else f", which became {number(operand.value)}"
    others = f" The others run {_span(*operand.others)}." if operand.others else ""
    why = (
        f"{operand.alike:,} of its {words.count(math.prod(operand.shape), 'element')} entered as "
        f"exactly {raw}{turned}, and no weight has a part in them.{others}"
    )
    fix = (
        f"If {raw} marks a missing value, drop those samples or fill in real values where the "
        "data is loaded."
    )
    if stray.kind is Kind.ZERO:
        real = "use `log1p`" if first_op.kernel.startswith("log") else "do not divide by this data"
        return f"{holder} holds 0", why, f"{fix} If it is a real value, {real}."
    return f"{holder} holds {raw}", why, f"{fix} Bounding it would train on a made-up value."


def _of_model(first_op: Operation, stray: Stray) -> tuple[str, str, str]:
    operand = stray.operand
    subject = f"`{operand.name}`" if operand.name else "its operand"
    why = f"It depends on the weights and runs {_span(operand.low, operand.high)}"
    if stray.low == -math.inf:
        return (
            f"{subject} is far too large",
            f"{why}, where {number(stray.high)} is the most that fits.",
            "Scale down what makes the exponent this large, or use a form that never computes "
            "the power: `softmax`, `logsumexp`, `softplus` or `sigmoid`.",
        )
    bounds = f"above {number(stray.low)}"
    if stray.high < math.inf:
        bounds = f"between {number(stray.low)} and {number(stray.high)}"
    return (
        f"nothing keeps {subject} {bounds}",
        f"{why}, which is more than rounding.",
        _missing_step(first_op, stray, first_op.dialect),
    )


def _missing_step(first_op: Operation, stray: Stray, dialect: Dialect) -> str:
    maker = stray.operand.maker
    if stray.high == 1:
        if stray.low == 0:
            return "Take the `sigmoid` of the scores first."
        return "For a cosine, normalise both vectors before their product; otherwise use `tanh`."
    if not first_op.kernel.startswith("log") or stray.operand.name:
        return "Make it positive by construction: pass it through `F.softplus` or `exp` first."
    if maker and maker.op in ("log_softmax", dialect.log_sigmoid):
        return f"`{maker.op}` has taken the logarithm already: leave out `{first_op.op}`."
    if first_op.used_by in ("cross_entropy", "binary_cross_entropy_with_logits"):
        return f"`{first_op.used_by}` takes the scores as they are: leave out `{first_op.op}`."
    if log_softmax_dim(first_op) is not None:
        return f"`{first_op.used_by}` takes log-probabilities: use `log_softmax` in place of `log`."
    return (
        "Add the step that makes it positive. For class scores use `log_softmax` in place of "
        f"`log`, for one score `F.{dialect.log_sigmoid}`, and for a scale `F.softplus` first."
    )
