"""What a loss is fed: probabilities in place of logits, or shapes that broadcast to all pairs."""

from __future__ import annotations

from collections import deque
from typing import Any

from paddle import Tensor

from firstfault.frameworks.paddle.audit.check import AuditContext, Check, Step
from firstfault.frameworks.paddle.base.kernels import Kind
from firstfault.frameworks.paddle.base.names import Names
from firstfault.frameworks.paddle.record.tape import Call, Slot
from firstfault.observations.common import Shape
from firstfault.observations.misuse import OuterBroadcast, ScoredProbabilities
from firstfault.rules.misuse import judge_broadcast, judge_probabilities
from firstfault.watched import sites

# Each loss, and the activation that must not come before it.
_SECOND_TIME = {
    "cross_entropy_with_softmax": "softmax",
    "nll_loss": "softmax",
    "sigmoid_cross_entropy_with_logits": "sigmoid",
}
_USES_SOFTMAX = 3  # Its place among the arguments of `cross_entropy_with_softmax`.
_DISTANCES = ("square", "abs", "pow", "mul")
_TOTALS = ("mean", "sum")
_EXAMINED_UPDATES = 2  # The first may be special, and later ones are like the second.
_MOST_REMEMBERED = 16  # A cap on memory, for a loop with no update.


class Losses(Check):
    rules = ("misuse/probabilities", "misuse/broadcast")

    def __init__(self, audit: AuditContext) -> None:
        super().__init__(audit)
        self._outer: deque[tuple[Call, tuple[Shape, Shape]]] = deque(maxlen=_MOST_REMEMBERED)

    def before_subtraction(self, call: Call, args: Any) -> None:
        if len(args) > 1 and isinstance(args[0], Tensor) and isinstance(args[1], Tensor):
            one, other = tuple(args[0].shape), tuple(args[1].shape)
            row, column = sorted((one, other), key=len)
            is_outer = len(row) == 1 and row[0] > 1 and column == (row[0], 1)
            if is_outer and args[0].stop_gradient != args[1].stop_gradient:
                self._outer.append((call, (one, other)))

    def before_update(self, step: Step) -> None:
        outer = list(self._outer)
        self._outer.clear()
        if step.update.step >= _EXAMINED_UPDATES or not step.passes:
            return
        lineage = self.audit.recorder.tape.select(step.passes)
        makers = {slot: call for call in lineage for slot in call.outputs}
        self.audit.checked("misuse/broadcast")
        for call in lineage:
            if call.kernel.name in _SECOND_TIME:
                self._check_scores(call, makers)
        for call, shapes in outer:
            if call in lineage:
                self._check_pairs(call, shapes, lineage, makers)

    def _check_scores(self, loss: Call, makers: dict[Slot, Call]) -> None:
        self.audit.checked("misuse/probabilities")
        if "softmax" in loss.kernel.name and not loss.args[_USES_SOFTMAX]:
            return
        maker = makers.get(loss.inputs[0])
        while maker and maker.kernel.kind is Kind.VIEW:
            maker = makers.get(maker.inputs[0])
        if maker and maker.kernel.name == _SECOND_TIME[loss.kernel.name]:
            seen = ScoredProbabilities(
                step=self.run.step,
                loss=loss.maker(),
                activation=maker.maker(),
                module=Names().layer(maker.layer.layer) if maker.layer else None,
                classes=None,
            )
            self.audit.say(judge_probabilities(seen))

    def _check_pairs(
        self, call: Call, shapes: tuple[Shape, Shape], lineage: list[Call], makers: dict[Slot, Call]
    ) -> None:
        column = makers.get(call.inputs[len(shapes[1]) > len(shapes[0])])
        if column and column.kernel.name == "index" and any(i is None for i in column.args[1]):
            return  # `x[:, None]` asks for all pairs.
        last: Call | None = call
        while last and (last is call or last.kernel.neutral in _DISTANCES):
            made = set(last.outputs)
            users = [later for later in lineage if made.intersection(later.inputs)]
            # With a second operand, such as a matrix of weights, the pairs are meant.
            last = users[0] if len(users) == 1 and made.issuperset(users[0].inputs) else None
        if last is None or last.kernel.neutral not in _TOTALS or _has_axis(last):
            return
        predictions = (makers.get(slot) for slot in call.inputs if not slot.stopped)
        prediction = next(filter(None, predictions), None)
        seen = OuterBroadcast(
            step=self.run.step,
            operation=call.maker(),
            shapes=shapes,
            result=(shapes[0][0], shapes[0][0]),
            reduced_at=sites.location_of(last.site),
            predicted_at=sites.location_of(prediction.site) if prediction else None,
        )
        self.audit.say(judge_broadcast(seen))


def _has_axis(total: Call) -> bool:
    axis = total.args[1] if len(total.args) > 1 else (total.kwargs or {}).get("axis")
    return axis not in (None, [], (), [0, 1])
