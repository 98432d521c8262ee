"""From a diagnosis to a fix that has been tried."""

from __future__ import annotations

from contextlib import ExitStack
from dataclasses import dataclass
from typing import TYPE_CHECKING

from firstfault.findings import Finding
from firstfault.frameworks.torch.cure import numeric, samples
from firstfault.frameworks.torch.cure.changes import Treatment
from firstfault.frameworks.torch.cure.indices import IndexRemedies
from firstfault.frameworks.torch.cure.numeric import Expression
from firstfault.frameworks.torch.cure.rehearsal import rehearse
from firstfault.frameworks.torch.cure.trials import StepBench, Trials
from firstfault.frameworks.torch.growth import Amplifier
from firstfault.frameworks.torch.ledger import Update
from firstfault.frameworks.torch.names import Names
from firstfault.frameworks.torch.places import Place
from firstfault.frameworks.torch.replay import Replay
from firstfault.frameworks.torch.scene import Scene
from firstfault.frameworks.torch.taint import Origin
from firstfault.observations import remedy as remedies
from firstfault.observations.index import BadIndex
from firstfault.observations.nonfinite import NonfiniteFault
from firstfault.observations.remedy import Remedy
from firstfault.rules import proof
from firstfault.rules import remedies as plans
from firstfault.rules.mechanisms import written_op
from firstfault.watched.trials import Clock, besides_diagnosis

if TYPE_CHECKING:
    from firstfault.frameworks.torch.watcher import Watcher

_MOST_PLACES = 4


@dataclass(frozen=True)
class Traced:
    """What the replay that found a fault's origin knows, beyond plain data."""

    scene: Scene
    origin: Origin
    amplifier: Amplifier | None = None


def prove_nonfinite(
    watcher: Watcher,
    finding: Finding,
    fault: NonfiniteFault,
    traced: Traced,
    update: Update | None,
    names: Names,
) -> tuple[Finding, Treatment | None]:
    trials, clock, scene = Trials(), Clock(), traced.scene
    plan = plans.for_updates(fault)
    with besides_diagnosis(watcher.process, "further remedies"):
        if update and scene.has_gradients:
            rehearse(scene.recorder, update, plan, trials, clock)
        if proof.best(trials.done) is None and (plan := plans.for_step(fault)).ladders:
            speller = _Speller(watcher, traced, names)
            bench = StepBench(scene, update.ledger if update else None, clock)
            while bench.fails_as_it_is(speller.expressions, speller.look_at):
                bench.run(trials, plan, speller.treatment)
                if trials.cure or not speller.finds_another_place(trials, clock):
                    break
                trials.forget_rewrites()
    return proof.with_trials(finding, plan, trials.done), trials.cure


def prove_index(
    watcher: Watcher, finding: Finding, bad: BadIndex, scene: Scene, place: Place, names: Names
) -> Finding:
    trials, plan = Trials(), plans.for_index(bad)
    with besides_diagnosis(watcher.process, "further remedies"):
        expression = Expression.at(place, place.op, names)
        speller = IndexRemedies(bad, expression, names, watcher.parameters)
        bench = StepBench(scene, None, Clock())
        if plan.ladders and bench.fails_as_it_is(
            [expression] if expression else [], speller.look_at
        ):
            bench.run(trials, plan, speller.treatment)
    return proof.with_trials(finding, plan, trials.done)


class _Speller:
    def __init__(self, watcher: Watcher, traced: Traced, names: Names) -> None:
        self._provenance = watcher.parameters
        self._traced = traced
        self._names = names
        self._entries: list[samples.Entry] = []
        self._reaches_loss = bool(traced.scene.losses)
        first = self._birthplace(traced.origin)
        self.expressions = [first] if first else []

    def _birthplace(self, origin: Origin) -> Expression | None:
        place, birth = origin.place, origin.birth
        return Expression.at(place, written_op(birth), self._names) if place and birth else None

    def finds_another_place(self, trials: Trials, clock: Clock) -> bool:
        """As in `log(p)` and `log(1 - p)`: with one guarded, another needs the same guard."""
        if not trials.rewrites() or len(self.expressions) >= _MOST_PLACES:
            return False
        scene = self._traced.scene
        clock.before_replay()
        with ExitStack() as undo:
            trials.rewrites()[-1].install(undo)
            with scene.played(self._names) as (replay, sandbox):
                found = replay.tracer.taint.first_origin(scene.damaged(replay, sandbox))
        other = self._birthplace(found[0]) if found else None
        births = [found[0].birth if found else None, self._traced.origin.birth]
        ladders = [plans.for_operation(birth) for birth in births if birth]
        if other is None or len(ladders) < 2 or ladders[0] != ladders[1]:
            return False
        if any(other.probe.span == known.probe.span for known in self.expressions):
            return False
        self.expressions.append(other)
        return True

    def look_at(self, replay: Replay) -> None:
        self._entries = samples.entries_of(replay)
        self._reaches_loss |= any(call.function.is_loss for call in replay.calls)

    def treatment(self, remedy: Remedy) -> Treatment | None:
        traced, names, origin = self._traced, self._names, self._traced.origin
        match remedy:
            case remedies.ClipNorm(limit):
                return numeric.norm_clipping(limit)
            case remedies.ClipError(threshold) if traced.amplifier:
                return numeric.error_clipping(traced.amplifier, threshold, names)
            case remedies.WidenModule(levels) if origin.place:
                return numeric.wider_module(origin.place.module, levels, names)
            case remedies.DropSamples():
                return samples.dropping(self._entries, remedy, names, self._reaches_loss)
            case remedies.Initialise(bound) if origin.found:
                named = names.tensor(origin.found.tensor)
                return numeric.initialisation(named, bound, self._provenance)
        return numeric.of_operations(remedy, self.expressions)
