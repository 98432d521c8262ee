"""The forward pass of one taped step, which can be run again on the weights as they are now."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Sequence
from enum import Flag, auto
from typing import Any, NamedTuple

from paddle import Tensor

from firstfault.frameworks.paddle.base.kernels import Kind
from firstfault.frameworks.paddle.record.recorder import Recorder
from firstfault.frameworks.paddle.record.tape import Call, Slot
from firstfault.frameworks.paddle.replay.playback import Replay, obstacle_to

_CLASSES = ("cross_entropy_with_softmax", "nll_loss")
_YES_OR_NO = ("sigmoid_cross_entropy_with_logits", "bce_loss")
_DISTANCES = ("square", "pow", "abs")
_LEFT_OUT = (Kind.BACKWARD, Kind.HOOK)
_IGNORED = -100  # Paddle's default label for that.


class _Of(Flag):
    """What a tensor was computed from."""

    NOTHING = 0
    DATA = auto()
    WEIGHTS = auto()
    MODEL = DATA | WEIGHTS


class Goal(NamedTuple):
    """A loss that compares a model's result with targets from the data."""

    call: Call
    name: str  # Of the loss's kernel, or of what is done to the difference.
    target: Slot


class Lesson:
    def __init__(self, recorder: Recorder, passes: Sequence[Call]) -> None:
        self._recorder = recorder
        self._roots = [slot for call in passes for slot in call.args[0]]
        calls = recorder.tape.select(passes)
        self.calls = [call for call in calls if call.kernel.kind not in _LEFT_OUT]
        self._of: dict[Slot, _Of] = {}
        self._preparing: list[Call] = []  # Those that no weight has a part in.
        self._learning: list[Call] = []
        for call in self.calls:
            made_of = _Of.DATA if call.kernel.is_random and not call.inputs else _Of.NOTHING
            for slot in call.inputs:
                made_of |= self._made_of(slot)
            self._of |= dict.fromkeys(call.outputs, made_of)
            (self._learning if _Of.WEIGHTS in made_of else self._preparing).append(call)
        used = (slot for call in self._learning for slot in call.inputs)
        self.given = [slot for slot in dict.fromkeys(used) if self._made_of(slot) is _Of.DATA]
        self.goals = self._goals()

    @property
    def weights(self) -> list[Any]:
        return [s.pinned for call in self._learning for s in call.inputs if s.is_parameter]

    @property
    def is_drawn(self) -> bool:
        """The target is a random draw of this step, as in a benchmark or a diffusion model."""
        makers = (self._maker(self.behind(goal.target)[-1]) for goal in self.goals)
        return any(maker and maker.kernel.is_random for maker in makers)

    def behind(self, slot: Slot) -> list[Slot]:
        """It, and what it was made from: the first operand of each operation."""
        chain = [slot]
        for call in reversed(self._preparing):
            first = call.args[0] if call.args else None
            if chain[-1] in call.outputs and type(first) is Slot and first is not chain[-1]:
                if self._made_of(first) is not _Of.DATA:
                    break
                chain.append(first)
        return chain

    def user_of(self, slot: Slot) -> Call:
        return next(call for call in self._learning if slot in call.inputs)

    def batch(self) -> list[Tensor] | None:
        """What `given` stands for."""
        replay = self._prepared()
        return None if replay is None else [replay.tensor(slot) for slot in self.given]

    def loss(self, changes: dict[Slot, Tensor] | None = None) -> float:
        """NaN if it cannot be run."""
        if (replay := self._prepared()) is None:
            return math.nan
        replay.made |= changes or {}
        if replay.play(self._learning).error or not all(r in replay.made for r in self._roots):
            return math.nan
        return sum(float(replay.made[root].item()) for root in self._roots)

    def _prepared(self) -> Replay | None:
        if obstacle_to(self.calls, may_run_user_code=False):
            return None
        replay = Replay(self._recorder, self._preparing, {}).run()
        is_whole = all(slot in replay.made or slot.pinned is not None for slot in self.given)
        return replay if is_whole and not replay.error else None

    def _made_of(self, slot: Slot) -> _Of:
        if slot.is_parameter:
            return _Of.WEIGHTS
        is_number = slot.pinned is not None and math.prod(slot.pinned.shape) == 1
        return self._of.get(slot, _Of.NOTHING if is_number else _Of.DATA)

    def _maker(self, slot: Slot) -> Call | None:
        return next((call for call in self._preparing if slot in call.outputs), None)

    def _goals(self) -> list[Goal]:
        """One for each pass, if nothing else of the data or the model goes into its loss.

        That leaves out adversarial training, policy gradients and targets that a model computes.
        """
        makers = {slot: call for call in self._learning for slot in call.outputs}
        goals = [self._goal(root, makers) for root in self._roots]
        return [goal for goal in goals if goal] if all(goals) else []

    def _goal(self, slot: Slot, makers: dict[Slot, Call]) -> Goal | None:
        later: list[Call] = []
        while call := makers.get(slot):
            results = [s for s in call.inputs if self._made_of(s) is _Of.MODEL]
            data = [s for s in call.inputs if self._made_of(s) is _Of.DATA]
            name = call.kernel.name
            if call.kernel.neutral == "sub" and later and later[-1].kernel.name in _DISTANCES:
                name = later[-1].kernel.name
            if len(set(results)) != 1 or results[0] is slot:
                return None
            if data and name in (*_CLASSES, *_YES_OR_NO, *_DISTANCES, "huber_loss"):
                # A loss function masks by its targets. A factor of the user's may be a reward.
                masks = (c for c in later if any(self._made_of(s) is _Of.DATA for s in c.inputs))
                is_plain = all(
                    c.entry and (c.entry, c.site) == (call.entry, call.site) for c in masks
                )
                return Goal(call, name, data[0]) if is_plain else None
            later.append(call)
            slot = results[0]
        return None


def chance_of(lessons: Sequence[Lesson]) -> float | None:
    """The mean loss of the best answer that ignores the input."""
    name, targets = "", list[Any]()
    for lesson in lessons:
        batch = lesson.batch()
        for goal in lesson.goals if batch else ():
            assert batch
            name, target = goal.name, batch[lesson.given.index(goal.target)]
            if name in _CLASSES and target.is_floating_point():
                target = target.argmax(-1)
            targets += target.astype("float64").numpy().ravel().tolist()
    if name in _CLASSES:
        counts = Counter(label for label in targets if label != _IGNORED)
        return _entropy([count / counts.total() for count in counts.values()])
    if not targets:
        return None
    mean = math.fsum(targets) / len(targets)
    if name in _YES_OR_NO:
        return _entropy([mean, 1 - mean])
    power = 2 if name in ("square", "pow") else 1
    return math.fsum(abs(target - mean) ** power for target in targets) / len(targets)


def _entropy(shares: list[float]) -> float:
    return -sum(share * math.log(share) for share in shares if share > 0)
