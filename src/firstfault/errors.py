"""Errors that reach the user."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any


class UsageError(Exception):
    """Bad input. The message names the cause and, where there is one, the next thing to try."""


class FaultError(RuntimeError):
    """firstfault was told to stop a training whose update would ruin the weights, and did."""

    def __init__(self, message: str, findings: Sequence[Any] = ()) -> None:
        super().__init__(message)
        self.findings = list(findings)
