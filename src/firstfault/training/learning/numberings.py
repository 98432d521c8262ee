"""Where the source gives classes their numbers, for an evaluation that has others than training."""

from __future__ import annotations

import ast
from typing import Any

from firstfault.training.learning.flows import Flows
from firstfault.training.learning.orders import Start
from firstfault.watched.origins import Origins, Spot
from firstfault.watched.source_file import name_of

_NUMBERING = ("index", "fit_transform", "factorize", "searchsorted", "codes", "ImageFolder")
_COLLECTING = ("sorted", "set", "fromkeys", "unique", "listdir", "LabelEncoder")


def own_numberings(origins: Origins, evaluated: Start, trained: Start | None) -> list[Spot]:
    """Those that training has no part in, or that run once for each set."""
    flows = Flows(origins)
    shared = {id(spot.node) for spot in flows.into(*trained)} if trained else set()

    def is_own(spot: Spot) -> bool:
        is_called = any(isinstance(node, ast.FunctionDef) for node in flows.around(spot))
        return is_called or id(spot.node) not in shared

    own = list(filter(is_own, flows.into(*evaluated)))
    numberings = [spot for spot in own if _numbers_classes(spot.node)]
    collections = [spot for spot in own if name_of(spot.node) in _COLLECTING]
    return [*collections[:1], *numberings] if numberings else []


def _numbers_classes(node: Any) -> bool:
    if isinstance(node, ast.Dict):
        numbers = {getattr(value, "value", None) for value in node.values}
        return len(numbers) > 1 and numbers == set(range(len(node.values)))
    if isinstance(node, ast.DictComp):
        return any(name_of(loop.iter) == "enumerate" for loop in node.generators)
    if name_of(node) in ("dict", "setdefault"):
        return any(name_of(part) in ("range", "len") for part in ast.walk(node))
    is_inverse = any(k.arg == "return_inverse" for k in getattr(node, "keywords", ()))
    return is_inverse or (not isinstance(node, ast.Name) and name_of(node) in _NUMBERING)
