"""Our frames do not count against the program's recursion limit."""

from __future__ import annotations

import sys
from contextlib import suppress

SHALLOW = 8  # Nested module calls. Few models go deeper, and so few pay for this.
FOR_OWN_WORK = 500  # A diagnosis imports modules, and replays a model on top of the live stack.
_FOR_ONE_OPERATION = 24  # What taking down the innermost operation needs.
_THEIRS_PER_CALL = 2  # The fewest that a framework and a `forward` use.

_loans: list[int] = []
_limit = 0  # The program's own, while there are loans.


def lend_frames(nesting: int, ours_per_call: int) -> int:
    """For a module call this deep. None for one that would have failed alone, or it never would."""
    if nesting * _THEIRS_PER_CALL > (_limit if _loans else sys.getrecursionlimit()):
        return 0
    owed = ours_per_call * SHALLOW + _FOR_ONE_OPERATION if nesting == SHALLOW else 0
    return lend(ours_per_call + owed)


def lend(frames: int) -> int:
    global _limit
    if not _loans:
        _limit = sys.getrecursionlimit()
    _loans.append(frames)
    sys.setrecursionlimit(_limit + sum(_loans))
    return frames


def take_back_frames(frames: int) -> None:
    with suppress(RecursionError):  # Ours were the frames that went past the limit.
        sys.setrecursionlimit(_limit + sum(_loans) - frames)
    _loans.remove(frames)
