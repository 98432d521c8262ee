"""Fixes that change one expression of the program.

A change is a template of Python source. The same template is evaluated in a replay and pasted into
the user's line, so that what is verified is what is printed.
"""

from __future__ import annotations

import functools
import math
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from numbers import Real
from typing import Any, ClassVar

from firstfault.findings import Edit
from firstfault.observations.candidates import AddEpsilon, CandidateFix, Clamp, UseLogSoftmax
from firstfault.observations.dialect import Dialect
from firstfault.training.trials import PreparedFix
from firstfault.watched.sites import Span
from firstfault.watched.source_file import literal

Key = int | str | tuple[int, int]  # A place, a keyword, or a part of the tuple at a place.

SAFE_MEAN = "divide the sum by a count of at least 1, so that an empty mean is 0"
_DIVISOR = "the divisor"
_compiled = functools.cache(lambda source: compile(source, "<template>", "eval"))


@dataclass(frozen=True)
class Rewrite:
    """One expression of the program, as if its source had been changed."""

    span: Span
    op: str
    operands: Mapping[Key, str] = field(default_factory=dict)  # `{0}` is the operand.
    keywords: Mapping[str, Any] = field(default_factory=dict)
    result: str = "{call}"  # `{0}` and `{1}` are the operands.
    names: ClassVar[dict[str, Any]] = {}  # That its templates may use.

    def evaluate(self, function: Any, args: Any, kwargs: Any, is_reflected: bool) -> Any:
        """A reflected function, as in `1 / x`, takes its operands the other way round."""
        order = -1 if is_reflected else 1
        written = args[::order]
        changed, kwargs = self.arguments_for(written, kwargs)
        call = function(*changed[::order], **kwargs) if "{call}" in self.result else None
        return self._value(self.result, written, call)

    def arguments_for(self, args: Any, kwargs: Any) -> tuple[Any, Any]:
        args = list(args)
        kwargs = {**kwargs, **self.keywords}
        for key, template in self.operands.items():
            if isinstance(key, tuple):
                parts = list(args[key[0]])
                parts[key[1]] = self._value(template, [parts[key[1]]])
                args[key[0]] = tuple(parts)
            else:
                holder = kwargs if isinstance(key, str) else args
                holder[key] = self._value(template, [holder[key]])
        return args, kwargs

    def _value(self, template: str, operands: Sequence[Any], call: Any = None) -> Any:
        """Templates are our own text, and numbers."""
        code = _compiled(template.format("operands[0]", "operands[1]", call="call"))
        return eval(code, {**self.names, "operands": operands, "call": call})


class Expression(ABC):
    """The operation that a fix is about, as the user wrote it. An adapter knows its operands."""

    dialect: ClassVar[Dialect]

    def __init__(self, span: Span, op: str) -> None:
        self.span = span
        self.op = op

    @abstractmethod
    def operand(self, key: Key) -> Any:
        """A plain number as it is, and a tensor in any form."""

    @abstractmethod
    def is_count(self, operand: Any) -> bool:
        """Whether it is a tensor of whole numbers."""

    @abstractmethod
    def rewritten(self, summary: str, **changes: Any) -> PreparedFix | None:
        """`changes` are fields of `Rewrite`."""

    def fixed_by(self, candidate: CandidateFix) -> PreparedFix | None:
        match candidate:
            case Clamp(key, low, high):
                return self._clamped(key, low, high)
            case AddEpsilon(key, epsilon):
                role = self._role(key)
                operand = self.operand(key)
                is_count = operand >= 0 if type(operand) is int else self.is_count(operand)
                if role == _DIVISOR and is_count:
                    return self._clamped(key, 1, None)
                summary = f"add an epsilon of {literal(epsilon)} to {role}"
                return self.rewritten(summary, operands={key: f"({{0}} + {literal(epsilon)})"})
            case UseLogSoftmax(dim):
                summary = "take `log_softmax` of the scores, in place of `log`"
                return self.rewritten(summary, result=self.dialect.log_softmax.format("{0}", dim))
        return None

    def as_fix(self, summary: str, change: Any, edits: tuple[Edit, ...]) -> PreparedFix:
        where = "" if edits else f" (reached from line {self.span.line})"
        return PreparedFix(summary + where, change, edits)

    def _role(self, key: Key) -> str:
        if self.op.rstrip("_") in ("div", "true_divide", "divide") and key == 1:
            return _DIVISOR
        return f"the {'exponent' if self.op.startswith('exp') else 'operand'} of `{self.op}`"

    def _clamped(self, key: Key, low: float | None, high: float | None) -> PreparedFix | None:
        bounds = {name: literal(n) for name, n in (("min", low), ("max", high)) if n is not None}
        operand = self.operand(key)
        if not isinstance(operand, Real):
            arguments = ", ".join(f"{name}={n}" for name, n in bounds.items())
            template = f"{{0}}.{self.dialect.clamp}({arguments})"
        elif math.isinf(operand):
            template = f"({next(iter(bounds.values()))})"
        else:
            template = "{0}"
            for name, n in bounds.items():
                template = f"{'max' if name == 'min' else 'min'}({template}, {n})"
        limits = (f"at {'least' if name == 'min' else 'most'} {n}" for name, n in bounds.items())
        summary = f"clamp {self._role(key)} to {' and '.join(limits)}"
        if "softmax" in self.op:
            summary += ", so that a fully masked row gets equal weights"
        return self.rewritten(summary, operands={key: template})
