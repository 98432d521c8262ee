"""Our frames do not count against the program's recursion limit."""

from __future__ import annotations

import sys

SHALLOW = 8  # Nested module calls. Few models go deeper, and so few pay for this.
FOR_OWN_WORK = 500  # A diagnosis imports modules, and replays a model on top of the live stack.
_FOR_ONE_OPERATION = 24  # What taking down the innermost operation needs.
_THEIRS_PER_CALL = 2  # The fewest that a framework and a `forward` use.

_lent = 0
_limit = 0  # The program's own, while frames are lent.


def lend_frames(nesting: int, ours_per_call: int) -> int:
    """For a module call this deep. None for one that would have failed alone, or it never would."""
    if nesting * _THEIRS_PER_CALL > (_limit if _lent else sys.getrecursionlimit()):
        return 0
    owed = ours_per_call * SHALLOW + _FOR_ONE_OPERATION if nesting == SHALLOW else 0
    return lend(ours_per_call + owed)


def lend(frames: int) -> int:
    """This and the next run at the very limit, where any call may raise."""
    global _limit, _lent
    if not _lent:
        _limit = sys.getrecursionlimit()
    sys.setrecursionlimit(_limit + _lent + frames)
    _lent += frames
    return frames


def take_back_frames(frames: int) -> None:
    global _lent
    _lent -= frames
    try:  # noqa: SIM105  `suppress` would take frames of its own.
        sys.setrecursionlimit(_limit + _lent)
    except RecursionError:  # Ours were the frames that went past the limit.
        pass
