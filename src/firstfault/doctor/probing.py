"""Run real libraries in child processes, where a crash or a hang costs nothing."""

from __future__ import annotations

import json
import os
import signal
import sys
import tempfile
import time
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, NoReturn

from firstfault.doctor.packages import PythonEnvironment, running_environment
from firstfault.files import left_behind
from firstfault.native import crash_files, probe_work
from firstfault.native.signal_recorder import SignalRecorder
from firstfault.observations.cpu import Probe
from firstfault.observations.crash import NativeFault

FRAMEWORKS = ("numpy", "torch", "paddle", "onnxruntime")
_OUTPUT_KEPT = 8000  # NumPy prints a traceback and a page of advice.


@dataclass(frozen=True, kw_only=True)
class Ending:
    answer: Any = None
    error: str | None = None
    traceback: str = ""
    status: int | None = None  # Minus the signal; None if it ran out of time.
    output: str = ""
    native: NativeFault | None = None

    @property
    def log(self) -> str:
        return f"{self.output}\n{self.traceback}"


def in_child(work: Callable[[], Any], limit_s: float) -> Ending:
    """A fork, and not a new program: only a fork keeps an emulated CPU."""
    return _supervise(lambda answer: probe_work.answer_to(answer, work), limit_s)


class Prober:
    def __init__(self, interpreter: str | None, limit_s: float) -> None:
        self.results: list[Probe] = []
        self.answers: dict[str, Mapping[str, Any]] = {}
        self.logs: dict[str, str] = {}
        self.limit_s = limit_s
        self._interpreter = interpreter or sys.executable

    def probe(self, name: str, work: str, *arguments: Any, library: str | None = None) -> Probe:
        ending = self.run(work, *arguments)
        self.answers[name], self.logs[name] = ending.answer or {}, ending.log
        self.results.append(as_probe(name, library, ending))
        return self.results[-1]

    def run(self, work: str, *arguments: Any, variables: Mapping[str, str] | None = None) -> Ending:
        """The loader reads its variables once, so other values need a new program."""
        if self._interpreter == sys.executable and variables is None:
            return in_child(lambda: getattr(probe_work, work)(*arguments), self.limit_s)

        def start(answer: str) -> None:
            words = [self._interpreter, probe_work.__file__, answer, work, json.dumps(arguments)]
            os.execve(self._interpreter, words, {**os.environ, **(variables or {})})

        return _supervise(start, self.limit_s)


def environment_of(interpreter: str, limit_s: float) -> PythonEnvironment | None:
    """As it sees it itself, with PYTHONPATH, the user's folder and `.pth` files."""
    answer = Prober(interpreter, limit_s).run("environment", variables={}).answer
    return running_environment(*answer["python"]) if answer else None


def as_probe(name: str, library: str | None, ending: Ending) -> Probe:
    probe = Probe(name=name, state="passed", library=library)
    answer, native = ending.answer, ending.native
    if ending.error:
        return replace(probe, state="raised", detail=ending.error)
    if answer is not None:
        if "status" in answer:
            return replace(probe, state="refused", status=answer["status"])
        return replace(probe, state="wrong", detail=answer["wrong"]) if "wrong" in answer else probe
    if ending.status is None:
        return replace(probe, state="timed out")
    return replace(
        probe,
        state="died",
        detail=ending.output.strip(),
        status=ending.status if ending.status >= 0 else None,
        signal=crash_files.signal_name(-ending.status) if ending.status < 0 else None,
        library=(native and native.library) or probe.library,
        instruction=native.instruction if native else None,
    )


def _supervise(start: Callable[[str], None], limit_s: float) -> Ending:
    with tempfile.TemporaryDirectory(prefix="firstfault-", ignore_cleanup_errors=True) as scratch:
        folder = Path(scratch)
        pid = os.fork()
        if pid == 0:
            _serve(start, folder)
        status = None
        try:
            status = _wait(pid, limit_s)
        finally:
            if status is None:
                os.kill(pid, signal.SIGKILL)
                os.waitpid(pid, 0)
        outcome = {}
        with suppress(ValueError):
            outcome = json.loads(left_behind(folder / "answer"))
        return Ending(
            answer=outcome.get("answer"),
            error=outcome.get("error"),
            traceback=outcome.get("traceback", ""),
            status=status,
            output=left_behind(folder / "output")[-_OUTPUT_KEPT:].decode(errors="replace"),
            native=crash_files.decode(left_behind(folder / "signal"), b""),
        )


def _serve(start: Callable[[str], None], folder: Path) -> NoReturn:
    try:
        import resource

        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        output = os.open(folder / "output", os.O_WRONLY | os.O_CREAT | os.O_APPEND)
        os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
        os.dup2(output, 1)
        os.dup2(output, 2)
        # `python -m` puts it there, and a checkout of torch is not the installed torch.
        if not os.getcwd().endswith("-packages"):
            sys.path[:] = [entry for entry in sys.path if os.path.abspath(entry) != os.getcwd()]
        if recorder := SignalRecorder.create():
            recorder.write_to(str(folder / "signal"))
            recorder.install_details()
        start(str(folder / "answer"))
    finally:
        os._exit(0)


def _wait(pid: int, limit_s: float) -> int | None:
    deadline, pause = time.monotonic() + limit_s, 0.001
    while time.monotonic() < deadline:
        ended, status = os.waitpid(pid, os.WNOHANG)
        if ended:
            return os.waitstatus_to_exitcode(status)
        time.sleep(pause)
        pause = min(2 * pause, 0.02)
    return None
