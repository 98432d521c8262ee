"""Settings that are stored where the optimizer does not read them, or reads them otherwise."""

from __future__ import annotations

import math
from collections.abc import Iterator
from functools import cached_property
from typing import Any

from firstfault.findings import Finding
from firstfault.frameworks.paddle.audit.check import Check, Step
from firstfault.frameworks.paddle.audit.mentions import Mentions
from firstfault.frameworks.paddle.base import private
from firstfault.observations.dialect import PADDLE
from firstfault.observations.ineffective import (
    DecayLoss,
    LostDecay,
    MultipliedRate,
    UnreadRate,
    UnreadSetting,
    UnusedDecay,
)
from firstfault.rules.ineffective.penalties import judge_decay, judge_lost_decay
from firstfault.rules.ineffective.schedules import judge_multiplied, judge_unread_rate
from firstfault.rules.ineffective.settings import judge_setting, misspelt
from firstfault.training.audit_schedule import is_sampled
from firstfault.training.history import History
from firstfault.watched import sites

_RATE, _DECAY = "learning_rate", "weight_decay"
_IN_GROUP = 'group["{}"]'
_OTHER_NAMES = {
    "lr": (_RATE,),
    "betas": ("beta1", "beta2"),
    "eps": ("epsilon",),
    "alpha": ("rho",),
    **dict.fromkeys(("wd", "decay", "l2", "regularizer", "regularization"), (_DECAY,)),
}
_FEWEST_UPDATES = 2  # After one, the program may be yet to apply the setting itself.
_MOST_GROUPS = 4  # More are a decay by depth, whose factors can be tiny.


class Settings(Check):
    rules = ("ineffective/setting", "ineffective/schedule", "ineffective/decay")

    def before_update(self, step: Step) -> None:
        if step.update.step and is_sampled(step.update.step, 1):
            self._check(step.optimizer, step.history)

    def finish(self) -> None:
        for optimizer, history in self.program.optimizers.items():
            if history.step >= _FEWEST_UPDATES:
                self._check(optimizer, history)

    def _check(self, optimizer: Any, history: History) -> None:
        if private.is_stock(optimizer) and (rate := private.rate(optimizer)) is not None:
            self.audit.checked("ineffective/setting")
            subject = _Optimizer(optimizer, history, rate)
            for finding in (*subject.of_attributes(), *subject.of_groups()):
                self.audit.say(finding)


class _Optimizer:
    """One look at one optimizer's settings."""

    def __init__(self, optimizer: Any, history: History, rate: float) -> None:
        self._optimizer = optimizer
        self._history = history
        self._rate = rate
        self._name, self._groups = type(optimizer).__name__, private.groups(optimizer)
        self._created_at = sites.location_of(history.created_at)
        self._is_steady = history.steady_rate is not None
        self._said: set[str] = set()  # One finding for a key, however many groups have it.

    def of_attributes(self) -> Iterator[Finding | None]:
        state = vars(self._optimizer)
        for name in ("lr", _RATE):
            if self._is_steady and _differs(state.get(name), self._rate):
                yield self._unread_rate("optimizer.{}", name, state[name], self._rate)
        value = private.coefficient(state.get(_DECAY))
        if value and value != private.decay(self._optimizer) and self._is_unread(_DECAY):
            lost = LostDecay(
                step=self._history.step,
                optimizer=self._name,
                value=value,
                loss=DecayLoss.UNREAD,
                setting=f"optimizer.{_DECAY}",
                parameters=len(private.parameters(self._optimizer)),
                set_at=self._mentions.setting(_DECAY),
                created_at=self._created_at,
            )
            yield judge_lost_decay(lost)

    def of_groups(self) -> Iterator[Finding | None]:
        known = {*private.group_defaults(self._optimizer), _RATE}
        for number, group in enumerate(self._groups):
            if not group["params"]:
                continue
            factor = private.rate_factor(group["params"][0])
            if _differs(group.get(_RATE), factor):  # It is read once, when the group is added.
                if self._is_steady:
                    yield self._unread_rate(_IN_GROUP, _RATE, group[_RATE], self._rate * factor)
            elif _RATE in group and len(self._groups) <= _MOST_GROUPS:
                yield self._multiplied(number, factor)
            for key in group.keys() - known - {"params"}:
                if isinstance(key, str) and (meant := _meant(key, known)):
                    yield self._unknown_key(number, group, key, meant, factor)

    @cached_property
    def _mentions(self) -> Mentions:
        return Mentions(self._history.created_at)

    def _is_unread(self, name: str) -> bool:
        """False if the program reads this itself, or if it has been dealt with."""
        is_new = name not in self._said
        self._said.add(name)
        return is_new and not self._mentions.reads(name)

    def _unread_rate(self, place: str, name: str, value: float, rate: float) -> Finding | None:
        if not self._is_unread(name):
            return None
        unread = UnreadRate(
            step=self._history.step,
            place=place.format(name),
            value=value,
            rate=rate,
            created_at=self._created_at,
            set_at=self._mentions.setting(name),
            dialect=PADDLE,
        )
        return judge_unread_rate(unread)

    def _multiplied(self, number: int, factor: float) -> Finding | None:
        factors = [private.rate_factor(g["params"][0]) for g in self._groups if g["params"]]
        schedule = private.schedule(self._optimizer)
        base = max(self._rate, *(getattr(schedule, name, 0.0) for name in ("base_lr", "end_lr")))
        seen = MultipliedRate(
            step=self._history.step,
            group=number,
            factor=factor,
            largest_factor=max(factors),
            base=base,
            set_at=self._mentions.setting(_RATE),
            created_at=self._created_at,
        )
        return judge_multiplied(seen)

    def _unknown_key(
        self, number: int, group: dict[str, Any], key: str, meant: tuple[str, ...], factor: float
    ) -> Finding | None:
        value = group[key]
        if meant == (_RATE,):
            rate = self._rate * factor
            schedule = private.schedule(self._optimizer)
            if not _differs(value, rate) or value == getattr(schedule, "base_lr", None):
                return None
            # Such a key never had an effect, whatever the schedule.
            return self._unread_rate(_IN_GROUP, key, value, rate)
        defaults = private.group_defaults(self._optimizer)
        applied = tuple(group.get(name, defaults[name]) for name in meant)
        if meant == (_DECAY,):
            value, applied = private.coefficient(value), (private.coefficient(applied[0]) or 0.0,)
        given = tuple(value) if isinstance(value, list | tuple) else (value,)
        is_numeric = all(isinstance(part, float | int) for part in given)
        if not is_numeric or given == applied or not self._is_unread(key):
            return None
        if meant == (_DECAY,):
            unused = UnusedDecay(
                optimizer=self._name,
                value=given[0],
                group=number,
                key=key,
                applied=applied[0] or 0.0,
                parameters=len(group["params"]),
                created_at=self._created_at,
                set_at=self._mentions.setting(key),
            )
            return judge_decay(unused)
        unread = UnreadSetting(
            step=self._history.step,
            optimizer=self._name,
            group=number,
            key=key,
            value=repr(value),
            meant=meant,
            applied=" and ".join(f"{n} = {v}" for n, v in zip(meant, applied, strict=True)),
            set_at=self._mentions.setting(key),
            created_at=self._created_at,
        )
        return judge_setting(unread)


def _differs(stored: Any, in_effect: float) -> bool:
    return isinstance(stored, float) and not math.isclose(stored, in_effect, rel_tol=1e-6)


def _meant(key: str, known: set[str]) -> tuple[str, ...]:
    meant = _OTHER_NAMES.get(key) or tuple(misspelt(key, known))
    return meant if known.issuperset(meant) else ()
