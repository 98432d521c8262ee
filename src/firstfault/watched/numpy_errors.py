"""Where NumPy made a NaN or an infinity."""

from __future__ import annotations

import re
import sys
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from firstfault.observations.common import Maker
from firstfault.watched import sites
from firstfault.watched.patches import Callee, Patches

_MESSAGE = re.compile(r"(invalid value|divide by zero|overflow) encountered in (?:scalar )?(\w+)")


class ShownWarnings:
    """Remembers the last floating-point warning that NumPy showed. Changes nothing."""

    def __init__(self) -> None:
        self.last: Maker | None = None
        self._patches = Patches()
        self._patches.wrap(warnings, "_showwarnmsg", self._noting)

    def remove(self) -> None:
        self._patches.undo()

    def _noting(self, show: Callee) -> Callee:
        def note_and_show(message: Any) -> None:
            found = message.category is RuntimeWarning and _MESSAGE.match(str(message.message))
            if found:
                self.last = _maker(found)
            show(message)

        return note_and_show


class _Log:
    def __init__(self) -> None:
        self.errors: list[Maker] = []

    def write(self, text: str) -> None:
        if found := _MESSAGE.search(text):
            self.errors.append(_maker(found))


@contextmanager
def recording() -> Iterator[list[Maker]]:
    """Collect every floating-point error, whatever the warning filters say."""
    log, numpy = _Log(), sys.modules.get("numpy")
    if numpy is None:
        yield log.errors
        return
    with numpy.errstate(invalid="log", divide="log", over="log", call=log):
        yield log.errors


def _maker(found: re.Match[str]) -> Maker:
    return Maker(found[2], sites.location_of(sites.user_site(sys._getframe())))
