"""The folders that get the report and the checkpoints."""

from __future__ import annotations

import itertools
import os
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import TYPE_CHECKING

from firstfault.errors import UsageError
from firstfault.files import REPORT
from firstfault.launch import locks

if TYPE_CHECKING:
    from firstfault.findings.report import Report

DEFAULT_PARENT = Path(".firstfault")
UNFINISHED = "unfinished-*.json"
OWNER = "owner"  # In a temporary folder: a file that its maker holds locked.


def prepare(chosen: Path | None, option: str = "--out") -> Path:
    folder = writable(chosen, option)
    if (folder / REPORT).exists():
        raise UsageError(f"{folder} already holds a report; move it or choose another {option}")
    return folder


def scratch_prefix() -> str:
    return f"firstfault-{locks.this_host()}-"


def store(report: Report, folder: Path) -> str:
    """Write the report, there or elsewhere, and say where it is."""
    from firstfault.findings.report import write_report

    try:
        return f"Report: {write_report(report, folder)}"
    except OSError as error:
        problem = f"{folder} could not be written ({error.strerror})"
    try:
        return f"{problem}. Report: {write_report(report, Path(tempfile.mkdtemp()))}"
    except OSError:
        return f"{problem}; there is no report."


def writable(chosen: Path | None, option: str) -> Path:
    """Fail now, and not after a week's run."""
    try:
        folder = chosen or _new_folder()
        folder.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryFile(dir=folder) as probe:
            probe.write(b"{}")
            probe.flush()
    except OSError as error:
        reason = "it is a file" if isinstance(error, FileExistsError) else error.strerror
        where = chosen or DEFAULT_PARENT
        raise UsageError(f"cannot write to {where}: {reason}; choose another {option}") from None
    return folder


def _new_folder() -> Path:
    if not DEFAULT_PARENT.is_dir():
        DEFAULT_PARENT.mkdir(exist_ok=True)
        (DEFAULT_PARENT / ".gitignore").write_text("*\n")
    suffixes = (path.name.removeprefix("run-") for path in DEFAULT_PARENT.glob("run-*"))
    latest = max((int(suffix) for suffix in suffixes if suffix.isdecimal()), default=0)
    numbers = itertools.count(latest + 1)
    while True:
        folder = DEFAULT_PARENT / f"run-{next(numbers)}"
        with suppress(FileExistsError):  # Another run took it first.
            folder.mkdir()
            return folder


@contextmanager
def scratch() -> Iterator[str]:
    try:
        folder = tempfile.TemporaryDirectory(prefix=scratch_prefix(), ignore_cleanup_errors=True)
    except OSError as error:
        raise UsageError(f"no temporary folder can be made ({error}); set TMPDIR") from None
    with ExitStack() as held:
        held.enter_context(folder)
        with suppress(OSError):  # It gets its name only once it is locked.
            mark = held.enter_context(open(os.path.join(folder.name, f"{OWNER}.part"), "w"))
            if locks.hold(mark):
                os.rename(mark.name, os.path.join(folder.name, OWNER))
        yield folder.name
