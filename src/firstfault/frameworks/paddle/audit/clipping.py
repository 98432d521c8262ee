"""Clipping that was asked for, beside the gradients that the update used."""

from __future__ import annotations

import functools
from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import paddle
from paddle import Tensor, nn

from firstfault.frameworks.paddle.audit.check import AuditContext, Check, Heard, Listening, Step
from firstfault.frameworks.paddle.audit.mentions import Mentions
from firstfault.frameworks.paddle.base import private, values
from firstfault.frameworks.paddle.program.optimizers import OptimizerHistory, Update
from firstfault.observations.ineffective import ClipOrder, ClippedUpdate, UsedUp
from firstfault.rules.ineffective.clipping import FEWEST_TIMES, ONLY_TO_LOG, exceeds, judge_clipping
from firstfault.watched import sites

_MOST_REMEMBERED = 32  # A cap on memory, for a loop that clips tensor by tensor.
_CLIPPERS = (nn.ClipGradByGlobalNorm, nn.ClipGradByNorm, nn.ClipGradByValue)


@dataclass(eq=False)
class _Ask:
    """A clipping object, or one call of a clipping function."""

    function: str
    limit: float
    site: sites.Site | None
    by_value: bool = False
    per_tensor: bool = False
    clipper: Any = None
    is_applied: bool = False
    given_to: list[OptimizerHistory] = field(default_factory=list)
    worst: ClippedUpdate | None = None  # Of the updates that it had no part in.
    # The rest is for a call.
    serial: int = 0
    parameters: frozenset[int] | None = None  # None where it was given an iterator.

    def seen_in(self, step: Step, order: ClipOrder, **facts: Any) -> ClippedUpdate:
        update = step.update
        pairs = zip(update.parameters, update.gradients, strict=True)
        gradients = [g for p, g in pairs if not self.parameters or id(p) in self.parameters]
        return ClippedUpdate(
            step=update.step,
            function=self.function,
            order=order,
            by_value=self.by_value,
            limit=self.limit,
            used=self._measure(gradients),
            clip_call=sites.location_of(self.site),
            update_call=step.location,
            **facts,
        )

    def _measure(self, gradients: Sequence[Tensor]) -> float:
        if self.by_value:
            return max((values.inspect(found)[0] for found in gradients), default=0.0)
        if self.per_tensor:
            return max((values.norm([found]) for found in gradients), default=0.0)
        return values.norm(gradients)


class Clipping(Check):
    rules = ("ineffective/clipping",)

    def __init__(self, audit: AuditContext) -> None:
        super().__init__(audit)
        self._objects: deque[_Ask] = deque(maxlen=_MOST_REMEMBERED)
        self._calls: deque[_Ask] = deque(maxlen=_MOST_REMEMBERED)
        self._awaited: list[tuple[_Ask, Heard, ClippedUpdate]] = []

    def listeners(self) -> Iterable[Listening]:
        for kind in _CLIPPERS:
            yield kind, "__init__", self._on_created
        yield private.Clipper, "__call__", self._on_called_by_hand
        for name in ("clip_grad_norm_", "clip_grad_value_"):
            yield nn.utils, name, functools.partial(self._on_function, name)

    def on_optimizer(self, optimizer: Any) -> None:
        history = self.program.optimizers.get(optimizer)
        for ask in self._held_by(optimizer):
            ask.given_to += [history] if history else []

    def before_update(self, step: Step) -> None:
        self._awaited = []
        update = step.update
        if not update.parameters:
            return
        self._check_calls(step)
        held, stored = self._held_by(update.optimizer), dict(_unread(update.optimizer))
        for ask in self._objects:
            if ask in held:
                self.audit.checked(*self.rules)
            if ask.is_applied:
                continue
            seen = ask.seen_in(step, ClipOrder.UNUSED, created_at=step.created_at)
            if ask in held:
                self._awaited.append((ask, self.audit.overhear(ask.clipper, private.CLIP), seen))
            elif id(ask.clipper) in stored and not (held or self._calls):
                ask.worst = None
                self._say_unread(seen, update, *stored[id(ask.clipper)])
            elif not (held or self._calls) and (not ask.worst or seen.used > ask.worst.used):
                ask.worst = seen

    def after_update(self, update: Update) -> None:
        is_clipped = any(heard for _, heard, _ in self._awaited)
        for ask, heard, seen in self._awaited:
            if heard:
                ask.is_applied = True
            elif is_clipped or self._calls:
                continue
            elif isinstance(update.optimizer, paddle.optimizer.LBFGS):
                ignored = replace(seen, order=ClipOrder.IGNORED, place=update.history.optimizer)
                self.audit.say(judge_clipping(ignored))
            elif update.history not in ask.given_to:  # Groups keep the one they were built with.
                self._say_unread(seen, update, "optimizer.{}", private.OWN_CLIPPER)
        self._awaited = []

    def finish(self) -> None:
        for ask in self._objects:
            is_in_use = ask.is_applied or any(history.step for history in ask.given_to)
            if ask.worst and ask.site and not is_in_use:
                self.audit.checked(*self.rules)
                is_idle = Mentions(ask.site).is_only_assigned(ask.site.line)
                self.audit.say(judge_clipping(replace(ask.worst, may_be_optional=not is_idle)))

    def _held_by(self, optimizer: Any) -> list[_Ask]:
        held = set(map(id, private.clippers(optimizer)))
        return [ask for ask in self._objects if id(ask.clipper) in held]

    def _say_unread(self, seen: ClippedUpdate, update: Update, form: str, name: str) -> None:
        mentions = Mentions(update.history.created_at)
        if not mentions.reads(name):
            self.audit.checked(*self.rules)
            place, stored_at = form.format(name), mentions.setting(name)
            unread = replace(seen, order=ClipOrder.UNREAD, place=place, stored_at=stored_at)
            self.audit.say(judge_clipping(unread))

    def _on_created(self, args: Any, kwargs: Any, result: None) -> None:
        clipper = args[0]
        by_value = isinstance(clipper, nn.ClipGradByValue)
        limit = max(abs(clipper.max), abs(clipper.min)) if by_value else float(clipper.clip_norm)
        if limit < ONLY_TO_LOG and private.is_stock(clipper):
            per_tensor = isinstance(clipper, nn.ClipGradByNorm)
            name = type(clipper).__name__
            self._objects.append(_Ask(name, limit, sites.here(), by_value, per_tensor, clipper))

    def _on_called_by_hand(self, args: Any, kwargs: Any, result: Any) -> None:
        for ask in self._objects:
            if ask.clipper is args[0]:
                ask.is_applied = True
                clipped = [p for p, _ in result if getattr(p, "need_clip", True)]
                self._note(replace(ask, site=sites.here()), clipped)

    def _on_function(self, name: str, args: Any, kwargs: Any, result: Any) -> None:
        by_value = "value" in name
        key = "clip_value" if by_value else "max_norm"
        given = {**dict(zip(("parameters", key, "norm_type"), args, strict=False)), **kwargs}
        if float(given[key]) < ONLY_TO_LOG and given.get("norm_type", 2) == 2:
            self._note(_Ask(name, float(given[key]), sites.here(), by_value), given["parameters"])

    def _note(self, ask: _Ask, parameters: Any) -> None:
        if not isinstance(parameters, Iterator):
            listed = [parameters] if isinstance(parameters, Tensor) else parameters
            ask.parameters = frozenset(map(id, listed))
        ask.serial = self.audit.recorder.serial
        self._calls.append(ask)

    def _check_calls(self, step: Step) -> None:
        recent = [ask for ask in self._calls if ask.serial >= step.update.history.updated_as]
        asks = [ask for ask in recent if not ask.parameters or ask.parameters & step.norms.keys()]
        if not (asks and step.passes):
            return
        self.audit.checked(*self.rules)
        ask = asks[-1]
        order = self._order(ask, step.update)
        iterator = UsedUp(name=None) if ask.parameters is None else None
        seen = ask.seen_in(step, order, backward_call=step.backward_at, iterator=iterator)
        is_wrong = order is not ClipOrder.IN_PLACE and exceeds(seen)
        if is_wrong and self._streak(ask.site) >= FEWEST_TIMES:
            self.audit.say(judge_clipping(seen))

    def _order(self, ask: _Ask, update: Update) -> ClipOrder:
        if ask.serial >= update.passes[-1].serial:
            if not ask.parameters:
                is_alone = len(self.program.optimizers) == 1
                return ClipOrder.NO_PARAMETERS if is_alone else ClipOrder.IN_PLACE
            edits = (c for c in self.audit.recorder.tape.now.calls if c.edits_gradient)
            is_copy = ask.clipper is not None and (ask.by_value or ask.per_tensor)
            return ClipOrder.LIST_DROPPED if is_copy and not any(edits) else ClipOrder.IN_PLACE
        if ask.serial >= update.passes[0].serial:
            return ClipOrder.BETWEEN_PASSES
        cleared = self.program.cleared.get(id(update.parameters[0]), 0)
        is_late = update.step and cleared >= ask.serial
        return ClipOrder.AFTER_UPDATE if is_late else ClipOrder.BEFORE_BACKWARD


def _unread(optimizer: Any) -> Iterator[tuple[int, tuple[str, str]]]:
    """All that is stored on an optimizer or in its groups, by id, and how its place is written."""
    if private.is_stock(optimizer):
        for name, value in vars(optimizer).items():
            yield id(value), ("optimizer.{}", name)
        for group in private.groups(optimizer):
            for key, value in group.items():
                yield id(value), ('group["{}"]', key)
