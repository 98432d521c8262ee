"""Whether a line, as it runs, tests a number for NaN or infinity.

`math.isnan(x)` and `x != x` call nothing that could be patched. So the names that the line loads
are looked up in its frame: what counts is the function that it calls, and the value that it gives.
"""

from __future__ import annotations

import dis
import functools
import inspect
import math
import sys
from collections import defaultdict
from collections.abc import Iterator, Mapping
from types import CodeType, FrameType, FunctionType, ModuleType
from typing import Any, NamedTuple

from firstfault.watched import sites

_TESTS = (
    *("isnan", "isinf", "isfinite", "isposinf", "isneginf", "isna", "isnull", "notna"),
    *("nan_to_num", "nanmean", "nansum", "nanmedian", "nanmin", "nanmax", "nanstd"),
)
_OF_NUMBERS = ("math", "cmath", "numpy", "pandas")  # A framework's own tests are on the tape.
_VARIABLES = ("LOAD_FAST", "LOAD_NAME", "LOAD_GLOBAL", "LOAD_DEREF")
_HELPER_DEPTH = 2  # As from a loop to its logging function, and from there to `is_bad`.
_UNKNOWN = object()
_holders: dict[tuple[CodeType, int, int], bool] = {}

Path = tuple[str, ...]  # A variable, and the attributes that are taken from it.


class _Line(NamedTuple):
    loads: list[Path]
    compared_with_itself: list[Path]
    jumps: list[range]  # The offsets that its conditions may skip.


def may_test(frame: FrameType | None) -> bool:
    """Whether a test stands in the user's running functions, or in a helper. It may never run."""
    for caller in filter(sites.is_users, sites.frames_from(frame)):
        if _holds_test(caller.f_code, _scope(caller), _HELPER_DEPTH):
            return True
    return False


def helpers(frame: FrameType) -> list[CodeType]:
    """The user's functions that this frame's line names, and that may test."""
    line = _lines(frame.f_code).get(frame.f_lineno)
    return [*_helpers(line, _scope(frame), _HELPER_DEPTH)] if line else []


def is_testing(frame: FrameType) -> bool:
    """Whether the line that this frame is at tests a value that is not finite."""
    line = _lines(frame.f_code).get(frame.f_lineno)
    return line is not None and _tests_bad_value(line, _scope(frame))


def has_led_here(frame: FrameType | None) -> bool:
    """Whether a running line of the user's, or a condition that it is under, is such a test."""
    return any(
        _tests_bad_value(line, _scope(caller))
        for caller in filter(sites.is_users, sites.frames_from(frame))
        for line in _leading_to(caller.f_code, caller.f_lasti, caller.f_lineno)
    )


def has_raised(frame: FrameType, offset: int, number: int) -> bool:
    """The same for a `raise` or an `assert`. A test of a tensor inside a module counts too."""
    return any(
        _tests_bad_value(line, _scope(frame)) or any(path[-1] in _TESTS for path in line.loads)
        for line in _leading_to(frame.f_code, offset, number)
    )


def _leading_to(code: CodeType, offset: int, number: int) -> Iterator[_Line]:
    for own, line in _lines(code).items():
        if own == number or any(offset in skipped for skipped in line.jumps):
            yield line


def _tests_bad_value(line: _Line, scope: Mapping[str, Any]) -> bool:
    if not _has_test(line, scope):
        return False
    values = (_value(path, scope) for path in line.compared_with_itself or line.loads)
    operands = [v for v in values if not (callable(v) or type(v) in (str, ModuleType))]
    return not operands or not all(map(_is_finite, operands))


def _has_test(line: _Line, scope: Mapping[str, Any]) -> bool:
    for function in (_value(path, scope) for path in line.loads):
        modules = (sys.modules.get(name) for name in _OF_NUMBERS) if callable(function) else ()
        if any(function is vars(m).get(name) for m in modules if m for name in _TESTS):
            return True
    return bool(line.compared_with_itself)


def _holds_test(code: CodeType, scope: Mapping[str, Any], depth: int) -> bool:
    key = (code, depth, len(scope))  # A variable that is set later may lead to a helper.
    if key not in _holders:
        _holders[key] = any(
            _has_test(line, scope) or any(_helpers(line, scope, depth))
            for line in _lines(code).values()
        )
    return _holders[key]


def _helpers(line: _Line, scope: Mapping[str, Any], depth: int) -> Iterator[CodeType]:
    for function in (_value(path, scope) for path in line.loads if depth):
        code = function.__code__ if type(function) is FunctionType else None
        is_users = code and sites.owner(code.co_filename) == sites.USER
        if code and is_users and _holds_test(code, function.__globals__, depth - 1):
            yield code


def _is_finite(value: Any) -> bool:
    """False where that is not known, as of an item of a list."""
    numpy: Any = sys.modules.get("numpy")
    if numpy and issubclass(type(value), numpy.ndarray | numpy.generic):
        return value.dtype.kind in "fiub" and bool(numpy.isfinite(value).all())
    return type(value) in (int, bool) or (type(value) is float and math.isfinite(value))


def _scope(frame: FrameType) -> dict[str, Any]:
    return {**frame.f_builtins, **frame.f_globals, **sites.variables_of(frame)}


def _value(path: Path, scope: Mapping[str, Any]) -> Any:
    """None of the user's code runs, so a property's value is not known."""
    value = scope.get(path[0], _UNKNOWN)
    for name in path[1:]:
        found = inspect.getattr_static(value, name, _UNKNOWN)
        is_method = (
            callable(found) and type(found) is not FunctionType and type(value) is not ModuleType
        )
        value = value if is_method else found  # Then its owner is the operand.
    return value


@functools.lru_cache(maxsize=64)  # A call stack holds far fewer functions of the user's.
def _lines(code: CodeType) -> dict[int, _Line]:
    numbers = {at: number for start, end, number in code.co_lines() for at in range(start, end, 2)}
    lines: dict[int, _Line] = defaultdict(lambda: _Line([], [], []))
    on_top: list[Path] = []  # Of the stack, as far as it was loaded by name.
    for step in dis.get_instructions(code):
        line, name = lines[numbers.get(step.offset) or 0], step.opname
        if name.startswith(_VARIABLES):
            paths = [(n,) for n in (step.argval if type(step.argval) is tuple else [step.argval])]
            line.loads.extend(paths)
            on_top += paths
        elif name in ("LOAD_ATTR", "LOAD_METHOD"):
            owner = on_top.pop() if on_top else ("",)
            if owner in line.loads:
                line.loads.remove(owner)
            line.loads.append(path := (*owner, step.argval))
            on_top.append(path)
        elif name not in ("EXTENDED_ARG", "PUSH_NULL"):
            if name == "COMPARE_OP" and len(on_top) > 1 and on_top[-1] == on_top[-2]:
                line.compared_with_itself.append(on_top[-1])
            elif "JUMP" in name and "_IF_" in name:
                line.jumps.append(range(step.offset, step.argval))
            on_top = []
    return dict(lines)
