"""Run programs so many updates at a time. No two compute at once: they may share files."""

from __future__ import annotations

import os
import signal
import subprocess
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from firstfault.diff import parting
from firstfault.diff.sides import Side
from firstfault.errors import UsageError
from firstfault.files import decoded, left_behind
from firstfault.launch import command as commands
from firstfault.storage.fingerprints import Fingerprints
from firstfault.training.diffing.plan import LIMIT, PROBLEM, ROWS, Plan
from firstfault.watched.channel import is_running
from firstfault.watched.settings import Settings

_FIRST_TURN = 4
_GROWTH = 1.2  # So neither program goes more than a fifth past the update at which they part.
_GROWTH_ALONE = 4  # Where each turn has to start from the beginning.
_POLL_S = 0.005
_ENDING_S = 5.0  # Against a hang: a launcher such as torchrun ends soon after its ranks.

Ranks = dict[int, Fingerprints]


class Crowded(Exception):
    """A program failed while the other was alive. They may want one port, or one GPU's memory."""


class Running:
    def __init__(self, side: Side, folder: Path, log: Path, plan: Plan, hash_seed: str) -> None:
        self.side, self.folder, self.log = side, folder, log
        self._files: dict[Path, tuple[int, Fingerprints]] = {}
        self._process: subprocess.Popen[bytes] | None = None
        plan = plan._replace(moved=[side.tree, side.checkout] if side.checkout else [])
        settings = Settings(str(folder), side.cwd, launcher=os.getpid(), plan=plan._asdict())
        self._environment = {**commands.environment(settings), "PYTHONHASHSEED": hash_seed}

    @property
    def status(self) -> int | None:
        return self._process.poll() if self._process else None

    @property
    def is_waiting(self) -> bool:
        return self._process is not None and self.status is None

    @property
    def ranks(self) -> Ranks:
        """Where one process of a rank follows another, as in a sweep, their updates are joined."""
        found: Ranks = {}
        for _, one in (self._files[file] for file in sorted(self._files)):
            if first := found.get(rank := one.facts.get("rank", 0)):
                one = first.followed_by(one)
            found[rank] = one
        return found

    @property
    def is_distributed(self) -> bool:
        return any(one.facts.get("ranks", 1) > 1 for _, one in self._files.values())

    def advance(self, limit: int, progress: Callable[[str], None]) -> None:
        """Until each of its processes waits at this many updates, or it has ended."""
        self._set_limit(limit)
        self._process = self._process or self._start()
        while True:
            has_ended = self.status is not None
            self._read()
            if problem := decoded(left_behind(self.folder / PROBLEM)).partition("\n")[0]:
                raise UsageError(f"{self.side.name}: {problem}")
            waiting = [one for _, one in self._files.values() if len(one.rows) >= limit]
            if has_ended or (waiting and len(waiting) >= waiting[0].facts.get("ranks", 1)):
                return
            done = max((len(one.rows) for _, one in self._files.values()), default=0)
            progress(f"{self.side.name}, update {done:,}")
            time.sleep(_POLL_S)

    def stop(self) -> None:
        """Its clean-up does not run: that could save a half-trained model over a finished one."""
        if self._process is None or self.status is not None:
            return
        own = (one.facts.get("pid") for _, one in self._files.values())
        others = [pid for pid in own if pid and pid != self._process.pid and is_running(pid)]
        with suppress(OSError):
            os.killpg(self._process.pid, signal.SIGKILL)
        self._process.wait()
        self._set_limit(-1)  # Torchrun gives each rank a session of its own.
        deadline = time.monotonic() + _ENDING_S
        while any(map(_is_alive, others)) and time.monotonic() < deadline:
            time.sleep(_POLL_S)

    def failure(self) -> str:
        lines = [line.strip() for line in decoded(left_behind(self.log)).splitlines()]
        errors = [line for line in lines if line.partition(":")[0].endswith(("Error", "Exception"))]
        last = next(reversed(errors or [*filter(None, lines)]), "it printed nothing")
        return f"{self.side.name} ended with status {self.status}: {last[:300]} (see {self.log})"

    def _start(self) -> subprocess.Popen[bytes]:
        try:
            with self.log.open("wb") as log:
                return subprocess.Popen(
                    self.side.command,
                    cwd=self.side.cwd,
                    env={**self._environment, "PYTHONUNBUFFERED": "1"},
                    stdin=subprocess.DEVNULL,
                    stdout=log,
                    stderr=log,
                    start_new_session=True,
                )
        except OSError as error:
            raise UsageError(f"cannot start {self.side.command[0]}: {error.strerror}") from None

    def _set_limit(self, limit: int) -> None:
        self.folder.mkdir(exist_ok=True)
        (self.folder / f"{LIMIT}.part").write_text(str(limit))
        (self.folder / f"{LIMIT}.part").replace(self.folder / LIMIT)

    def _read(self) -> None:
        for file in self.folder.glob(f"*{ROWS}"):
            offset, known = self._files.get(file) or (0, Fingerprints())
            whole, end, _ = left_behind(file, offset).rpartition(b"\n")
            known.add(whole.decode().splitlines())
            if known.rows:
                self._files[file] = offset + len(whole + end), known


def _is_alive(pid: int) -> bool:
    """An orphan may stay a zombie, in a container whose first process reaps none."""
    return is_running(pid) and b") Z " not in left_behind(f"/proc/{pid}/stat")


class Runner:
    def __init__(
        self, sides: Sequence[Side], scratch: Path, out: Path, progress: Callable[[str], None]
    ) -> None:
        self.sides, self._scratch, self._out, self._progress = sides, scratch, out, progress
        self._runs = 0
        # As between any two plain runs, but each program keeps its own: it can then repeat itself.
        given = os.environ.get("PYTHONHASHSEED", "")
        self.hash_seeds = (given, given) if given.isdecimal() else ("1", "2")

    @contextmanager
    def _started(self, which: int, plan: Plan, seed: int | None = None) -> Iterator[Running]:
        side, self._runs = self.sides[which], self._runs + 1
        again = "-again" * (bool(plan.traced) or seed is not None)
        folder, log = self._scratch / str(self._runs), self._out / f"{side.name}{again}.log"
        running = Running(side, folder, log, plan, self.hash_seeds[which if seed is None else seed])
        try:
            yield running
        finally:
            running.stop()

    def alone(self, which: int, limit: int, plan: Plan, seed: int | None = None) -> Outcome:
        """`seed` is the side whose hash seed it gets."""
        with self._started(which, plan, seed) as running:
            running.advance(limit, self._progress)
            return Outcome(running)

    def in_turns(self, most: int, is_enough: Callable[[Outcome, Outcome], bool]) -> list[Outcome]:
        with suppress(Crowded), ExitStack() as stack:
            both = [stack.enter_context(self._started(which, Plan())) for which in (0, 1)]
            for limit in _limits(_FIRST_TURN, _GROWTH, most):
                for running, other in (both, both[::-1]):
                    running.advance(limit, self._progress)
                    if running.is_distributed or (running.status and other.is_waiting):
                        raise Crowded
                    if running.status and not running.ranks:
                        raise UsageError(running.failure())
                if is_enough(*(outcomes := [*map(Outcome, both)])):
                    break
            return outcomes
        outcomes = []
        for limit in _limits(16 * _FIRST_TURN, _GROWTH_ALONE, most):
            ended = [one if one.status is not None else None for one in outcomes] or [None, None]
            outcomes = [one or self.alone(n, limit, Plan()) for n, one in enumerate(ended)]
            if is_enough(*outcomes):
                break
        return outcomes


class Outcome:
    """Of a program that has ended, or waits."""

    def __init__(self, running: Running) -> None:
        self.ranks = {rank: parting.joined(run) for rank, run in running.ranks.items()}
        self.status, self.folder = running.status, running.folder
        self.failure = running.failure() if self.status else None


def _limits(limit: int, growth: float, most: int) -> Iterator[int]:
    while limit < most:
        yield limit
        limit = max(limit + _FIRST_TURN, int(limit * growth))
    yield most
