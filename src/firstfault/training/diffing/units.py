"""What each statement of a file reads and writes. Of a compound one, only its head counts."""

from __future__ import annotations

import ast
import linecache
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

from firstfault.watched import expressions

_DEFINITIONS = (ast.FunctionDef, ast.AsyncFunctionDef, ast.ClassDef, ast.Import, ast.ImportFrom)


@dataclass(eq=False)
class Unit:
    file: str
    line: int
    reads: dict[str, Any]  # Names and chains of attributes, by their text.
    assigns: list[str]  # Names, and attributes with a dot before them.
    may_mutate: bool
    guard: Unit | None  # The `if`, `with` or loop that it is in.
    mutates: set[str] = field(default_factory=set)  # As far as it has been seen to.
    runs: int = 0
    work: int = 0
    is_cut_short: bool = False  # Its later runs in this update are not recorded.
    node: int | None = None  # Its latest run that was recorded.


def units_of(file: str) -> dict[int, Unit]:
    """By each line that belongs to one."""
    try:
        tree = ast.parse("".join(linecache.getlines(file)).removeprefix("\ufeff"))
    except (SyntaxError, ValueError, RecursionError):
        return {}
    found: dict[int, Unit] = {}
    _add(found, file, tree, None)
    return found


def head_of(statement: Any) -> Iterator[Any]:
    """Its own nodes, without those of the statements in its body."""
    pending = [statement]
    while pending:
        yield (node := pending.pop())
        inner = ast.iter_child_nodes(node)
        pending += (child for child in inner if not isinstance(child, ast.stmt | ast.excepthandler))


def _add(found: dict[int, Unit], file: str, parent: Any, guard: Unit | None) -> None:
    for node in ast.iter_child_nodes(parent):
        inner = guard
        if isinstance(node, _DEFINITIONS):
            inner = None
        elif isinstance(node, ast.stmt):
            unit = _unit(file, node, guard)
            inner = unit if isinstance(node, ast.If | ast.For | ast.While | ast.With) else guard
            for line in range(node.lineno, _last_line(node) + 1):
                other = found.setdefault(line, unit)
                if other is not unit and line == node.lineno:  # As in `a = 1; b = 2`.
                    other.reads |= unit.reads
                    other.assigns += unit.assigns
                    other.may_mutate |= unit.may_mutate
        if not isinstance(node, ast.expr):
            _add(found, file, node, inner)


def _last_line(statement: Any) -> int:
    if not hasattr(statement, "body") and not hasattr(statement, "cases"):
        return int(statement.end_lineno)
    parts = (node for node in head_of(statement) if node is not statement)
    return int(max([statement.lineno, *(getattr(node, "end_lineno", 0) for node in parts)]))


def _unit(file: str, statement: Any, guard: Unit | None) -> Unit:
    nodes = list(head_of(statement))
    stored = [n for n in nodes if isinstance(getattr(n, "ctx", None), ast.Store)]
    bound = {n.id for c in nodes if isinstance(c, ast.comprehension) for n in _names(c.target)}
    assigns = [n.id for n in stored if isinstance(n, ast.Name) and n.id not in bound]
    assigns += [f".{n.attr}" for n in stored if isinstance(n, ast.Attribute)]
    chains = [*expressions.reads(statement)]
    chains += [n.func for n in nodes if isinstance(n, ast.Call) and expressions.root_of(n.func)]
    chains += [n.value for n in stored if isinstance(n, ast.Subscript | ast.Attribute)]
    for index in (n.slice for n in nodes if isinstance(n, ast.Subscript)):
        chains += expressions.reads(index)
    named = (_before_any_index(c) for c in chains if expressions.root_of(c) not in {*bound, None})
    changes = any(isinstance(n, ast.Call) for n in nodes) or any(
        isinstance(n, ast.Subscript | ast.Attribute) for n in stored
    )
    reads = {ast.unparse(chain): chain for chain in named}
    return Unit(file, statement.lineno, reads, assigns, changes, guard)


def _before_any_index(chain: Any) -> Any:
    shortest = chain
    while not isinstance(chain, ast.Name):
        shortest = chain.value if isinstance(chain, ast.Subscript) else shortest
        chain = chain.value
    return shortest


def _names(target: Any) -> list[ast.Name]:
    return [node for node in ast.walk(target) if isinstance(node, ast.Name)]
