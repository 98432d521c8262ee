"""What the launcher tells each watched process, through one environment variable."""

from __future__ import annotations

import json
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

VARIABLE = "FIRSTFAULT_RUN"
STOPPED_STATUS = 86
FAULT_POLICIES = ("continue", "stop", "skip", "repair")
DEFAULT_POLICY = "continue"


class Settings(NamedTuple):
    events: str  # The folder for each process's files.
    root: str  # Source paths are given relative to it.
    deep_from: int | None = None
    like_cuda: bool = False
    record_all: bool = False  # Never pause the tape.
    ignored: Sequence[str] = ()  # Rules whose checks need not run.
    out: str | None = None
    progress: bool = False
    checkpoint_dir: str | None = None
    checkpoint_every: int | None = None  # Updates; None for every epoch.
    keep: int | None = None
    on_fault: str = DEFAULT_POLICY
    in_process: bool = False  # `firstfault.watch()`: there is no launcher, and watching will end.
    launcher: int = 0  # Its pid.
    share_text: bool = False  # A decoded sample may go into the report.
    plan: Mapping[str, Any] | None = None  # Of `firstfault diff`, which checks for no fault.

    def encode(self) -> str:
        return json.dumps(self._asdict())

    @classmethod
    def decode(cls, text: str) -> Settings:
        return cls(**json.loads(text))
