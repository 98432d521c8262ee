"""Word a remedy as lines to paste, in any framework. Whatever cannot be raises `Unpastable`."""

from __future__ import annotations

import ast
from collections.abc import Callable, Sequence
from contextlib import suppress
from types import FrameType
from typing import Any

from firstfault.findings import Edit
from firstfault.watched import sites
from firstfault.watched.source_file import SourceFile, Unpastable, binds, name_of


def edits_or_none(word: Callable[[], Edit]) -> tuple[Edit, ...]:
    try:
        return (word(),)
    except Unpastable:
        return ()


def filled(source: SourceFile, template: str, operands: Sequence[Any], call: str = "") -> str:
    for place, node in enumerate(operands):
        is_repeated = template.count(f"{{{place}}}") + bool(call) > 1
        if is_repeated and any(isinstance(part, ast.Call) for part in ast.walk(node)):
            raise Unpastable  # It would run twice.
    safe = template.format(*map(source.atom, operands), call=call)
    plain = template.format(*map(source.text, operands), call=call)
    with suppress(SyntaxError):  # Brackets that change nothing are left out.
        if (
            ast.dump(ast.parse(f"({plain})")) == ast.dump(ast.parse(f"({safe})"))
            and "\n" not in plain
        ):
            return plain
    return safe


def with_rows(site: sites.Site | None, rows: int) -> Edit:
    """The call of `Embedding` at this site, with another size."""
    if site is None:
        raise Unpastable
    source = SourceFile(site.span().file)
    node = source.operation(site.span(), "Embedding")
    if not isinstance(node, ast.Call) or name_of(node) != "Embedding":
        raise Unpastable
    if node.args:
        return source.replacing([source.change(node.args[0], str(rows))])
    return source.replacing([source.keyword_change(node, "num_embeddings", str(rows))])


def before_the_loop(
    frames: Sequence[FrameType],
    reach: Callable[[str, Any], str | None],
    lines: Callable[[str], Sequence[str]],
) -> Edit:
    """Lines that run once. `reach` turns a variable that holds their subject into an expression."""
    for frame in reversed([frame for frame in frames if sites.is_users(frame)]):
        for name, value in sites.variables_of(frame).items():
            expression = reach(name, value) if name != "self" and name.isidentifier() else None
            if expression is None:
                continue
            source = SourceFile(frame.f_code.co_filename)
            enclosing = source.ancestors(source.statement_at(frame.f_lineno))
            unbound = [s for s in enclosing if isinstance(s, ast.stmt) and not binds(s, name)]
            if unbound:
                return source.adding("before", source.statement(unbound[-1]), lines(expression))
    raise Unpastable
