"""Tells the core's check of the loss curve what a constant would score."""

from __future__ import annotations

from firstfault.frameworks.torch.audit.check import AuditContext, Check
from firstfault.frameworks.torch.audit.learning.check import Learning
from firstfault.frameworks.torch.audit.schedules import Schedules
from firstfault.training.checks import curves
from firstfault.training.history import History


class Curves(curves.Curves, Check):
    def __init__(self, audit: AuditContext, schedules: Schedules, learning: Learning) -> None:
        super().__init__(audit, schedules)
        self._learning = learning

    def chance(self, history: History) -> float | None:
        return self._learning.chance(history)
