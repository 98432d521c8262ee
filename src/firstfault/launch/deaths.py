"""Work out, from what they left behind, which processes died and how."""

from __future__ import annotations

import re
from collections.abc import Iterable, Iterator

from firstfault.findings import Location
from firstfault.findings.report import MemorySample
from firstfault.launch import machine
from firstfault.launch.child import Ending
from firstfault.launch.collector import Collector, ProcessRecord
from firstfault.native import crash_files
from firstfault.native.crash_files import signal_name
from firstfault.native.limits import these_limits
from firstfault.observations.crash import Death, FailedAllocation
from firstfault.rules.memory.refusal import read_refusal
from firstfault.watched import sites

FATAL = ("SIGFPE", "SIGSEGV", "SIGBUS", "SIGILL", "SIGABRT", "SIGKILL")
_SIGKILL = 9
_GRACE_S = 20
_HEADLINES = {
    "Floating": "SIGFPE",
    "Segmentation": "SIGSEGV",
    "Bus": "SIGBUS",
    "Illegal": "SIGILL",
    "Aborted": "SIGABRT",
}
_HEADLINE = re.compile(r"Fatal Python error: (\w+)")
_FRAME = re.compile(r'^ *File "(.*)", line (\d+)', re.MULTILINE)
_ESCAPE = re.compile(r"\\(?:x([0-9a-f]{2})|u([0-9a-f]{4})|U([0-9a-f]{8}))")


def deaths(collector: Collector, ending: Ending) -> Iterator[Death]:
    records = collector.records
    by_pid = {record.pid: record for record in records}
    dead = [(r, seen) for r in records if r.crashed and (seen := _recorded_signal(r))]
    killed = collector.killed_children | _killed_ranks(collector)
    dead += [(by_pid.get(pid) or ProcessRecord("", pid), "SIGKILL") for pid in sorted(killed)]
    unfinished = [
        r for r in records if not (r.ended or r.worker or r.crashed or r.pid == ending.pid)
    ]
    if ending.returncode < 0 and (name := signal_name(-ending.returncode)) in FATAL:
        if all(name != other for _, other in dead):  # Some wrappers die as their child did.
            dead.append((by_pid.get(ending.pid) or ProcessRecord("", ending.pid), name))
    # A shell reports 128 plus the signal; a Python wrapper that passes on -9 exits with 247.
    elif ending.returncode in (128 + _SIGKILL, 256 - _SIGKILL) and unfinished and not dead:
        dead.append((max(unfinished, key=lambda r: (r.counters.model_calls, r.stem)), "SIGKILL"))
    for record, name in dead:
        yield _death(record, name, by_pid.get(record.parent or -1), ending)


def _killed_ranks(collector: Collector) -> set[int]:
    """Those that torchrun lists as killed, but for those it killed itself, long after a failure."""
    failed = [r for r in collector.rank_processes if collector.child_statuses.get(r.pid)]
    jobs = {record.pid: record.rank.job for record in failed if record.rank}
    first = {jobs[r.pid]: r.gone_at for r in sorted(failed, key=lambda r: -r.gone_at)}
    return {
        record.pid
        for record in failed
        if collector.child_statuses[record.pid] == -_SIGKILL
        and record.gone_at - first[jobs[record.pid]] < _GRACE_S
    }


def failed_allocations(records: Iterable[ProcessRecord]) -> Iterator[FailedAllocation]:
    for record in records:
        if record.exception and record.exception.out_of_memory:
            message = record.exception.message
            places = [Location.from_json(place) for place in record.exception.locations]
            places[:0] = reversed(_users_lines(_FRAME.findall(message)))  # Raised in a worker.
            refusal = read_refusal(message)
            yield FailedAllocation(
                step=record.exception.step if record.counters.site else None,
                location=places[0] if places else None,
                callers=tuple(places[1:3]),
                rank=record.rank.rank if record.rank else None,
                on_device=refusal.on_device,
                requested_bytes=refusal.requested,
                memory=tuple(MemorySample(*sample) for sample in record.counters.samples),
                memory_limit=machine.memory_limit(),
                address_space_limit=record.exception.address_space_limit,
                held=record.memory_held,
            )


def _recorded_signal(record: ProcessRecord) -> str | None:
    if number := crash_files.signal_number(record.native_details):
        return signal_name(number)
    headline = _HEADLINE.search(record.python_stack)
    return _HEADLINES.get(headline[1]) if headline else None


def _death(record: ProcessRecord, name: str, parent: ProcessRecord | None, ending: Ending) -> Death:
    current, main = _current_and_main_thread(record.python_stack)
    frames = _frames_in(current or main)  # The one that got the signal may run no Python.
    native = crash_files.decode(record.native_details, record.native_frames)
    running = _users_lines(frames)
    library = next((f for f in frames if sites.owner(f[0]) == sites.LIBRARY), None)
    last_seen = record.sites.get(record.counters.site)
    if last_seen is None and parent:
        last_seen = parent.sites.get(parent.counters.site)
    counter = (parent or record).counters
    memory = [MemorySample(*sample) for sample in record.counters.samples]
    if record.resident_bytes > (memory[-1].host_bytes if memory else 0):
        memory.append(MemorySample(counter.step, counter.model_calls, record.resident_bytes))
    return Death(
        signal=name,
        pid=record.pid,
        worker=record.worker,
        rank=place.rank if (place := record.rank or (parent and parent.rank)) else None,
        step=counter.step if counter.site else None,
        location=running[0] if running else sites.locate(*last_seen) if last_seen else None,
        exact=bool(running),
        callers=tuple(running[1:3]),
        library_line=(
            sites.library_line(library[0], int(library[1]))
            if library and library == frames[0]
            else None
        ),
        in_main_thread=current == main if main else native.in_main_thread if native else None,
        main_thread_at=next(iter(_users_lines(_frames_in(main))), None),
        native=native,
        memory=tuple(memory),
        memory_limit=machine.memory_limit(),
        limits=these_limits() if name == "SIGBUS" else None,
        kernel_killed=ending.kernel_killed,
        asked_to_end=next(iter(ending.signals_received), None),
        survived=ending.returncode == 0,
        held=record.memory_held,
        foreseen=record.last_words if name == "SIGABRT" else None,
    )


def _current_and_main_thread(dump: str) -> tuple[str, str]:
    threads = [block for block in dump.split("\n\n") if _FRAME.search(block)]
    current = next((block for block in threads if "Current thread" in block), "")
    return current, threads[-1] if threads else ""


def _frames_in(thread: str) -> list[tuple[str, str]]:
    return [(_ESCAPE.sub(_unescape, file), line) for file, line in _FRAME.findall(thread)]


def _unescape(found: re.Match[str]) -> str:
    return chr(int(next(filter(None, found.groups())), 16))


def _users_lines(frames: list[tuple[str, str]]) -> list[Location]:
    own = (
        sites.locate(file, int(line)) for file, line in frames if sites.owner(file) == sites.USER
    )
    return list(dict.fromkeys(own))
