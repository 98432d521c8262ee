"""What earlier runs left. Only what nobody can use is deleted."""

from __future__ import annotations

import itertools
import os
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from firstfault.errors import UsageError
from firstfault.files import MIB, REPORT
from firstfault.findings.report import ENDED, Report, read_report
from firstfault.launch import locks
from firstfault.launch.output_folder import DEFAULT_PARENT, OWNER, UNFINISHED, scratch_prefix
from firstfault.launch.unfinished import is_running
from firstfault.rules import words
from firstfault.storage import fingerprints, validation
from firstfault.storage.capsule_folder import DRAFT_PREFIX
from firstfault.storage.metrics import starts_with

_DRAFTS = (
    *(f"{DRAFT_PREFIX}*", ".report-*.part", f".{UNFINISHED}.part"),
    *(".last-clean.*.part", ".firstfault-*.part"),
)
_STARTS = {  # By which a file is known to be ours.
    "metrics*.csv": "step,epoch,loss,running_average,",
    "validation*.csv": validation.HEADER,
    fingerprints.PATTERN: fingerprints.START,
    "firstfault*.html": "<!doctype html>\n<!-- firstfault",
}
_MOST_MEASURED = 20_000  # Files. They take about 0.1 s on a local disk.


def set_aside(folder: Path) -> bool:
    """Move what attempts that did not end well have left into `attempt-N`.

    False if the folder holds any other report. `last-clean` stays: the program may load it.
    """
    unfinished = list(folder.glob(UNFINISHED))
    if any(map(is_running, unfinished)):  # Another node of this job, or another job.
        return not (folder / REPORT).exists() or _may_be_retried(_read(folder / REPORT))
    files = [*folder.glob(REPORT), *folder.glob("report-[0-9]*.json"), *unfinished]
    reports = {file: report for file in files if (report := _read(file))}
    if (folder / REPORT).exists() and not _may_be_retried(reports.get(folder / REPORT)):
        return False
    names = (finding.capsule for report in reports.values() for finding in report.findings)
    capsules = {folder / Path(name).name for name in names if name and name.startswith("capsule")}
    ours = [
        f for name, start in _STARTS.items() for f in folder.glob(name) if starts_with(f, start)
    ]
    attempt = _new_attempt(folder)
    for path in [*capsules, *ours, *folder.glob("ranks-[0-9]*.json"), *reports]:
        with suppress(OSError):  # Another node may be doing the same.
            path.rename(attempt / path.name)
    with suppress(OSError):
        attempt.rmdir()
    for draft in [path for pattern in _DRAFTS for path in folder.glob(pattern)]:
        with suppress(OSError):
            shutil.rmtree(draft) if draft.is_dir() else draft.unlink()
    return True


def _read(file: Path) -> Report | None:
    try:
        return read_report(file) if file.is_file() else None
    except UsageError:
        return None


def _may_be_retried(report: Report | None) -> bool:
    if report is None or report.command != "run":
        return False
    outcome = report.outcome
    is_requeued = os.environ.get("SLURM_RESTART_COUNT", "0") != "0"  # Also after a clean exit.
    return bool(outcome.state != ENDED or outcome.status or outcome.asked_to_end or is_requeued)


def _new_attempt(folder: Path) -> Path:
    numbers = itertools.count(1)
    while True:
        attempt = folder / f"attempt-{next(numbers)}"
        try:
            attempt.mkdir()
        except FileExistsError:
            continue
        except OSError as error:
            raise UsageError(f"cannot write to {folder}: {error.strerror}") from None
        return attempt


def delete_abandoned_scratch() -> None:
    """That of runs on this machine whose every process was killed."""
    with suppress(OSError):
        for folder in Path(tempfile.gettempdir()).glob(f"{scratch_prefix()}*"):
            if locks.is_held(folder / OWNER) is False:
                shutil.rmtree(folder, ignore_errors=True)


def old_runs(folder: Path) -> str:
    """A sentence on the room that the runs beside this one take, if there are any."""
    if folder.parent != DEFAULT_PARENT:
        return ""
    others = [path for path in DEFAULT_PARENT.glob("run-*") if path != folder]
    sizes, left = dict[str, int](), _MOST_MEASURED
    for other in others:
        found = list(itertools.islice(_file_sizes(other), left))
        sizes[other.name], left = sum(found), left - len(found)
    if not sizes:
        return ""
    largest = max(sizes, key=sizes.__getitem__)
    total = f"{'' if left else 'over '}{words.size(sum(sizes.values()))}"
    is_named = len(sizes) > 1 and sizes[largest] >= MIB
    most = f" ({largest}: {words.size(sizes[largest])})" if is_named else ""
    return f"{DEFAULT_PARENT} holds {total}{most} of {words.count(len(sizes), 'earlier run')}."


def _file_sizes(folder: Path) -> Iterator[int]:
    for parent, _, names in os.walk(folder):
        for name in names:
            with suppress(OSError):
                yield os.lstat(os.path.join(parent, name)).st_size
