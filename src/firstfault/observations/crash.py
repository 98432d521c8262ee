"""The death of a process."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING

from firstfault.findings import Finding, Location
from firstfault.findings.report import MemorySample
from firstfault.observations.limits import Limits

if TYPE_CHECKING:
    from firstfault.observations.cpu import Cpu, Instruction


@dataclass(frozen=True)
class Region:
    """One mapping of the address space."""

    start: int
    end: int
    permissions: str
    path: str


@dataclass(frozen=True, kw_only=True)
class NativeFault:
    """What the kernel said about a fatal signal."""

    code: int  # si_code
    sender: int | None  # The process that sent the signal, if it was sent.
    address: int | None
    writing: bool | None
    region: Region | None  # The mapping that holds `address`.
    near_stack_pointer: bool
    library: str | None  # Where the failing instruction is.
    calling_library: str | None  # The nearest caller outside the C runtime.
    in_main_thread: bool = True
    cpu: Cpu | None = None  # After SIGILL, as the process saw it.
    instruction: Instruction | None = None


@dataclass(frozen=True, kw_only=True)
class Death:
    signal: str
    pid: int | None = None
    worker: bool = False
    rank: int | None = None
    step: int | None = None
    location: Location | None = None
    exact: bool = False  # `location` was running; otherwise it is the last line seen.
    callers: tuple[Location, ...] = ()
    library_line: str | None = None
    in_main_thread: bool | None = None  # None where the process left no record.
    main_thread_at: Location | None = None
    native: NativeFault | None = None
    memory: tuple[MemorySample, ...] = ()
    memory_limit: int | None = None
    limits: Limits | None = None
    kernel_killed: bool | None = None  # Whether the out-of-memory killer acted during the run.
    asked_to_end: str | None = None  # An earlier signal, such as a scheduler's SIGTERM.
    survived: bool = False  # The command as a whole still ended well.
    foreseen: Finding | None = None  # Why it was about to abort, as the process itself said.
    held: Finding | None = None  # The largest growth that it had found.


@dataclass(frozen=True, kw_only=True)
class FailedAllocation:
    step: int | None
    location: Location | None
    callers: tuple[Location, ...] = ()
    rank: int | None = None
    on_device: bool = False
    requested_bytes: int | None = None
    address_space_limit: int | None = None
    memory: tuple[MemorySample, ...] = ()
    memory_limit: int | None = None
    held: Finding | None = None  # The process's own account, or else a growth that it had found.
