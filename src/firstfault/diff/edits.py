"""Which statements of one program the other lacks, whatever their names and places.

This never makes a finding. It picks, among the statements that a differing value came through, the
one to show.
"""

from __future__ import annotations

import ast
import difflib
import linecache
from collections import Counter
from collections.abc import Iterable
from functools import cached_property
from typing import Any

from firstfault.diff.sides import Side
from firstfault.diff.traces import Statement
from firstfault.findings import Location
from firstfault.training.diffing.units import head_of
from firstfault.watched.source_file import name_of

_ANY = "_"
_FUNCTIONS = (ast.FunctionDef, ast.AsyncFunctionDef)
_DEFINITIONS = (*_FUNCTIONS, ast.ClassDef)
_SHOWS = ("print", "info", "debug", "warning", "write", "log", "set_description", "add_scalar")


class Program:
    def __init__(self, side: Side, files: Iterable[str]) -> None:
        self.side = side
        self.statements: dict[tuple[str, int], Any] = {}
        self._functions: dict[Any, Any] = {}  # The one that each statement is in.
        trees = {file: ast.parse(_text(file)) for file in sorted(set(files))}
        nodes = [node for tree in trees.values() for node in ast.walk(tree)]
        stored = [n for n in nodes if isinstance(getattr(n, "ctx", None), ast.Store)]
        self._own = {
            *map(name_of, stored),
            *(getattr(n, "arg", 0) for n in nodes if type(n) is ast.arg),
        }
        self._callables = {n.name for n in nodes if isinstance(n, _DEFINITIONS)}
        made = (n for n in nodes if isinstance(n, ast.Assign) and isinstance(n.value, ast.Call))
        layers = (n.targets[0] for n in made if str(name_of(n.value))[0].isupper())
        self._callables |= {layer.attr for layer in layers if isinstance(layer, ast.Attribute)}
        self._own |= self._callables
        times = Counter(n.id for n in stored if isinstance(n, ast.Name))
        times.update(node.arg for node in nodes if isinstance(node, ast.arg))
        self.constants: dict[str, tuple[Any, Any]] = {}  # With the statement of each.
        for file, tree in trees.items():
            for statement in tree.body:
                pairs = _constants_in(statement)
                self.constants |= {n: (v, statement) for n, v in pairs if times[n] == 1}
            self._index(file, tree, None)
        self._definitions = {statement for _, statement in self.constants.values()}

    def _index(self, file: str, parent: Any, function: Any) -> None:
        for node in ast.iter_child_nodes(parent):
            if isinstance(node, ast.stmt):
                self.statements.setdefault((file, node.lineno), node)
                self._functions[node] = function
            if not isinstance(node, ast.expr):
                self._index(file, node, node if isinstance(node, _FUNCTIONS) else function)

    def node_of(self, statement: Statement) -> Any:
        return self.statements.get((statement.file, statement.line))

    def function_of(self, statement: Statement) -> str | None:
        return getattr(self._functions.get(self.node_of(statement)), "name", None)

    def calls_in(self, statement: Statement | None) -> list[str]:
        """The functions that it calls, as it spells them."""
        node = statement and self.node_of(statement)
        calls = (n for n in head_of(node) if isinstance(n, ast.Call)) if node else ()
        return [ast.unparse(call.func) for call in calls]

    def _parts(self, statement: Any) -> list[Any]:
        if statement in self._definitions or _only_shows(statement):
            return []
        kinds = (ast.expr, ast.keyword, ast.arguments, ast.AugAssign, ast.Assign, ast.AnnAssign)
        found = (node for node in head_of(statement) if isinstance(node, kinds))
        return [node for node in found if self._form(node, 1) != _ANY and not self._is_leaf(node)]

    def _is_leaf(self, node: Any) -> bool:
        return isinstance(node, ast.Constant | ast.Name)

    def _form(self, node: Any, depth: int) -> Any:
        """Its syntax to this depth, without the names that the program chose."""
        if isinstance(node, ast.Name) and node.id in self.constants:
            node = self.constants[node.id][0]
        if (literal := _literal(node)) is not None:
            return literal
        if isinstance(node, ast.Name | ast.Attribute):
            return _ANY if name_of(node) in self._own or not depth else name_of(node)
        if not depth or isinstance(node, ast.JoinedStr):
            return _ANY
        label: Any = type(node).__name__, type(getattr(node, "op", None)).__name__
        children = [n for n in ast.iter_child_nodes(node) if isinstance(n, ast.expr | ast.keyword)]
        if isinstance(node, ast.Call):
            callee = self._callee(node)
            # By position or by keyword, it is the same call.
            given = [*node.args, *(keyword.value for keyword in node.keywords)]
            forms = sorted((self._form(argument, depth - 1) for argument in given), key=str)
            return _ANY if {callee, *forms} == {_ANY} else (callee, *forms)
        if isinstance(node, ast.keyword | ast.Compare):
            label = getattr(node, "arg", None), *map(type, getattr(node, "ops", ()))
        elif isinstance(node, ast.Slice):
            label = tuple(part is None for part in (node.lower, node.upper, node.step))
        parts = tuple(self._form(child, depth - 1) for child in children)
        is_plain = isinstance(node, ast.Assign | ast.AnnAssign | ast.Tuple | ast.arguments)
        return _ANY if is_plain and set(parts) <= {_ANY} else (label, parts)

    def _callee(self, call: ast.Call) -> str | None:
        """A variable called `mean` does not make NumPy's method the program's own."""
        own = self._callables if isinstance(call.func, ast.Attribute) else self._own
        return _ANY if name_of(call) in own else name_of(call)

    @cached_property
    def forms(self) -> tuple[Counter[Any], Counter[Any]]:
        parts = [part for node in self.statements.values() for part in self._parts(node)]
        return Counter(self._form(p, 1) for p in parts), Counter(self._form(p, 99) for p in parts)

    def edit_in(self, statement: Statement, other: Program) -> Location | None:
        """The smallest part of it, or of its function's defaults, that the other program lacks."""
        node = self.node_of(statement)
        if node is None:
            return None
        new = self._new_parts(node, other)
        if not new and (function := self._functions[node]) and function.args.defaults:
            read = {each.text for each in statement.reads}
            defaults = zip(function.args.args[::-1], function.args.defaults[::-1], strict=False)
            if self._new_parts(function, other):
                new = [value for argument, value in defaults if argument.arg in read]
        if not (new := [part for part in new if hasattr(part, "lineno")]):
            return None
        part = min(new, key=lambda n: (n.end_lineno - n.lineno, n.end_col_offset - n.col_offset))
        is_short = part.lineno == part.end_lineno
        columns = (part.col_offset, part.end_col_offset) if is_short else (None, None)
        return self.side.locate(statement.file, part.lineno, *columns)

    def _new_parts(self, node: Any, other: Program) -> list[Any]:
        if node in self._definitions:
            own = ((n, value) for n, (value, where) in self.constants.items() if where is node)
            return [value for name, value in own if other._lacks(name, _literal(value))]
        (shallow, deep), (their_shallow, their_deep) = self.forms, other.forms
        new = [
            part
            for part in self._parts(node)
            if shallow[near := self._form(part, 1)] > their_shallow[near]
            and deep[whole := self._form(part, 99)] > their_deep[whole]
        ]
        keywords = [k for call in new if isinstance(call, ast.Call) for k in call.keywords]
        return [part for part in new if not isinstance(part, ast.keyword) or part in keywords]

    def _lacks(self, name: str, literal: str | None) -> bool:
        if name in self.constants:
            return _literal(self.constants[name][0]) != literal
        return literal not in self._literals

    @cached_property
    def _literals(self) -> set[str | None]:
        return {_literal(part) for node in self.statements.values() for part in head_of(node)}

    def place_of(self, statement: Statement, other: Program) -> tuple[str, int] | None:
        """Here, the statement that follows where the other program's would be."""
        theirs, ours = (
            [pair for pair in own.statements.items() if not isinstance(pair[1], _DEFINITIONS)]
            for own in (other, self)
        )
        keys = [key for key, _ in theirs]
        if (statement.file, statement.line) not in keys or not ours:
            return None
        at = keys.index((statement.file, statement.line))
        old, new = [other._outline(n) for _, n in theirs], [self._outline(n) for _, n in ours]
        for tag, start, end, first, last in difflib.SequenceMatcher(None, old, new).get_opcodes():
            if start <= at < end:
                place = first if tag == "delete" else min(first + at - start, last - 1)
                return ours[min(place, len(ours) - 1)][0]
        return None

    def is_like(self, place: tuple[str, int], statement: Statement, other: Program) -> bool:
        return self._outline(self.statements[place]) == other._outline(other.node_of(statement))

    def _outline(self, node: Any) -> tuple[object, ...]:
        calls = (self._callee(part) for part in head_of(node) if isinstance(part, ast.Call))
        return type(node), *(name for name in calls if name != _ANY)


def _text(file: str) -> str:
    return "".join(linecache.getlines(file)).removeprefix("\ufeff")


def _literal(node: Any) -> str | None:
    is_negated = isinstance(node, ast.UnaryOp) and isinstance(node.operand, ast.Constant)
    return ast.unparse(node) if is_negated or isinstance(node, ast.Constant) else None


def _constants_in(statement: Any) -> list[tuple[str, Any]]:
    if not isinstance(statement, ast.Assign | ast.AnnAssign):
        return []
    target = statement.targets[0] if isinstance(statement, ast.Assign) else statement.target
    names, given = (getattr(node, "elts", [node]) for node in (target, statement.value))
    pairs = list(zip(names, given, strict=False))
    is_plain = all(isinstance(name, ast.Name) and _literal(value) for name, value in pairs)
    return (
        [(name.id, value) for name, value in pairs] if is_plain and len(names) == len(given) else []
    )


def _only_shows(statement: Any) -> bool:
    return isinstance(statement, ast.Expr) and name_of(statement.value) in _SHOWS
