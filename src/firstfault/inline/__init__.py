"""Watching without a launcher: `firstfault.watch()`, notebooks and pytest."""

from __future__ import annotations

import os
from collections.abc import Iterable
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from firstfault.inline.session import Session


def watch(
    *,
    on_fault: str = "continue",
    ignore: str | Iterable[str] = (),
    out: str | os.PathLike[str] | None = None,
    deep_from: int | None = None,
    show: bool = True,
) -> Session:
    """Watch a `with` block as `firstfault run` watches a program, and undo it all on exit.

    With `on_fault="stop"`, an update that would ruin the weights raises `FaultError`; "skip" and
    "repair" deal with it. `out` is a folder for the report; without it nothing is written.
    """
    from firstfault.inline.session import Session

    return Session(on_fault=on_fault, ignore=ignore, out=out, deep_from=deep_from, show=show)
