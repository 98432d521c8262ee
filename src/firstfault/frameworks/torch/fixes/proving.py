"""From a diagnosis to a fix that has been tried."""

from __future__ import annotations

from contextlib import ExitStack
from dataclasses import dataclass

from firstfault.findings import Finding
from firstfault.frameworks.torch.base.names import Names
from firstfault.frameworks.torch.base.places import Place
from firstfault.frameworks.torch.fixes import numeric, samples
from firstfault.frameworks.torch.fixes.changes import PreparedFix
from firstfault.frameworks.torch.fixes.indices import IndexFixes
from firstfault.frameworks.torch.fixes.numeric import Expression
from firstfault.frameworks.torch.fixes.rehearsal import rehearse
from firstfault.frameworks.torch.fixes.trials import StepBench, Trials
from firstfault.frameworks.torch.program.optimizers import Update
from firstfault.frameworks.torch.program.parameters import Parameters
from firstfault.frameworks.torch.replay.growth import Amplifier
from firstfault.frameworks.torch.replay.plan import ReplayPlan
from firstfault.frameworks.torch.replay.playback import Replay
from firstfault.frameworks.torch.replay.taint import Origin
from firstfault.observations import candidates
from firstfault.observations.candidates import CandidateFix
from firstfault.observations.index import BadIndex
from firstfault.observations.nonfinite import NonfiniteFault
from firstfault.rules import choosing, proof
from firstfault.rules.mechanisms import written_op
from firstfault.training.trials import Clock, besides_diagnosis

_MOST_PLACES = 4


@dataclass(frozen=True)
class Traced:
    """What the replay that found a fault's origin knows, beyond plain data."""

    replay_plan: ReplayPlan
    origin: Origin
    amplifier: Amplifier | None = None


def prove_nonfinite(
    parameters: Parameters,
    finding: Finding,
    fault: NonfiniteFault,
    traced: Traced,
    update: Update | None,
    names: Names,
) -> tuple[Finding, PreparedFix | None]:
    trials, clock, replay_plan = Trials(), Clock(), traced.replay_plan
    plan = choosing.for_updates(fault)
    with besides_diagnosis(replay_plan.replayer.process, "further remedies"):
        if update and replay_plan.has_gradients:
            rehearse(replay_plan.replayer, update, plan, trials, clock)
        if proof.best(trials.done) is None and (plan := choosing.for_step(fault)).ladders:
            preparer = _Preparer(parameters, traced, names)
            bench = StepBench(replay_plan, update.history if update else None, clock)
            while bench.fails_as_it_is(preparer.expressions, preparer.look_at):
                bench.run(trials, plan, preparer.prepared)
                if trials.fix or not preparer.finds_another_place(trials, clock):
                    break
                trials.forget_rewrites()
    return proof.with_trials(finding, plan, trials.done), trials.fix


def prove_index(
    parameters: Parameters,
    finding: Finding,
    bad: BadIndex,
    replay_plan: ReplayPlan,
    place: Place,
    names: Names,
) -> Finding:
    trials, plan = Trials(), choosing.for_index(bad)
    with besides_diagnosis(replay_plan.replayer.process, "further remedies"):
        expression = Expression.at(place, place.op, names)
        preparer = IndexFixes(bad, expression, names, parameters)
        bench = StepBench(replay_plan, None, Clock())
        if plan.ladders and bench.fails_as_it_is(
            [expression] if expression else [], preparer.look_at
        ):
            bench.run(trials, plan, preparer.prepared)
    return proof.with_trials(finding, plan, trials.done)


class _Preparer:
    def __init__(self, parameters: Parameters, traced: Traced, names: Names) -> None:
        self._provenance = parameters
        self._traced = traced
        self._names = names
        self._entries: list[samples.Entry] = []
        self._reaches_loss = bool(traced.replay_plan.losses)
        first = self._expression_at(traced.origin)
        self.expressions = [first] if first else []

    def _expression_at(self, origin: Origin) -> Expression | None:
        place, first_op = origin.place, origin.first_op
        return (
            Expression.at(place, written_op(first_op), self._names) if place and first_op else None
        )

    def finds_another_place(self, trials: Trials, clock: Clock) -> bool:
        """As in `log(p)` and `log(1 - p)`: with one guarded, another needs the same guard."""
        if not trials.rewrites() or len(self.expressions) >= _MOST_PLACES:
            return False
        replay_plan = self._traced.replay_plan
        clock.before_replay()
        with ExitStack() as undo:
            trials.rewrites()[-1].install(undo)
            with replay_plan.played(self._names) as (replay, sandbox):
                found = replay.tracer.taint.first_origin(replay_plan.damaged(replay, sandbox))
        other = self._expression_at(found[0]) if found else None
        first_ops = [found[0].first_op if found else None, self._traced.origin.first_op]
        ladders = [choosing.for_operation(first_op) for first_op in first_ops if first_op]
        if other is None or len(ladders) < 2 or ladders[0] != ladders[1]:
            return False
        if any(other.probe.span == known.probe.span for known in self.expressions):
            return False
        self.expressions.append(other)
        return True

    def look_at(self, replay: Replay) -> None:
        self._entries = samples.entries_of(replay)
        self._reaches_loss |= any(call.function.is_loss for call in replay.calls)

    def prepared(self, candidate: CandidateFix) -> PreparedFix | None:
        traced, names, origin = self._traced, self._names, self._traced.origin
        match candidate:
            case candidates.ClipNorm(limit):
                return numeric.norm_clipping(limit)
            case candidates.ClipError(threshold) if traced.amplifier:
                return numeric.error_clipping(traced.amplifier, threshold, names)
            case candidates.WidenModule(levels) if origin.place:
                return numeric.wider_module(origin.place.module, levels, names)
            case candidates.DropSamples():
                return samples.dropping(self._entries, candidate, names, self._reaches_loss)
            case candidates.Initialise(bound) if origin.found:
                named = names.tensor(origin.found.tensor)
                return numeric.initialisation(named, bound, self._provenance)
        return numeric.of_operations(candidate, self.expressions)
