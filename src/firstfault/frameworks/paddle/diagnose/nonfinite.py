"""Follow a non-finite value back to its birth, and hand the observation to the rules."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from types import FrameType

from paddle import Tensor

from firstfault.findings import Location
from firstfault.frameworks.paddle.base import private, values
from firstfault.frameworks.paddle.base.kernels import RUNS_USER_CODE, Kind
from firstfault.frameworks.paddle.base.names import Names
from firstfault.frameworks.paddle.diagnose.lookups import Lookups
from firstfault.frameworks.paddle.fixes.proving import Bench
from firstfault.frameworks.paddle.program.optimizers import Update
from firstfault.frameworks.paddle.program.records import Program
from firstfault.frameworks.paddle.record.recorder import Recorder
from firstfault.frameworks.paddle.record.tape import Slot
from firstfault.frameworks.paddle.replay.graph import Graph
from firstfault.frameworks.paddle.replay.growth import growth_before
from firstfault.frameworks.paddle.replay.origins import Guilt, Origin
from firstfault.frameworks.paddle.replay.plan import ReplayPlan
from firstfault.frameworks.paddle.replay.playback import obstacle_to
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
from firstfault.rules.nonfinite import is_worth_reporting, judge_nonfinite, origin_key
from firstfault.rules.optimizer import judge_update
from firstfault.training.diagnosis import Diagnosis, Repair
from firstfault.training.run import Run
from firstfault.watched import isolation, sites
from firstfault.watched.isolation import said_to_have_run_again

_CALLS_BACK = (*RUNS_USER_CODE, Kind.HOOK)


class Investigation:
    def __init__(
        self,
        run: Run,
        recorder: Recorder,
        program: Program,
        update: Update | None,
        frames: Iterable[FrameType] | None = None,
    ) -> None:
        self._run, self._recorder, self._program, self._update = run, recorder, program, update
        self._tape = recorder.tape
        self._names = Names(frames)
        self._noticed_at = sites.location_of(sites.user_site(next(iter(self._names.frames), None)))

    def apart(self, inquire: Callable[[], Diagnosis]) -> Diagnosis | None:
        """In a fork where the step holds code of the user's, which a replay would run again."""
        process, repairs = self._run.process, self._run.settings.on_fault == "repair"
        if not any(call.kernel.kind in _CALLS_BACK for call in self._tape.calls):
            return inquire()
        if repairs or not (isolation.can_fork() and private.is_on_host()):
            with isolation.writing_nowhere():
                return inquire()
        try:
            return isolation.in_fork(process, inquire)
        except isolation.IsolationError as error:
            process.not_checked(f"the cause of a non-finite value, as {error}")
            fault = replace(self._fault(()), obstacle=str(error))
            return Diagnosis(judge_nonfinite(fault)) if self._update else None

    def gradients(self, lookups: Lookups) -> Diagnosis:
        update = self._update
        assert update

        def replay_plan(follow_bad: bool) -> ReplayPlan:
            passes, parameters = update.passes, update.parameters
            return ReplayPlan.of_gradients(
                self._recorder, passes, parameters, follow_bad=follow_bad
            )

        if flawed := lookups.behind(replay_plan(False).calls):
            return Diagnosis(flawed)
        return replace(self._diagnose(replay_plan, is_grave=True), matters=True)

    def values(
        self, slots: Sequence[Slot], *, is_grave: bool = False, buffers: Sequence[Tensor] = ()
    ) -> Diagnosis:
        def replay_plan(follow_bad: bool) -> ReplayPlan:
            return ReplayPlan(
                self._recorder, self._tape.select([], slots, follow_bad=follow_bad), slots
            )

        return self._diagnose(replay_plan, is_grave=is_grave, buffers=self._names.labels(buffers))

    def buffers(self, spoiled: Sequence[Tensor]) -> Diagnosis:
        writers = [call for call in self._tape.now.calls if "batch_norm" in call.kernel.name]
        found = self.values([slot for call in writers for slot in call.outputs], buffers=spoiled)
        return replace(found, explains=tuple(("source", n) for n in self._names.labels(spoiled)))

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

    def _fault(self, buffers: tuple[str, ...]) -> NonfiniteFault:
        return NonfiniteFault(
            step=self._update.step if self._update else self._run.step,
            trail=None,
            noticed_at=self._noticed_at,
            training=self._training(),
            spoiled_buffers=buffers,
            dialect=PADDLE,
        )

    def _diagnose(
        self, build: Callable[[bool], ReplayPlan], *, is_grave: bool, buffers: tuple[str, ...] = ()
    ) -> Diagnosis:
        fault = self._fault(buffers)
        scenes = [build(True), build(False)]
        for replay_plan in scenes[: 1 + (len(scenes[0].calls) != len(scenes[1].calls))]:
            if obstacle := obstacle_to(replay_plan.calls, may_run_user_code=is_grave):
                continue
            graph, origin = replay_plan.trace(self._names)
            if origin and (origin.first_op or origin.value.original is not None):
                return self._conclude(fault, replay_plan, graph, origin)
            obstacle = self._why_not(replay_plan, graph)
        if not is_grave:
            self._run.process.not_checked(f"the cause of a non-finite value, as {obstacle}")
        return Diagnosis(judge_nonfinite(replace(fault, obstacle=obstacle)), bool(buffers))

    def _conclude(
        self, fault: NonfiniteFault, replay_plan: ReplayPlan, graph: Graph, origin: Origin
    ) -> Diagnosis:
        made = [graph.replay.made.get(slot) for slot in replay_plan.results]
        from_model = any(graph.value_of(t).from_model for t in made if t is not None)
        trail = Trail(turned=origin.turned, from_model=from_model, through_loss=origin.through_loss)
        amplifier = None
        if origin.first_op:
            found = growth_before(origin, graph, self._names, self._set_at)
            growth, amplifier = found or (None, None)
            trail = replace(trail, first_op=origin.first_op, growth=growth)
        else:
            is_meant = origin.guilt is Guilt.MASK
            trail = replace(
                trail, source=self._source(origin), from_model=from_model and not is_meant
            )
        fault = replace(fault, trail=trail, outlier=_outlier(graph))
        trial = self._update.trial if self._update else None
        finding, fix = replace(judge_nonfinite(fault), trial=trial), None
        matters = bool(replay_plan.parameters) or is_worth_reporting(
            trail, bool(fault.spoiled_buffers)
        )
        is_new = not self._run.reporter.has_published(finding.id)
        repairs = self._run.settings.on_fault == "repair"
        calls_back = any(call.kernel.kind in _CALLS_BACK for call in replay_plan.calls)
        if calls_back and not (repairs or self._run.process.scratch):
            finding = said_to_have_run_again(finding)
        elif matters and (is_new or repairs):
            history = self._update.history if self._update else None
            bench = Bench(replay_plan, graph, origin, amplifier, history, self._names)
            finding, fix = bench.prove(finding, fault)
        repair = None
        if fix and repairs:
            # A changed operand does not reach inside `to_static` code or `recompute`.
            is_opaque = any(call.kernel.kind in RUNS_USER_CODE for call in replay_plan.calls)
            lasts = fix.change.clipped_layer is not None or not is_opaque
            repair = Repair(fix.summary, lasts, False, (fix.change, replay_plan))
        return Diagnosis(finding, matters, origin_key(trail), repair=repair)

    def _why_not(self, replay_plan: ReplayPlan, graph: Graph) -> str:
        if graph.replay.is_partial or (self._update and not self._update.is_whole):
            return "the step is larger than the tape"
        if graph.replay.error:
            return f"the replay raised {graph.replay.error}"
        if not replay_plan.calls:
            return "it came from code that is not taped"
        if private.has_peers():
            return "this rank's replay gave finite values, so it may have come from another"
        if any(call.kernel.kind is Kind.COMPILED for call in replay_plan.calls):
            return "the step is finite when its `to_static` code is replayed eagerly"
        return "the replay gave finite values, so the step depends on something that is not taped"

    def _set_at(self, parameter: Tensor) -> Location | None:
        write = self._recorder.writes.get(parameter)
        creation = self._program.creations.get(parameter)
        return sites.location_of(write.site if write else creation.site if creation else None)

    def _source(self, origin: Origin) -> Source:
        program, value = self._program, origin.value
        tensor, named = value.original, self._names.tensor(value.original)
        kind = SourceKind.PARAMETER if value.is_parameter else SourceKind.INPUT
        if named and named.role == "buffer":
            kind = SourceKind.BUFFER
        user = value.users[0].call if value.users else None
        source = Source(
            kind=kind,
            name=self._names.label(tensor),
            bad=values.bad_value(value.tensor),
            used_at=sites.location_of(user.site) if user else None,
            numpy_warning=program.numpy_warnings.last,
            set_up_origin=program.set_up_origins.get(tensor),
        )
        if kind is SourceKind.INPUT:
            maker = self._tape.maker_of(tensor)
            source = replace(source, maker=maker.maker() if maker else None)
            if origin.entered and (layer := origin.entered[1].call.layer):
                outermost = self._names.layer(list(layer.outwards())[-1].layer)
                entered = values.bad_value(origin.entered[0].tensor)
                source = replace(source, entered=entered, entered_module=outermost)
            return source
        write, creation = program.last_write(tensor), program.creations.get(tensor)
        created_at = sites.location_of(creation.site) if creation else None
        return replace(
            source,
            maker=write.maker() if write else None,
            creation=Maker("create_parameter", created_at) if created_at else None,
        )

    def _training(self) -> Training | None:
        update = self._update
        if update is None:
            latest = self._run.latest
            return latest.training() if latest else None
        return update.training(
            backward_at=sites.location_of(update.passes[-1].site) if update.passes else None,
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
