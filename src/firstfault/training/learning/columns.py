"""The orders that a table's columns may have got, going by the lists of names in the program."""

from __future__ import annotations

import sys
from collections.abc import Iterable
from typing import Any, NamedTuple

from firstfault.training.names import is_public
from firstfault.watched import expressions, sites

_MOST_ORDERS = 4  # Each costs a run of the model.
_FEWEST_COLUMNS = 3


class ColumnOrder(NamedTuple):
    trained: tuple[str, ...]
    evaluated: tuple[str, ...]

    @property
    def undoing(self) -> list[int]:
        """The evaluation's columns, as training had them."""
        return [self.evaluated.index(name) for name in self.trained]


def column_orders(width: int, holders: Iterable[Any]) -> list[ColumnOrder]:
    """Two lists of the same names, or one list and its sorted copy."""
    frames = filter(sites.is_users, sites.frames_from(sys._getframe()))
    scopes = [*map(expressions.scope_of, frames), *(getattr(h, "__dict__", {}) for h in holders)]
    held = (value for scope in scopes for name, value in scope.items() if is_public(name))
    lists = [
        tuple(value)
        for value in held
        if any(type(value) is kind for kind in (list, tuple, dict))
        and len(value) == width >= _FEWEST_COLUMNS
        and all(type(name) is str for name in value)
        and len(set(value)) == width
    ]
    lists = list(dict.fromkeys([*lists, *(tuple(sorted(names)) for names in lists)]))
    pairs = (ColumnOrder(a, b) for a in lists for b in lists if a != b and set(a) == set(b))
    return list(pairs)[:_MOST_ORDERS]
