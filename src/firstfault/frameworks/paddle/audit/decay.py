"""Which parameters an optimizer's weight decay really reached."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any

from paddle import Tensor

from firstfault.frameworks.paddle.audit.check import AuditContext, Check, Heard, Step
from firstfault.frameworks.paddle.base import private
from firstfault.frameworks.paddle.base.names import Names
from firstfault.frameworks.paddle.program.optimizers import Update
from firstfault.observations.ineffective import DecayLoss, LostDecay, UnusedDecay
from firstfault.rules.ineffective.penalties import judge_decay, judge_lost_decay
from firstfault.watched import bytecode, sites


class Decay(Check):
    """Looks at each optimizer's first update."""

    rules = ("ineffective/decay",)

    def __init__(self, audit: AuditContext) -> None:
        super().__init__(audit)
        self._heard: dict[str, Heard] = {}  # By the name of the optimizer's function.

    def before_update(self, step: Step) -> None:
        self._heard = {}
        optimizer = step.optimizer
        if not step.update.step and step.norms and private.decay(optimizer):
            filters = [
                name for name, _ in private.DECAY_FILTERS.values() if vars(optimizer).get(name)
            ]
            for name in (private.APPLY_UPDATE, *filters):
                self._heard[name] = self.audit.overhear(optimizer, name)

    def after_update(self, update: Update) -> None:
        self.audit.checked(*self.rules)
        heard, self._heard = self._heard, {}
        if not heard:
            return
        if not heard[private.APPLY_UPDATE]:
            self._say(update, DecayLoss.IGNORED, "weight_decay", update.parameters)
        self._check_groups(update)
        for argument, (name, means_decay) in private.DECAY_FILTERS.items():
            answers = heard.get(name, ())
            decays = {getattr(a[0], "name", a[0]): bool(said) == means_decay for a, said in answers}
            self._check_filter(update, argument, vars(update.optimizer).get(name), decays)

    def _check_groups(self, update: Update) -> None:
        groups = private.groups(update.optimizer)
        decaying = [n for n, g in enumerate(groups) if private.coefficient(g.get("weight_decay"))]
        if decaying and not any(groups[number]["params"] for number in decaying):
            unused = UnusedDecay(
                optimizer=type(update.optimizer).__name__,
                value=private.decay(update.optimizer),
                group=decaying[0],
                key="weight_decay",
                applied=0.0,
                parameters=len(update.parameters),
                created_at=sites.location_of(update.history.created_at),
            )
            self.audit.say(judge_decay(unused))

    def _check_filter(
        self, update: Update, argument: str, function: Any, decays: dict[str, bool]
    ) -> None:
        asked = [p for p in update.parameters if p.name in decays]
        matrices = [p for p in asked if p.ndim > 1]
        code = getattr(function, "__code__", None)
        if code and code.co_argcount and not bytecode.lines_reading(code, _subject(code)):
            return  # It gives one answer for all, on purpose.
        takes_names = private.DECAY_FILTERS[argument][1]
        if matrices and not any(decays.values()):
            if not self._is_shared(update, function):
                example = matrices[0] if takes_names else None
                self._say(update, DecayLoss.NONE_ACCEPTED, argument, asked, example, function)
        elif takes_names and (biases := [p for p in asked if decays[p.name] and ".b_" in p.name]):
            path = Names().label(biases[0]) or ""
            work = functools.partial(_prefers_weight, function, path)
            if path.endswith("bias") and self.audit.in_fork("a weight decay filter", work):
                self._say(update, DecayLoss.BIASES_ACCEPTED, argument, biases, biases[0], function)

    def _is_shared(self, update: Update, function: Any) -> bool:
        """One filter for several optimizers may rightly reject all of one's parameters."""
        others = (o for o, _ in self.program.optimizers.items() if o is not update.optimizer)
        own = set(map(id, update.parameters))
        return any(
            any(value is function for value in vars(other).values())
            and own.isdisjoint(map(id, private.parameters(other)))
            for other in others
        )

    def _say(
        self,
        update: Update,
        loss: DecayLoss,
        setting: str,
        parameters: Sequence[Tensor],
        example: Tensor | None = None,
        function: Any = None,
    ) -> None:
        code = getattr(function, "__code__", None)
        code = code if code and sites.owner(code.co_filename) == sites.USER else None
        path = None if example is None else Names().label(example)
        lost = LostDecay(
            step=update.step,
            optimizer=type(update.optimizer).__name__,
            value=private.decay(update.optimizer),
            loss=loss,
            setting=setting,
            parameters=len(parameters),
            example=(example.name, path) if example is not None and path else None,
            set_at=sites.locate(code.co_filename, code.co_firstlineno) if code else None,
            created_at=sites.location_of(update.history.created_at),
        )
        self.audit.say(judge_lost_decay(lost))


def _subject(code: Any) -> str:
    names = [name for name in code.co_varnames[: code.co_argcount] if name != "self"]
    return str(names[0] if names else "")


def _prefers_weight(function: Callable[[str], Any], bias: str) -> bool:
    """With a neutral layer name, so that only the last part decides."""
    with suppress(Exception):  # It may know only the names that it is really given.
        return not function("layer.bias") and bool(function("layer.weight")) and not function(bias)
    return False
