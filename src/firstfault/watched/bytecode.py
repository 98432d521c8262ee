"""Which lines of a function set or read a name."""

from __future__ import annotations

import dis
from collections.abc import Iterator
from types import CodeType, FrameType

from firstfault.findings import Location
from firstfault.watched import sites


def last_assignment(frame: FrameType, name: str) -> Location | None:
    """The last line of this function, before the one that is running, that sets the name."""
    code = frame.f_code
    lines = [line for offset, line in _uses(code, name, "STORE") if offset <= frame.f_lasti]
    return sites.locate(code.co_filename, lines[-1]) if lines else None


def lines_reading(code: CodeType, name: str) -> list[int]:
    return [line for _, line in _uses(code, name, "LOAD")]


def _uses(code: CodeType, name: str, action: str) -> Iterator[tuple[int, int]]:
    for instruction in dis.get_instructions(code):
        if instruction.opname.startswith(action) and instruction.opname != "LOAD_CONST":
            operand = instruction.argval
            if name in (operand if type(operand) is tuple else [operand]):
                spans = code.co_lines()
                line = next(n for start, end, n in spans if start <= instruction.offset < end)
                if line:
                    yield instruction.offset, line
