"""Find the tests for NaN in a running function, and see what they are given.

`math.isnan(x)` and `x != x` call nothing that could be patched. So the names that the bytecode
loads are looked up in the frame: what counts is the function that is called, and the value in `x`.
"""

from __future__ import annotations

import dis
import functools
import gc
import inspect
import math
import sys
from collections.abc import Iterator, Mapping
from contextlib import suppress
from types import CodeType, FrameType, FunctionType, ModuleType
from typing import Any, NamedTuple

from firstfault.watched import sites

_TESTS = (
    *("isnan", "isinf", "isfinite", "isposinf", "isneginf", "isna", "isnull", "notna"),
    *("nan_to_num", "nanmean", "nansum", "nanmedian", "nanmin", "nanmax", "nanstd"),
)
_LIBRARIES = ("math", "cmath", "numpy", "pandas")
_VARIABLES = ("LOAD_FAST", "LOAD_NAME", "LOAD_GLOBAL", "LOAD_DEREF", "STORE_FAST_LOAD_FAST")
_HELPER_DEPTH = 2  # As from a loop to its logging function, and from there to `is_bad`.
_LONGEST_INFINITY = 8  # In instructions: `== -float("inf")` takes up to 7.
_MOST_CODES = 256  # A cap on memory; a call stack and its helpers are far fewer.
_DEEPEST = 3  # As a meter's dict of lists.
_NEWEST_ITEMS = 1000  # Of a list. A cap on time; a value that was just read is at its end.

Scope = Mapping[str, Any]
Path = tuple[Any, ...]  # A variable, then attributes, and constant subscripts as lists of one.


class Test(NamedTuple):
    line: int
    offsets: range  # In which it is running.
    operands: list[Path]


class _Load(NamedTuple):
    line: int
    path: Path
    first: int  # This and the next count instructions.
    last: int


def users_frames(frame: FrameType | None) -> list[FrameType]:
    return list(filter(sites.is_users, sites.frames_from(frame)))


@functools.lru_cache(maxsize=_MOST_CODES)
def keeps_its_locals(code: CodeType) -> bool:
    """Before Python 3.13, a look at its frame would change the dict that `locals()` gave it."""
    if sys.version_info >= (3, 13) or not code.co_flags & inspect.CO_OPTIMIZED:
        return False
    steps, loads = _parsed(code)
    calls = (load for load in loads if "CALL" in steps[load.last + 1].opname)  # With no argument.
    return any(load.path in (("locals",), ("vars",)) for load in calls)


def scope_of(frame: FrameType) -> Scope:
    own = {} if keeps_its_locals(frame.f_code) else sites.variables_of(frame)
    return {**frame.f_globals, **own}


def tests_in(code: CodeType, scope: Scope) -> Iterator[Test]:
    steps, loads = _parsed(code)
    for earlier, load in zip([None, *loads], loads, strict=False):
        if load.path[-1] in _TESTS or _is_test_function(_value(load.path, scope)):
            end = _end_of_call(steps, load.last)
            given = [other.path for other in loads if load.last < other.first < end]
            operands = given or [load.path[:-1] or load.path]  # A method tests its owner.
        elif end := _end_of_comparison(steps, earlier, load):
            operands = [load.path]
        else:
            continue
        yield Test(load.line, range(steps[load.first].offset, steps[end + 1].offset), operands)


def helpers_in(
    code: CodeType, scope: Scope, line: int | None = None, depth: int = _HELPER_DEPTH
) -> Iterator[CodeType]:
    """The user's functions and comprehensions that hold a test, at this line or at any."""
    if not depth:
        return
    inner = ((c, scope) for c in code.co_consts if type(c) is CodeType and _is_at(c, line))
    named = (_value(load.path, scope) for load in _parsed(code)[1] if line in (None, load.line))
    functions = ((f.__code__, f.__globals__) for f in named if type(f) is FunctionType)
    for helper, own_scope in {id(c): (c, s) for c, s in (*inner, *functions)}.values():
        if sites.owner(helper.co_filename) == sites.USER and _holds_test(
            helper, own_scope, depth - 1
        ):
            yield helper


def may_test(frame: FrameType | None) -> bool:
    """Whether a test stands in the user's running functions, or in a helper. It may never run."""
    return any(_holds_test(f.f_code, scope_of(f), _HELPER_DEPTH) for f in users_frames(frame))


def is_given_nan(test: Test, scope: Scope) -> bool:
    """Or an infinity, also inside a list or an object. A test of a tensor shows on the tape."""
    return any(_holds_nan(_value(path, scope), _DEEPEST) for path in test.operands)


def could_still_test(frame: FrameType | None) -> bool:
    """Whether a test in the user's running functions would get a NaN, if it ran now."""
    scopes = ((f.f_code, scope_of(f)) for f in users_frames(frame))
    return any(
        is_given_nan(test, scope) for code, scope in scopes for test in tests_in(code, scope)
    )


def is_testing(frame: FrameType | None, tensor: object) -> bool:
    """Whether this tensor is read for a test, or under a condition that has tested it."""
    for caller in users_frames(frame):
        scope = scope_of(caller)
        conditions = _conditions(caller.f_code, caller.f_lasti)
        for test in tests_in(caller.f_code, scope):
            is_of_it = any(_value(path, scope) is tensor for path in test.operands)
            if caller.f_lasti in test.offsets or (is_of_it and test.line in conditions):
                return True
    return False


def has_raised(frame: FrameType, offset: int, line: int) -> bool:
    """Whether an `assert`, or the condition of a `raise`, is a test."""
    lines = {line, *_conditions(frame.f_code, offset)}
    return any(test.line in lines for test in tests_in(frame.f_code, scope_of(frame)))


_holders: dict[tuple[CodeType, int, int], bool] = {}


def _holds_test(code: CodeType, scope: Scope, depth: int) -> bool:
    key = (code, depth, len(scope))  # A variable that is set later may lead to a helper.
    if key not in _holders:
        _holders[key] = any(tests_in(code, scope)) or any(helpers_in(code, scope, None, depth))
    return _holders[key]


def _is_test_function(value: Any) -> bool:
    """Under another name."""
    modules = filter(None, map(sys.modules.get, _LIBRARIES)) if callable(value) else ()
    return any(value is vars(module).get(name) for module in modules for name in _TESTS)


def _holds_nan(value: Any, depth: int) -> bool:
    kind, numpy = type(value), sys.modules.get("numpy")
    if issubclass(kind, float):
        return not math.isfinite(value)
    if numpy and issubclass(kind, numpy.ndarray | numpy.generic):
        return value.dtype.kind == "f" and not numpy.isfinite(value).all()
    if not depth or callable(value) or kind is ModuleType:
        return False
    items = (
        gc.get_referents(value)[-_NEWEST_ITEMS:]
        if kind not in (list, tuple)
        else value[-_NEWEST_ITEMS:]
    )
    return any(_holds_nan(item, depth - 1) for item in items)


def _value(path: Path, scope: Scope) -> Any:
    """None of the user's code runs: for a property or a library's method, this is its owner."""
    value: Any = scope.get(path[0])
    for part in path[1:]:
        if type(part) is list:
            with suppress(LookupError, TypeError):
                value = value[part[0]] if type(value) in (list, tuple, dict) else value
            continue
        found = inspect.getattr_static(value, part, value)
        is_users = (
            type(found) is FunctionType and sites.owner(found.__code__.co_filename) == sites.USER
        )
        if is_users or type(value) is ModuleType or not hasattr(type(found), "__get__"):
            value = found
    return value


def _is_at(inner: CodeType, line: int | None) -> bool:
    """The call that it is given to may begin a line earlier, or end a line later."""
    last = max((number or 0 for *_, number in inner.co_lines()), default=0)
    return line is None or inner.co_firstlineno - 1 <= line <= last + 1


def _conditions(code: CodeType, offset: int) -> set[int]:
    """The lines of the conditions that this instruction is under."""
    jumps = (step for step in _parsed(code)[0] if "JUMP" in step.opname and "_IF_" in step.opname)
    return {_line_of(code, step.offset) for step in jumps if step.offset < offset < step.argval}


def _end_of_call(steps: list[dis.Instruction], callee: int) -> int:
    depth = 0
    for number, step in enumerate(steps[callee + 1 :], callee + 1):
        is_callees = number == callee + 1 and sys.version_info >= (3, 13)  # Before, it came first.
        if not (is_callees and step.opname == "PUSH_NULL"):
            depth += dis.stack_effect(step.opcode, step.arg, jump=False)
        if depth < 0 or (depth == 0 and step.opname.startswith("CALL")):
            return min(number, len(steps) - 2)
    return callee


def _end_of_comparison(steps: list[dis.Instruction], earlier: _Load | None, load: _Load) -> int:
    """For equality with itself, or with an infinity. 0 if there is none."""
    is_twice = earlier and earlier.path == load.path and earlier.last + 1 >= load.first
    for end in range(load.last + 1, min(len(steps), load.last + _LONGEST_INFINITY)):
        if steps[end].opname == "COMPARE_OP":
            between = [str(step.argval).lstrip("-+") for step in steps[load.last + 1 : end]]
            is_test = "inf" in between if between else is_twice
            return end if is_test and steps[end].argval in ("==", "!=") else 0
    return 0


def _line_of(code: CodeType, offset: int) -> int:
    return next(number or 0 for start, end, number in code.co_lines() if start <= offset < end)


@functools.lru_cache(maxsize=_MOST_CODES)
def _parsed(code: CodeType) -> tuple[list[dis.Instruction], list[_Load]]:
    steps = [step for step in dis.get_instructions(code) if step.opname != "EXTENDED_ARG"]
    lines = {at: line for start, end, line in code.co_lines() for at in range(start, end, 2)}
    loads: list[_Load] = []
    for number, step in enumerate(steps):
        name, gap = step.opname, number - loads[-1].last if loads else 0
        is_subscript = name == "BINARY_SUBSCR" or step.argrepr == "[]"
        if name.startswith(_VARIABLES):
            names = step.argval if type(step.argval) is tuple else [step.argval]
            names = names[1:] if name.startswith("STORE") else names
            loads += [_Load(lines[step.offset] or 0, (one,), number, number) for one in names]
        elif name in ("LOAD_ATTR", "LOAD_METHOD") and gap != 1:  # Of a call's result.
            loads.append(_Load(lines[step.offset] or 0, ("", step.argval), number, number))
        elif name in ("LOAD_ATTR", "LOAD_METHOD"):
            loads[-1] = loads[-1]._replace(path=(*loads[-1].path, step.argval), last=number)
        elif (
            is_subscript
            and gap == 2
            and steps[number - 1].opname in ("LOAD_CONST", "LOAD_SMALL_INT")
        ):
            path = (*loads[-1].path, [steps[number - 1].argval])
            loads[-1] = loads[-1]._replace(path=path, last=number)
    return steps, loads
