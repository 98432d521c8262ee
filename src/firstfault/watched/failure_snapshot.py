"""Take down what only this process knows of a native failure: its CPU, and what it has loaded."""

from __future__ import annotations

import json
import os
import sys
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import asdict
from functools import partial
from types import TracebackType
from typing import Any

from firstfault.findings import Location
from firstfault.native.mappings import mapped_files
from firstfault.watched import sites
from firstfault.watched.process import Process

SUFFIX = ".snapshot"
# The loader read these when the process started; a later change has no effect on it.
_AT_START = {
    name: os.environ.get(name) for name in ("LD_LIBRARY_PATH", "LD_PRELOAD", "GLIBC_TUNABLES")
}
_AT_FAILURE = ("CUDA_VISIBLE_DEVICES", "KMP_DUPLICATE_LIB_OK")
_LONGEST_TEXT = 8000  # A cap on size. A loader's message, paths and all, has a few hundred.
_MOST_FRAMES = 200  # A cap on size, for a recursion without end.
_MOST_SNAPSHOTS = 8  # A cap on time, for a test suite in which every test fails alike.
_PROBE_LIMIT_S = 20  # Against a hang. The probe draws a few numbers, perhaps under an emulator.


class FailureSnapshots:
    def __init__(self, process: Process) -> None:
        self._process = process
        self._count = 0

    def of_failure(
        self,
        texts: Sequence[str],
        files: Sequence[object] = (),
        places: Sequence[Location] = (),
        trace: TracebackType | None = None,
        chain: Sequence[BaseException] = (),
    ) -> None:
        """`files` holds the path of each module whose import failed. `texts` are `chain`'s."""
        if self._count < _MOST_SNAPSHOTS:
            self._write(
                mapped_files(),
                trace,
                text="\n".join(text[-_LONGEST_TEXT:] for text in texts),
                raised=[
                    [
                        _frames_of(error),
                        text[:_LONGEST_TEXT],
                        later is not None and later.__cause__ is error,
                    ]
                    for error, text, later in zip(chain, texts, [*chain[1:], None], strict=False)
                ],
                files=[file for file in files if isinstance(file, str)],
                places=[vars(place) for place in places],
            )

    def at_end(self) -> None:
        """A program may print MKL's status, or ignore it, and raise nothing."""
        if not self._count and _uses_mkl_statistics(loaded := mapped_files()):
            self._write(loaded, None, text=None, raised=[], files=[], places=[])

    def _write(self, loaded: list[str], trace: TracebackType | None, **failure: Any) -> None:
        from firstfault.native.cpuid import this_cpu
        from firstfault.native.limits import these_limits
        from firstfault.observations.cpu import AES, ARS5_NOT_SUPPORTED

        self._count += 1
        cpu = this_cpu()
        is_in_doubt = cpu and AES not in cpu.features and _uses_mkl_statistics(loaded)
        if failure["text"] is None and not is_in_doubt:
            return
        variables = {**_AT_START, **{name: os.environ.get(name) for name in _AT_FAILURE}}
        snapshot = {
            **failure,
            "cpu": cpu and asdict(cpu),
            "limits": asdict(these_limits()),
            "loaded": loaded,
            "variables": {name: value for name, value in variables.items() if value is not None},
            "python": [sys.prefix, sys.executable, sys.version.split()[0]],
            "import_path": [os.path.abspath(e) for e in sys.path[1:] if isinstance(e, str) and e],
            "holds_status": bool(is_in_doubt) and _holds(trace, ARS5_NOT_SUPPORTED),
            "generators": self._draw(loaded) if is_in_doubt else {},
        }
        with suppress(OSError), open(self._process.channel.stem + SUFFIX, "a") as file:
            file.write(json.dumps(snapshot, default=sorted) + "\n")

    def _draw(self, loaded: list[str]) -> dict[str, Any]:
        """Here, in a fork: under an emulator, the launcher has another CPU."""
        from firstfault.native import probe_work
        from firstfault.watched.isolation import IsolationError, in_fork

        answers: dict[str, Any] = {}
        for path in [file for file in loaded if "/libmkl_rt." in file][:1]:
            for name in ("ARS5", "Philox"):
                with suppress(IsolationError):
                    work = partial(probe_work.mkl_generator, path, name)
                    answers[name] = [path, in_fork(self._process, work, _PROBE_LIMIT_S)]
        return answers


def _frames_of(error: BaseException) -> list[tuple[str, str]]:
    """Each one's file and function, outermost first."""
    entries = sites.traceback_entries(error.__traceback__)[:_MOST_FRAMES][::-1]
    return [(entry.tb_frame.f_code.co_filename, entry.tb_frame.f_code.co_name) for entry in entries]


def _holds(trace: TracebackType | None, status: int) -> bool:
    """`assert status == 0` does not say what the status was, but its frame does."""
    frames = (entry.tb_frame for entry in sites.traceback_entries(trace))
    values = (value for frame in frames for value in sites.variables_of(frame).values())
    return any(type(value) is int and value == status for value in values)


def _uses_mkl_statistics(loaded: list[str]) -> bool:
    """MKL loads this part at the first call of a generator or a vector function."""
    return any("/libmkl_vml_" in file for file in loaded)
