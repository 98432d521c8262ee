"""Word a fix as lines to paste, in any framework. Whatever cannot be raises `Unpastable`."""

from __future__ import annotations

import ast
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from types import FrameType
from typing import Any

from firstfault.findings import Edit
from firstfault.observations.candidates import ClipError
from firstfault.observations.dialect import Dialect
from firstfault.training.rewrites import Key, Rewrite
from firstfault.watched import sites
from firstfault.watched.source_file import Change, SourceFile, Unpastable, binds, name_of


def edits_or_none(word: Callable[..., Edit], *args: Any) -> tuple[Edit, ...]:
    try:
        return (word(*args),)
    except Unpastable:
        return ()


def source_at(site: sites.Site | None) -> tuple[SourceFile, sites.Span]:
    if site is None:
        raise Unpastable
    return SourceFile(site.span().file), site.span()


def call_at(site: sites.Site | None, callee: str) -> tuple[SourceFile, Any]:
    source, span = source_at(site)
    node = source.operation(span, callee)
    if not isinstance(node, ast.Call) or name_of(node) != callee:
        raise Unpastable
    return source, node


class Assignment:
    """The statement at a site, provided that it gives its result just `count` names."""

    def __init__(self, site: sites.Site | None, count: int = 1) -> None:
        self._source, self._span = source_at(site)
        self.statement = statement = self._source.statement_at(self._span.line)
        if not isinstance(statement, ast.Assign) or len(statement.targets) != 1:
            raise Unpastable
        target = statement.targets[0]
        parts = target.elts if isinstance(target, ast.Tuple) else [target]
        if len(parts) != count or not all(isinstance(p, ast.Name | ast.Attribute) for p in parts):
            raise Unpastable
        self.variables = [self._source.text(part) for part in parts]

    def span_of_value(self) -> sites.Span:
        return self._source.span(self.statement.value, self._span)

    def error_clipping(self, dialect: Dialect, clip: ClipError) -> tuple[Edit, ...]:
        hooks = [line for v in self.variables for line in dialect.error_clipping(v, clip.threshold)]
        return (self._source.adding("after", self.statement, hooks),)


def operand_nodes(node: Any, is_method: bool = False) -> list[Any]:
    """In the order in which they are written."""
    if isinstance(node, ast.Subscript):
        return [node.value, node.slice]
    if isinstance(node, ast.AugAssign):
        return [None, node.value]
    if isinstance(node, ast.BinOp):
        return [node.left, node.right]
    if any(isinstance(argument, ast.Starred) for argument in node.args):
        raise Unpastable
    if is_method and isinstance(node.func, ast.Attribute):
        return [node.func.value, *node.args]
    return list(node.args)


def operand_changes(
    source: SourceFile, node: Any, operands: list[Any], templates: Mapping[Key, str]
) -> list[Change]:
    picked = ((_pick(node, operands, key), template) for key, template in templates.items())
    return [source.change(part, _filled(source, template, [part])) for part, template in picked]


def changes_of(
    rewrite: Rewrite, source: SourceFile, node: Any, operands: list[Any], settings: Any = None
) -> list[Change]:
    """`settings` is the call that takes the rewrite's keywords, if that is not `node`."""
    changes = operand_changes(source, node, operands, rewrite.operands)
    for name, value in rewrite.keywords.items():
        changes.append(source.keyword_change(settings or node, name, repr(value)))
    if rewrite.result == "{call}":
        return changes
    if isinstance(node, ast.AugAssign) or f"{{{len(operands)}}}" in rewrite.result:
        raise Unpastable
    call = source.changed(node, changes)
    call = call if isinstance(node, ast.Call) else f"({call})"
    call = call if "{call}" in rewrite.result else ""
    return [source.change(node, _filled(source, rewrite.result, operands[:2], call))]


def _pick(node: Any, operands: list[Any], key: Key) -> Any:
    found = None
    if isinstance(key, str):
        keywords = getattr(node, "keywords", ())
        named = [k.value for k in keywords if k.arg and (k.arg == key or k.arg.endswith(f"_{key}"))]
        found = named[0] if len(named) == 1 else None
    elif isinstance(key, tuple):
        parts = getattr(operands[key[0]], "elts", ())
        found = parts[key[1]] if key[1] < len(parts) else None
    elif key < len(operands):
        found = operands[key]
    if found is None:
        raise Unpastable
    return found


def _filled(source: SourceFile, template: str, operands: Sequence[Any], call: str = "") -> str:
    for place, node in enumerate(operands):
        is_repeated = template.count(f"{{{place}}}") + bool(call) > 1
        if is_repeated and any(isinstance(part, ast.Call) for part in ast.walk(node)):
            raise Unpastable  # It would run twice.
    safe = template.format(*map(source.atom, operands), call=call)
    plain = template.format(*map(source.text, operands), call=call)
    with suppress(SyntaxError):  # Brackets that change nothing are left out.
        is_same = ast.dump(ast.parse(f"({plain})")) == ast.dump(ast.parse(f"({safe})"))
        if is_same and "\n" not in plain:
            return plain
    return safe


def with_rows(site: sites.Site | None, rows: int) -> Edit:
    """The call of `Embedding` at this site, with another size."""
    source, node = call_at(site, "Embedding")
    if node.args:
        return source.replacing([source.change(node.args[0], str(rows))])
    return source.replacing([source.keyword_change(node, "num_embeddings", str(rows))])


def before_the_loop(
    frames: Sequence[FrameType], reach: Callable[[str, Any], str | None], call: str
) -> Edit:
    """A call that runs once. `reach` turns a variable that holds its subject into its `{}`."""
    imports = ["import firstfault"] if call.startswith("firstfault.") else []
    for frame in reversed([frame for frame in frames if sites.is_users(frame)]):
        for name, value in sites.variables_of(frame).items():
            subject = reach(name, value) if name != "self" and name.isidentifier() else None
            if subject is None:
                continue
            source = SourceFile(frame.f_code.co_filename)
            enclosing = source.ancestors(source.statement_at(frame.f_lineno))
            unbound = [s for s in enclosing if isinstance(s, ast.stmt) and not binds(s, name)]
            if unbound:
                lines = [*imports, call.format(subject)]
                return source.adding("before", source.statement(unbound[-1]), lines)
    raise Unpastable
