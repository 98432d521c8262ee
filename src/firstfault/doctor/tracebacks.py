"""Read Python's tracebacks out of a log: through which files an exception came."""

from __future__ import annotations

import os
import re
from collections.abc import Sequence
from typing import NamedTuple

from firstfault.doctor.packages import listing
from firstfault.observations.package import Failure

_HEAD = "Traceback (most recent call last)"
_FRAME = re.compile(r'File "([^"\n]{1,1000})", line \d+, in ([^\n]{1,200})')
# As IPython and pytest print one. IPython 8 names no function for a module's top level.
_OTHER_FRAME = re.compile(
    r"^(?:File )?([~/.]\S{0,1000}\.py)(?::\d+(?:[,:] in |$)| in )([\w.<>]*)", re.MULTILINE
)
# Not indented, but for what torchrun and loggers put before each line.
_MESSAGE = re.compile(
    r"^(?:\[[^\]\n]*\]:? ?|E +)*((?:\w+\.)*\w*(?:Error|Exception)\b.*)", re.MULTILINE
)
_CAUSED = "was the direct cause of"
_MOST_TRACEBACKS = 64
_LONGEST = 100_000  # Of one, in characters.
_SITE = re.compile(r".*/(?:site|dist)-packages(?=/)")

Frame = tuple[str, str]  # A file and a function.


class Raised(NamedTuple):
    start: int  # In the log.
    frames: Sequence[Frame]
    message: str
    is_cause: bool = False  # Of the next one, by `raise ... from`.


def find(text: str) -> list[Raised]:
    starts = [found.start() for found in re.finditer(re.escape(_HEAD), text)][-_MOST_TRACEBACKS:]
    if not starts and any(form.search(text, 0, _LONGEST) for form in (_FRAME, _OTHER_FRAME)):
        starts = [0]  # Pasted without its head.
    found = []
    for start, end in zip(starts, [*starts[1:], len(text)], strict=False):
        part = text[start : min(end, start + _LONGEST)]
        message = _MESSAGE.search(part)
        above = part[: message.start()] if message else part
        frames = _FRAME.findall(above) or [("", ""), *_OTHER_FRAME.findall(above)]
        frames = [(file, function.strip() or "<module>") for file, function in frames]
        found.append(Raised(start, frames, message[1].strip() if message else "", _CAUSED in part))
    return found


def failure_at(position: int, raised: Sequence[Raised]) -> Failure | None:
    """The exception that a message at this place belongs to: the one before it, or the first."""
    before = [one for one in raised if one.start <= position]
    return _failure(before[-1] if before else raised[0]) if raised else None


def root_failure(raised: Sequence[Raised]) -> tuple[int, Failure] | None:
    """Of the last exception, and where it starts. A package often wraps it in one of its own."""
    number = len(raised) - 1
    while number > 0 and raised[number - 1].is_cause:
        number -= 1
    chain = [(one.start, _failure(one)) for one in raised[max(number, 0) :]]
    return next((pair for pair in chain if pair[1].importing), chain[0] if chain else None)


def site_of(file: str) -> str | None:
    """The folder of installed packages that holds this file."""
    if found := _SITE.match(file):
        return found[0]
    if not os.path.isabs(file) or not os.path.isfile(file):
        return None
    folder = os.path.dirname(file)
    while folder != "/" and os.path.isfile(f"{folder}/__init__.py"):
        folder = os.path.dirname(folder)
    is_site = folder != os.path.dirname(file) and any(
        name.endswith(".dist-info") for name in listing(folder)
    )
    return folder if is_site else None


def module_of(file: str) -> str | None:
    """The name under which an installed file is imported."""
    if site := site_of(file):
        *folders, name = file[len(site) + 1 :].split("/")
        return ".".join([*folders, name.partition(".")[0]]).removesuffix(".__init__")
    return None


def _failure(raised: Raised) -> Failure:
    frames = raised.frames
    tops = [
        file
        for number, (file, function) in enumerate(frames)
        # The program itself is no import, even where it is a package's, as with `python -m`.
        if function == "<module>" and number and frames[number - 1][1] != "_run_code"
    ]
    importing = tops[-1] if tops and site_of(tops[-1]) else None
    files = tuple(dict.fromkeys(file for file, _ in reversed(frames)))[::-1]
    return Failure(message=raised.message, files=files, importing=importing)
