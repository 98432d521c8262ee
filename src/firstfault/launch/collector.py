"""Read each watched process's events as they arrive."""

from __future__ import annotations

import json
import os
import time
import traceback
from collections import deque
from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

from firstfault.files import left_behind
from firstfault.findings import Finding
from firstfault.findings.finding import joined
from firstfault.findings.report import Intervention
from firstfault.native.signal_recorder import FRAMES_SUFFIX
from firstfault.watched import channel, collective_log, scene
from firstfault.watched.pulse import Reading, read_pulse, resident_bytes

if TYPE_CHECKING:  # A run without ranks never pays for these.
    from firstfault.launch.ranks import Lookout, RankRecord
    from firstfault.observations.distributed import Job

_RANK_EVENTS = ("collective", "replica", "snapshot", "synced-at-end", "left-waiting")
_DEPARTED_KEPT = 256
_MOST_TRIALS = 10_000  # Keeps a report readable; the count goes on.
_MOST_RANKS = 16_384
_MOST_INTERVENTIONS = 10_000  # Keeps a long run's report readable. Each is still printed.
_MOST_GAPS = 100
_MOST_SCENES = 64  # Of some 50 KiB each. Doctor looks into 4.
_DEPARTED = ""  # In place of a stem.
_SUFFIXES = (
    *(channel.EVENTS, channel.PULSE, channel.PYTHON_STACK),
    *(collective_log.SUFFIX, scene.SUFFIX),
)


@dataclass
class ProcessRecord:
    stem: str
    pid: int = 0
    offset: int = 0
    python: dict[str, str] = field(default_factory=dict)
    worker: bool = False
    parent: int | None = None
    rank: RankRecord | None = None
    has_framework: bool = False
    ended: bool = False
    gone_at: float = 0.0
    exit: dict[str, Any] | None = None  # A failing `sys.exit`.
    sites: dict[int, tuple[str, int]] = field(default_factory=dict)
    exception: dict[str, Any] | None = None
    pulse: Reading = field(default_factory=Reading)
    resident_bytes: int = 0  # At the launcher's last look.
    python_stack: str = ""
    native_details: bytes = b""
    native_frames: bytes = b""

    @property
    def crashed(self) -> bool:
        return bool(self.python_stack or self.native_details)

    @property
    def has_worked(self) -> bool:
        return bool(self.pulse.updates or self.pulse.model_calls)

    @property
    def casualty(self) -> str | None:
        """What its exception ended: the program, a test or a thread."""
        return self.exception["casualty"] if self.exception else None


class Collector:
    def __init__(
        self,
        folder: Path,
        on_finding: Callable[[Finding], None],
        on_message: Callable[[str], None],
    ) -> None:
        self._folder = folder
        self._show = on_finding
        self._on_message = on_message
        self._live: dict[str, ProcessRecord] = {}
        # Loaders start new workers every epoch, so a long run has no end of processes.
        self._departed: deque[ProcessRecord] = deque(maxlen=_DEPARTED_KEPT)
        self._failed: deque[ProcessRecord] = deque(maxlen=_DEPARTED_KEPT)
        self.rank_processes: deque[ProcessRecord] = deque(maxlen=_MOST_RANKS)
        self.ranks: deque[RankRecord] = deque(maxlen=_MOST_RANKS)
        self._speakers: dict[str, int] = {}
        self._lookout: Lookout | None = None
        self._unshown: dict[str, Finding] = {}
        self._counts: dict[str, dict[str, int]] = {}
        self._findings: dict[str, Finding] = {}
        self.processes = 0
        self.updates = 0
        self.model_calls = 0
        self.python: dict[str, str] = {}
        self.frameworks: dict[str, str] = {}
        self.unsupported: str | None = None
        self.libraries: dict[str, str] = {}
        self.runtime: dict[str, Any] = {}
        self.gaps: list[str] = []
        self.unwatched: list[str] = []  # Processes that may have trained where we did not see it.
        self.scenes: list[bytes] = []  # What failing processes took down for doctor.
        self.drafts: list[
            str
        ] = []  # Of the capsules that we heard of. Whoever keeps them clears it.
        self.lost: str | None = None  # What the processes could not tell us, and why.
        self.detached: dict[str, str] | None = None
        self.checked: set[str] = set()
        self.inconclusive: set[str] = set()  # Rules whose experiment could not be run.
        self.unchecked: dict[str, tuple[str, str]] = {}  # By rule: a framework, and the reason.
        self.failed_checks: dict[str, dict[str, str]] = {}
        self.stopping: set[str] = set()  # The ids of the findings that stopped the program.
        self.killed_children: set[int] = set()
        self.lost_children: set[int] = set()  # Killed too, but the program may have meant it.
        self.child_statuses: dict[int, int] = {}  # As torchrun saw them, by pid.
        self.interventions: list[Intervention] = []
        self.stopped = False
        self.stop_went_uncaught = False  # In a thread or a child, which others may wait for.
        self._is_sweep = False
        self._trials: dict[str, set[int]] = {}  # Of each finding that stands for several.

    @property
    def records(self) -> list[ProcessRecord]:
        """Oldest first. Complete after the final poll."""
        known = {r.stem: r for r in (*self._failed, *self._departed, *self.rank_processes)}
        return [known[stem] for stem in sorted(known)]

    @cached_property
    def jobs(self) -> list[Job]:
        """Oldest first. Ask only once the ranks' fates are settled."""
        if not self.ranks:
            return []
        from firstfault.launch.ranks import jobs_of

        return jobs_of(self.ranks)

    @property
    def findings(self) -> list[Finding]:
        return [
            replace(self._in_context(finding), count=sum(self._counts[key].values()))
            for key, finding in self._findings.items()
        ]

    @property
    def work_so_far(self) -> int:
        """Updates and model calls, those of running processes too."""
        return sum(self.work())

    def work(self) -> tuple[int, int]:
        running = [read_pulse(stem + channel.PULSE) for stem in self._live]
        return (
            self.updates + sum(pulse.updates for pulse in running),
            self.model_calls + sum(pulse.model_calls for pulse in running),
        )

    def running_pids(self) -> list[int]:
        return [record.pid for record in self._live.values() if not record.ended]

    def has_ended(self, pid: int) -> bool:
        """Whether the last Python that had this pid ran its exit handlers."""
        records = [r for r in (*self.records, *self._live.values()) if r.pid == pid]
        return bool(records) and records[-1].ended

    def poll(self, final: bool = False) -> None:
        paths = sorted(self._folder.glob("*" + channel.EVENTS))
        stems = {str(path).removesuffix(channel.EVENTS) for path in paths}
        if not self._folder.is_dir() or not stems.issuperset(self._live):
            self.lost = f"some of the run, as its files in {self._folder.parent} were deleted"
        for stem in sorted({*stems, *self._live}):
            record = self._live.setdefault(stem, ProcessRecord(stem))
            gone = final or not channel.is_running(
                record.pid
            )  # Asked first, so that no line is missed.
            self._read(record)
            if gone:
                self._retire(record)
            elif record.pid:
                record.resident_bytes = resident_bytes(record.pid) or record.resident_bytes
        running = {stem: record.rank for stem, record in self._live.items() if record.rank}
        for finding in self._lookout.findings(running) if self._lookout else ():
            self._unshown[finding.id] = finding
        unshown, self._unshown = self._unshown, {}
        for finding in unshown.values():
            self._on_finding(self._findings.get(finding.id, finding))

    def note_failure(self, unseen: str, part: str, error: Exception) -> None:
        """Of the launcher's own code."""
        if part not in self.failed_checks:
            self._note_gap(f"{unseen}, as firstfault failed with {type(error).__name__}")
            self.failed_checks[part] = {"details": "".join(traceback.format_exception(error))}

    def _note_gap(self, text: str) -> None:
        if text not in self.gaps and len(self.gaps) < _MOST_GAPS:
            self.gaps.append(text)

    def _on_finding(self, finding: Finding) -> None:
        self._show(self._in_context(finding))

    def _in_context(self, finding: Finding) -> Finding:
        """A process cannot know whether its first training is the run's only one."""
        if trials := self._trials.get(finding.id):
            finding = replace(finding, evidence={**finding.evidence, "trials": sorted(trials)})
        return finding if self._is_sweep or finding.trial else replace(finding, trial=None)

    def _read(self, record: ProcessRecord) -> None:
        raw = left_behind(record.stem + channel.EVENTS, record.offset)
        whole = raw[: raw.rfind(b"\n") + 1]
        record.offset += len(whole)
        for line in whole.splitlines():
            with suppress(ValueError):  # A line that a full disk cut short.
                self._handle(record, json.loads(line))

    def _handle(self, record: ProcessRecord, event: dict[str, Any]) -> None:
        if isinstance(told := event.get("finding"), dict) and told.get("capsule"):
            self.drafts.append(told["capsule"])
        match event.pop("event"):
            case "start":
                record.pid = event["pid"]
                record.python = {"version": event["python"], "executable": event["executable"]}
                self.python = self.python or record.python
                self.processes += 1
            case "framework":
                self.frameworks[event["name"]] = event["version"]
                self.unsupported = self.unsupported or event["problem"]
                self.python, record.has_framework = record.python, True
            case "libraries":
                self.libraries.update(event["versions"])
            case "runtime":
                self.runtime.update(event)
            case "worker":
                record.worker, record.parent = True, event["parent"]
            case "rank":
                self._join(record, event)
            case name if name in _RANK_EVENTS and record.rank:
                record.rank.handle(name, event)
            case "site":
                record.sites[event["number"]] = (event["file"], event["line"])
            case "finding":
                self._add(record, Finding.from_json(event["finding"]))
            case "revised" if known := self._findings.get(event["finding"]["id"]):
                revised = replace(Finding.from_json(event["finding"]), ranks=known.ranks)
                if revised.aftermath != known.aftermath or not record.rank:
                    self._findings[known.id] = revised
                    self._on_finding(revised)
            case "amended" if known := self._findings.get(event["finding"]["id"]):
                amended = Finding.from_json(event["finding"])
                self._findings[known.id] = replace(amended, ranks=known.ranks)
            case "stopping":
                self.stopping.add(event["id"])
            case "checked":
                self.checked.add(event["rule"])
            case "unchecked":
                excuse = event["framework"], event["reason"]
                self.unchecked.update(dict.fromkeys(event["rules"], excuse))
            case "check-failed":
                self.failed_checks.update(dict.fromkeys(event["rules"], event))
                rules = ", ".join(event["rules"]) if len(event["rules"]) <= 2 else "silent faults"
                self._note_gap(
                    f"{rules or 'a part of the audit'}, as firstfault failed with {event['error']}"
                )
            case "count" if event["id"] in self._counts:
                self._count(record, event["id"], event["count"])
                self._note_trials(event["id"], [event.get("trial")])
            case "inconclusive":
                self.inconclusive.add(event["rule"])
            case "gap":
                self._note_gap(event["text"])
            case "detached" if self.detached is None:
                self.detached = event
                self._on_message(
                    f"a fault of our own ({event['error']}) ended the watching; the program goes on"
                )
            case "message":
                self._on_message(event["text"])
            case "intervention" if not event.get("agreed") or self._speaks(record):
                if len(self.interventions) < _MOST_INTERVENTIONS:
                    self.interventions.append(Intervention.from_json(event))
                self._on_message(f"step {event['step']}: {event['text']}")
            case "progress" if self._speaks(record):
                self._on_message(_progress(**event))
            case "exception" if event["casualty"] != "thread" or record.casualty != "program":
                record.exception = event
            case "child-killed":
                self.killed_children.add(event["pid"])
            case "child-lost":
                self.lost_children.add(event["pid"])
            case "child-failed":
                self.child_statuses[event["pid"]] = event["status"]
            case "exit":
                record.exit = event
            case "stopped":
                self.stopped = True
            case "stop-uncaught":
                self.stop_went_uncaught = True
            case "sweep":
                self._is_sweep = True
            case "end":
                record.ended = True

    def _join(self, record: ProcessRecord, event: dict[str, Any]) -> None:
        from firstfault.launch.ranks import Lookout, RankRecord

        if record.rank:  # It has joined another job.
            record.rank.finish()
        record.rank = RankRecord(**event, libraries=self.libraries)
        self.ranks.append(record.rank)
        self._lookout = self._lookout or Lookout()

    def _add(self, record: ProcessRecord, finding: Finding) -> None:
        self._count(record, finding.id, finding.count)
        self._note_trials(finding.id, finding.evidence.get("trials", ()))
        if record.rank and finding.ranks is None:
            finding = replace(finding, ranks=(record.rank.rank,))
        if known := self._findings.get(finding.id):
            self._findings[finding.id] = joined(known, finding)
        else:
            self._findings[finding.id] = finding
            if record.rank:  # The other ranks may be about to say the same.
                self._unshown[finding.id] = finding
            else:
                self._on_finding(finding)

    def _note_trials(self, finding_id: str, trials: Iterable[int | None]) -> None:
        for trial in (trial for trial in trials if trial is not None):
            if len(known := self._trials.setdefault(finding_id, set())) < _MOST_TRIALS:
                known.add(trial)

    def _count(self, record: ProcessRecord, finding_id: str, count: int) -> None:
        """Ranks meet a fault in the same steps, so their counts do not add up."""
        counts, source = self._counts.setdefault(finding_id, {}), record.rank
        key = source.job if source else record.stem
        counts[key] = max(count, counts.get(key, 0))

    def _speaks(self, record: ProcessRecord) -> bool:
        """One rank of each job does so for all: the lowest that is known when any first does."""
        rank = record.rank
        if rank and rank.job not in self._speakers:
            self._speakers[rank.job] = min(r.rank for r in self.ranks if r.job == rank.job)
        return rank is None or rank.rank == self._speakers[rank.job]

    def _retire(self, record: ProcessRecord) -> None:
        stem, native = record.stem, record.stem + channel.NATIVE
        record.pulse, record.gone_at = read_pulse(stem + channel.PULSE), time.time()
        record.sites = {n: line for n, line in record.sites.items() if n == record.pulse.site}
        for counts in self._counts.values():
            counts[_DEPARTED] = counts.get(_DEPARTED, 0) + counts.pop(stem, 0)
        if taken_down := left_behind(stem + scene.SUFFIX):
            self.scenes.append(taken_down)
            if len(self.scenes) > _MOST_SCENES:  # The first failures and the last tell most.
                del self.scenes[_MOST_SCENES // 2]
        if record.rank:
            record.rank.entries = collective_log.read_log(stem)
            self.rank_processes.append(record)
        record.python_stack = left_behind(stem + channel.PYTHON_STACK).decode(errors="replace")
        record.native_details = left_behind(native)
        record.native_frames = left_behind(native + FRAMES_SUFFIX)
        if record.pulse.lost_events:
            self.lost = f"some of the run, as {self._folder.parent} could not be written to"
        self.updates += record.pulse.updates
        self.model_calls += record.pulse.model_calls
        (self._failed if record.crashed or record.exception else self._departed).append(record)
        del self._live[stem]
        for path in (*(stem + suffix for suffix in _SUFFIXES), native, native + FRAMES_SUFFIX):
            with suppress(OSError):
                os.unlink(path)


def _progress(
    step: int,
    epoch: int | None,
    optimizer: int | None,
    window: int,
    running_average: float,
    epoch_average: float | None,
) -> str:
    counts = {"optimizer": optimizer, "epoch": epoch, "step": step}
    place = ", ".join(f"{name} {count}" for name, count in counts.items() if count is not None)
    in_epoch = "" if epoch_average is None else f", {epoch_average:.4g} in this epoch"
    return f"{place}: average loss {running_average:.4g} in the last {window} steps{in_epoch}"
