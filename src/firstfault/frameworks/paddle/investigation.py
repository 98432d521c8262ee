"""Follow a non-finite value back to its birth, and hand the observation to the rules."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from types import FrameType
from typing import TYPE_CHECKING

from paddle import Tensor

from firstfault.findings import Finding, Location
from firstfault.frameworks.paddle import private, values
from firstfault.frameworks.paddle.cures import Treatment
from firstfault.frameworks.paddle.graph import Graph
from firstfault.frameworks.paddle.growth import growth_before
from firstfault.frameworks.paddle.kernels import RUNS_USER_CODE, Kind
from firstfault.frameworks.paddle.ledger import Update
from firstfault.frameworks.paddle.names import Names
from firstfault.frameworks.paddle.origins import Guilt, Origin
from firstfault.frameworks.paddle.proving import Bench
from firstfault.frameworks.paddle.replay import obstacle_to
from firstfault.frameworks.paddle.scene import Scene
from firstfault.frameworks.paddle.tape import Slot
from firstfault.observations.common import Maker
from firstfault.observations.dialect import PADDLE
from firstfault.observations.nonfinite import (
    NonfiniteFault,
    Outlier,
    Source,
    SourceKind,
    SpoiledUpdate,
    Trail,
    Training,
)
from firstfault.rules.nonfinite import birth_of, is_worth_reporting, judge_nonfinite
from firstfault.rules.optimizer import judge_update
from firstfault.watched import isolation, sites
from firstfault.watched.isolation import said_to_have_run_again

if TYPE_CHECKING:
    from firstfault.frameworks.paddle.watcher import Watcher


_CALLS_BACK = (*RUNS_USER_CODE, Kind.HOOK)


@dataclass(frozen=True)
class Diagnosis:
    finding: Finding
    matters: bool = True  # False for a value that was meant, or that no model had a part in.
    birth: object = None
    cure: Treatment | None = None
    scene: Scene | None = None


def investigate(
    watcher: Watcher,
    update: Update | None,
    inquire: Callable[[Investigation], Diagnosis],
    frames: Iterable[FrameType] | None = None,
) -> Diagnosis | None:
    """In a fork where the step holds code of the user's, which a replay would run again."""
    process, calls = watcher.process, watcher.recorder.tape.calls

    def work() -> Diagnosis:
        found = inquire(Investigation(watcher, update, frames))
        return Diagnosis(found.finding, found.matters, found.birth) if process.scratch else found

    if not any(call.kernel.kind in _CALLS_BACK for call in calls):
        return work()
    if watcher.policy.choice == "repair" or not (isolation.can_fork() and private.is_on_host()):
        with isolation.writing_nowhere():
            return work()
    try:
        return isolation.in_fork(process, work)
    except isolation.IsolationError as error:
        process.gap(f"the cause of a non-finite value, as {error}")
        return Investigation(watcher, update, frames).unlocated(str(error)) if update else None


class Investigation:
    def __init__(
        self, watcher: Watcher, update: Update | None, frames: Iterable[FrameType] | None = None
    ) -> None:
        self._watcher, self._update = watcher, update
        self._tape = watcher.recorder.tape
        self._names = Names(frames)
        self._noticed_at = sites.location_of(sites.user_site(next(iter(self._names.frames), None)))

    def gradients(self) -> Diagnosis:
        update = self._update
        assert update

        def scene(follow_bad: bool) -> Scene:
            passes, parameters = update.passes, update.parameters
            return Scene.of_gradients(self._watcher, passes, parameters, follow_bad=follow_bad)

        if flawed := self._watcher.lookups.behind(scene(False).calls):
            return Diagnosis(flawed)
        return replace(self._diagnose(scene, is_grave=True), matters=True)

    def values(
        self, slots: Sequence[Slot], *, is_grave: bool = False, buffers: Sequence[Tensor] = ()
    ) -> Diagnosis:
        def scene(follow_bad: bool) -> Scene:
            return Scene(self._watcher, self._tape.select([], slots, follow_bad=follow_bad), slots)

        return self._diagnose(scene, is_grave=is_grave, buffers=self._names.labels(buffers))

    def arithmetic(self, spoiled: Sequence[Tensor]) -> Diagnosis:
        """The gradients were finite; the optimizer's own arithmetic was not."""
        update, training, parameter = self._update, self._training(), spoiled[0]
        assert update and training
        bad, epsilon = values.bad_value(parameter), private.epsilon(update.optimizer)
        gradient = values.array(private.gradient(parameter))
        held = private.state_of(update.optimizer, parameter)
        state = {
            name: number
            for name, tensor in held.items()
            if tensor.shape == parameter.shape
            if (number := values.at(values.array(tensor), bad.element)) is not None
        }
        is_lost = epsilon is not None and values.rounds_to_zero(epsilon, parameter)
        observed = SpoiledUpdate(
            step=update.step,
            parameter=self._names.labels([parameter])[0],
            bad=bad,
            spoiled=len(spoiled),
            training=training,
            gradient=None if update.evaluation else values.at(gradient, bad.element),
            state=state,
            eps=epsilon,
            eps_as_stored=0.0 if is_lost else epsilon,
            was_repeated=False,
            dialect=PADDLE,
        )
        return Diagnosis(judge_update(observed))

    def unlocated(self, obstacle: str) -> Diagnosis:
        return Diagnosis(judge_nonfinite(replace(self._fault(()), obstacle=obstacle)))

    def _fault(self, buffers: tuple[str, ...]) -> NonfiniteFault:
        return NonfiniteFault(
            step=self._update.step if self._update else self._watcher.step,
            trail=None,
            noticed_at=self._noticed_at,
            training=self._training(),
            spoiled_buffers=buffers,
            dialect=PADDLE,
        )

    def _diagnose(
        self, build: Callable[[bool], Scene], *, is_grave: bool, buffers: tuple[str, ...] = ()
    ) -> Diagnosis:
        fault = self._fault(buffers)
        scenes = [build(True), build(False)]
        for scene in scenes[: 1 + (len(scenes[0].calls) != len(scenes[1].calls))]:
            if obstacle := obstacle_to(scene.calls, may_run_user_code=is_grave):
                continue
            graph, origin = scene.trace(self._names)
            if origin and (origin.birth or origin.value.original is not None):
                return self._conclude(fault, scene, graph, origin)
            obstacle = self._why_not(scene, graph)
        if not is_grave:
            self._watcher.process.gap(f"the cause of a non-finite value, as {obstacle}")
        return Diagnosis(judge_nonfinite(replace(fault, obstacle=obstacle)), bool(buffers))

    def _conclude(
        self, fault: NonfiniteFault, scene: Scene, graph: Graph, origin: Origin
    ) -> Diagnosis:
        made = [graph.replay.made.get(slot) for slot in scene.results]
        from_model = any(graph.value_of(t).from_model for t in made if t is not None)
        trail = Trail(turned=origin.turned, from_model=from_model, through_loss=origin.through_loss)
        amplifier = None
        if origin.birth:
            found = growth_before(origin, graph, self._names, self._set_at)
            growth, amplifier = found or (None, None)
            trail = replace(trail, birth=origin.birth, growth=growth)
        else:
            is_meant = origin.guilt is Guilt.MASK
            trail = replace(
                trail, source=self._source(origin), from_model=from_model and not is_meant
            )
        fault = replace(fault, trail=trail, outlier=_outlier(graph))
        trial = self._update.trial if self._update else None
        finding, cure = replace(judge_nonfinite(fault), trial=trial), None
        matters = bool(scene.parameters) or is_worth_reporting(trail, bool(fault.spoiled_buffers))
        is_new = not self._watcher.verdicts.has_published(finding.id)
        repairs = self._watcher.policy.choice == "repair"
        calls_back = any(call.kernel.kind in _CALLS_BACK for call in scene.calls)
        if calls_back and not (repairs or self._watcher.process.scratch):
            finding = said_to_have_run_again(finding)
        elif matters and (is_new or repairs):
            ledger = self._update.ledger if self._update else None
            bench = Bench(scene, graph, origin, amplifier, ledger, self._names)
            finding, cure = bench.prove(finding, fault)
        return Diagnosis(finding, matters, birth_of(trail), cure, scene)

    def _why_not(self, scene: Scene, graph: Graph) -> str:
        if graph.replay.is_partial or (self._update and not self._update.is_whole):
            return "the step is larger than the tape"
        if graph.replay.error:
            return f"the replay raised {graph.replay.error}"
        if not scene.calls:
            return "it came from code that is not taped"
        if private.has_peers():
            return "this rank's replay gave finite values, so it may have come from another"
        if any(call.kernel.kind is Kind.COMPILED for call in scene.calls):
            return "the step is finite when its `to_static` code is replayed eagerly"
        return "the replay gave finite values, so the step depends on something that is not taped"

    def _set_at(self, parameter: Tensor) -> Location | None:
        write = self._watcher.recorder.writes.get(parameter)
        creation = self._watcher.creations.get(parameter)
        return sites.location_of(write.site if write else creation[0] if creation else None)

    def _source(self, origin: Origin) -> Source:
        watcher, value = self._watcher, origin.value
        tensor, named = value.original, self._names.tensor(value.original)
        kind = SourceKind.PARAMETER if value.is_parameter else SourceKind.INPUT
        if named and named.is_buffer:
            kind = SourceKind.BUFFER
        user = value.users[0].call if value.users else None
        source = Source(
            kind=kind,
            name=self._names.label(tensor),
            bad=values.bad_value(value.tensor),
            used_at=sites.location_of(user.site) if user else None,
            numpy_warning=watcher.numpy_warnings.last,
            set_up_birth=watcher.suspicions.set_up_births.get(tensor),
        )
        if kind is SourceKind.INPUT:
            maker = self._tape.maker_of(tensor)
            source = replace(source, maker=maker.maker() if maker else None)
            if origin.entered and (layer := origin.entered[1].call.layer):
                outermost = self._names.layer(list(layer.outwards())[-1].layer)
                entered = values.bad_value(origin.entered[0].tensor)
                source = replace(source, entered=entered, entered_module=outermost)
            return source
        write, creation = watcher.last_write(tensor), watcher.creations.get(tensor)
        created_at = sites.location_of(creation[0]) if creation else None
        return replace(
            source,
            maker=write.maker() if write else None,
            creation=Maker("create_parameter", created_at) if created_at else None,
        )

    def _training(self) -> Training | None:
        update = self._update
        if update is None:
            latest = self._watcher.updates.latest
            return latest.training() if latest else None
        return update.ledger.training(
            update_at=sites.location_of(update.site),
            backward_at=sites.location_of(update.passes[-1].site) if update.passes else None,
            evaluation=update.evaluation,
            line_search=update.line_search,
            trial_weight_norm=update.trial_weight_norm,
            bad_gradients=self._names.labels(update.bad),
            parameters=len(update.parameters),
        )


def _outlier(graph: Graph) -> Outlier | None:
    """The largest of the numbers that go into a model."""
    entries = [
        (value, step)
        for step in graph.steps
        if step.call.layer
        for value in step.inputs
        if value.peak and not (value.from_model or value.kinds) and len(value.tensor.shape) > 1
    ]
    if not entries:
        return None
    value, step = max(entries, key=lambda entry: entry[0].peak)
    numbers = abs(values.array(value.tensor))
    rows = numbers.reshape(len(numbers), -1).max(1)
    return Outlier(
        largest=value.peak,
        typical=sorted(rows.tolist())[(len(rows) - 1) // 2],
        position=int(rows.argmax()),
        location=sites.location_of(step.call.site),
    )
