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

_MESSAGE = re.compile(r"(invalid value|divide by zero|overflow) encountered in (?:scalar )?(\w+)")


class ShownWarnings:
    """Remembers the last floating-point warning that NumPy showed. Changes nothing."""

    def __init__(self) -> None:
        self.last: Maker | None = None
        module: Any = warnings
        show = module._showwarnmsg

        def _showwarnmsg(message: Any) -> None:
            if message.category is RuntimeWarning and (
                found := _MESSAGE.match(str(message.message))
            ):
                self.last = _maker(found)
            show(message)

        module._showwarnmsg = _showwarnmsg
        self._replaced = (show, _showwarnmsg)

    def remove(self) -> None:
        """Unless another hook lies over ours, and calls it."""
        module: Any = warnings
        if module._showwarnmsg is self._replaced[1]:
            module._showwarnmsg = self._replaced[0]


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
