"""What the frameworks' ordinary error messages mean, for `firstfault explain`.

A run never asks this: it judges by the operands themselves.
"""

from __future__ import annotations

import re
from collections.abc import Iterable
from typing import NamedTuple

from firstfault.rules.messages import tensors, training
from firstfault.rules.messages.entry import Entry

_MOST = 4  # Of one log; a chain of exceptions is seldom longer.
_COLOUR = re.compile(r"\x1b\[[\d;]*[A-Za-z]")
_TYPES = {
    "double": "float64",
    "float": "float32",
    "half": "float16",
    "bfloat16": "bfloat16",
    "long": "int64",
    "int": "int32",
    "short": "int16",
    "byte": "uint8",
    "char": "int8",
}


class Meaning(NamedTuple):
    rule: str
    title: str
    meaning: str
    advice: str


def meanings(text: str) -> list[Meaning]:
    """In the order of the text. Of each rule the first, as one message may match twice."""
    text = " ".join(_COLOUR.sub("", text).replace("\\n", " ").split())
    found = _matches(text, [*tensors.ENTRIES, *training.ENTRIES]) or _matches(
        text, training.IN_WORKER
    )
    first: dict[str, Meaning] = {}
    for match, entry in sorted(found, key=lambda pair: pair[0].start()):
        if meaning := _read(entry, match):
            first.setdefault(entry.rule, meaning)
    return list(first.values())[:_MOST]


def _matches(text: str, entries: Iterable[Entry]) -> list[tuple[re.Match[str], Entry]]:
    return [(match, entry) for entry in entries if (match := re.search(entry.pattern, text))]


def _read(entry: Entry, match: re.Match[str]) -> Meaning | None:
    groups = [group or "" for group in match.groups()]
    if entry.rule == "exception/type":
        groups = list(map(_type_name, groups))
        if len(set(groups)) < len(groups):
            return None  # The names differ only in their devices.
    advice = entry.advice(*groups) if callable(entry.advice) else entry.advice
    return Meaning(entry.rule, entry.title.format(*groups), entry.meaning.format(*groups), advice)


def _type_name(name: str) -> str:
    """ "float64" for `Double`, `torch.cuda.DoubleTensor` and `c10::Double`."""
    last = re.split(r"[.:]", name)[-1].removesuffix("Tensor").lower()
    return _TYPES.get(last, last)
