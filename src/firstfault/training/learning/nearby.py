"""The arrays that the program is about to use: those that its next few lines name."""

from __future__ import annotations

import ast
import sys
from typing import Any

from firstfault.watched import expressions, sites
from firstfault.watched.expressions import UNKNOWN, Sources

_LINES = 5  # From a prediction to its score.
_MOST_FRAMES = 3


def arrays_nearby(rows: int) -> list[Any]:
    """Of this length, as a variable or as a slice of one. What those lines assign is left out."""
    sources, found = Sources(), dict[str, Any]()
    frames = [*filter(sites.is_users, sites.frames_from(sys._getframe()))]
    for frame in frames[:_MOST_FRAMES]:
        scope, lines = expressions.scope_of(frame), range(frame.f_lineno, frame.f_lineno + _LINES)
        nodes = sources.nodes(frame.f_code.co_filename, ast.Name | ast.Subscript)
        nodes = [node for node in nodes if node.lineno in lines]
        assigned = {ast.unparse(node) for node in nodes if isinstance(node.ctx, ast.Store)}
        for node in (node for node in nodes if expressions.root_of(node) not in assigned):
            value = _value(node, scope)
            if _is_array(value) and value.shape[:1] == (rows,):
                found[ast.unparse(node)] = value
    return list({id(value): value for value in found.values()}.values())


def _value(node: Any, scope: dict[str, Any]) -> Any:
    if isinstance(node, ast.Name):
        return scope.get(node.id)
    whole, part = expressions.peek(node.value, scope), node.slice
    if not (_is_array(whole) and whole.shape and isinstance(part, ast.Slice)) or part.step:
        return UNKNOWN
    ends = [end and expressions.peek(end, scope) for end in (part.lower, part.upper)]
    return whole[slice(*ends)] if all(e is None or type(e) is int for e in ends) else UNKNOWN


def _is_array(value: Any) -> bool:
    kind = type(value)
    return (kind.__module__, kind.__name__) in (("numpy", "ndarray"), ("torch", "Tensor"))
