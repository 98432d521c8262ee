"""How ranks read in a finding."""

from __future__ import annotations

import itertools
from collections.abc import Iterable

_MOST_SPANS = 6


def named(numbers: Iterable[int]) -> str:
    """ "rank 2", or "ranks 0, 1 and 4 to 63"."""
    ordered, spans = sorted(set(numbers)), list[str]()
    for _, run in itertools.groupby(enumerate(ordered), lambda pair: pair[1] - pair[0]):
        span = [number for _, number in run]
        spans += [f"{span[0]} to {span[-1]}"] if len(span) > 2 else map(str, span)
    if len(spans) > _MOST_SPANS:
        return f"ranks {', '.join(spans[:_MOST_SPANS])} and others ({len(ordered):,} in all)"
    listed = " and ".join(filter(None, [", ".join(spans[:-1]), *spans[-1:]]))
    return f"rank{'s' * (len(ordered) != 1)} {listed}"
