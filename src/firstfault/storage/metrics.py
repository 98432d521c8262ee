"""metrics.csv: the numbers that the tripwire reads anyway, one row per update."""

from __future__ import annotations

import itertools
import math
import os
import time
from collections import deque
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

BEFORE_CLIPPING = "gradient_norm_before_clipping"
HEADER = (
    "step,epoch,loss,running_average,epoch_average,gradient_norm,learning_rate,optimizer,"
    f"{BEFORE_CLIPPING}\n"
)
RUNNING_STEPS = 100
_FLUSH_SECONDS = 1.0
_PROGRESS_SECONDS = 5.0
_MOST_OPTIMIZERS = 256


@dataclass
class _Series:
    number: int
    recent: deque[float] = field(default_factory=lambda: deque(maxlen=RUNNING_STEPS))
    epoch: int | None = None
    total: float = 0.0
    count: int = 0
    step: int = 0
    is_shown: bool = True

    @property
    def running_average(self) -> float | None:
        return sum(self.recent) / len(self.recent) if self.recent else None

    @property
    def epoch_average(self) -> float | None:
        return self.total / self.count if self.count and self.epoch is not None else None


class Metrics:
    def __init__(self, folder: str | None, show: Callable[..., None] | None) -> None:
        self.rows: list[tuple[int, int | None, Mapping[str, Any]]] = []  # Optimizer, epoch, record.
        # By a record's id, for the updates whose gradients were clipped: it, and their norm before.
        self.before_clipping: dict[int, tuple[object, float | None]] = {}
        self.clippings: Any = None  # The calls since, once the program has made one.
        self.rank = 0
        self._folder = folder
        self._show = show
        self._path: str | None = None
        self._series: dict[int, _Series] = {}
        self._numbers = itertools.count()
        self._flush_at = 0.0
        self._show_at = time.monotonic() + _PROGRESS_SECONDS

    def after_update(self) -> None:
        now = time.monotonic()
        if now >= self._flush_at:
            self._flush_at = now + _FLUSH_SECONDS
            self.flush(showing=now >= self._show_at)

    def end_epoch(self) -> None:
        if self._show:
            self.flush(showing=True)

    def flush(self, *, showing: bool) -> None:
        rows, self.rows = self.rows, []
        text = "".join([self._line(*row) for row in rows])
        if text and self._folder:
            with suppress(OSError):  # A full disk is no reason to disturb the program.
                self._path = self._path or _create(self._folder, self.rank + 1)
                with open(self._path, "a") as file:
                    file.write(text)
        if showing and self._show:
            self._show_at = time.monotonic() + _PROGRESS_SECONDS
            for series in (s for s in self._series.values() if s.recent and not s.is_shown):
                series.is_shown = True
                self._show(
                    step=series.step,
                    epoch=series.epoch,
                    optimizer=series.number if len(self._series) > 1 else None,
                    window=len(series.recent),
                    running_average=series.running_average,
                    epoch_average=series.epoch_average,
                )

    def _line(self, optimizer: int, epoch: int | None, record: Mapping[str, Any]) -> str:
        series = self._series.get(optimizer)
        if series is None:
            if len(self._series) >= _MOST_OPTIMIZERS:
                del self._series[next(iter(self._series))]
            series = self._series[optimizer] = _Series(next(self._numbers))
        if epoch != series.epoch:
            series.epoch, series.total, series.count = epoch, 0.0, 0
        series.step, series.is_shown, loss = record["step"], False, record["loss"]
        if loss is not None and math.isfinite(loss):
            series.recent.append(loss)
            series.total, series.count = series.total + loss, series.count + 1
        norm = record["gradient_norm"]
        _, before = self.before_clipping.pop(id(record), (record, norm))
        numbers = (
            *(loss, series.running_average, series.epoch_average, norm, record.get("rate")),
            *(series.number, None if norm is None else before),
        )
        cells = ",".join(["" if number is None else f"{number:.7g}" for number in numbers])
        return f"{series.step},{'' if epoch is None else epoch},{cells}\n"


def _create(folder: str, first: int) -> str:
    """Each process that trains gets a file of its own."""
    for number in itertools.count(first):
        path = os.path.join(folder, f"metrics-{number}.csv" if number > 1 else "metrics.csv")
        with suppress(FileExistsError), open(path, "x") as file:
            file.write(HEADER)
            break
    return path
