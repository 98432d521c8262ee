"""Follow a non-finite value back to its origin, and hand the observation to the rules."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from functools import partial
from types import FrameType

from paddle import Tensor

from firstfault.findings import Finding, Location
from firstfault.frameworks.paddle.base import private, values
from firstfault.frameworks.paddle.base.kernels import RUNS_USER_CODE, Kind
from firstfault.frameworks.paddle.base.names import Names
from firstfault.frameworks.paddle.diagnose.lookups import Lookups
from firstfault.frameworks.paddle.fixes.proving import StepBench
from firstfault.frameworks.paddle.program.optimizers import Update
from firstfault.frameworks.paddle.program.records import Program
from firstfault.frameworks.paddle.record.recorder import Recorder
from firstfault.frameworks.paddle.record.tape import Slot
from firstfault.frameworks.paddle.replay.graph import Graph
from firstfault.frameworks.paddle.replay.growth import growth_before
from firstfault.frameworks.paddle.replay.origins import BlamePriority, Origin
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
)
from firstfault.rules import choosing, proof
from firstfault.rules.nonfinite import is_worth_reporting, judge_nonfinite
from firstfault.rules.optimizer import judge_update
from firstfault.training import arrays, inquiry
from firstfault.training.diagnosis import Diagnosis, Repair
from firstfault.training.run import Run
from firstfault.training.trials import besides_diagnosis
from firstfault.watched import isolation, sites
from firstfault.watched.isolation import said_to_have_run_again

_CALLS_BACK = (*RUNS_USER_CODE, Kind.HOOK)


class Investigation:
    """One search for the origin of a non-finite value."""

    def __init__(
        self,
        run: Run,
        recorder: Recorder,
        program: Program,
        update: Update | None,
        frames: Iterable[FrameType] | None = None,
    ) -> None:
        self._run = run
        self._recorder = recorder
        self._program = program
        self._update = update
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
            inquiry.give_up(self._run, error)
            fault = replace(self._fault(), obstacle=str(error))
            return Diagnosis(judge_nonfinite(fault)) if self._update else None

    def gradients(self, lookups: Lookups) -> Diagnosis:
        update = self._update
        assert update
        plan = partial(ReplayPlan.of_gradients, self._recorder, update.passes, update.parameters)
        plans = [plan(follow_bad=True), plan(follow_bad=False)]
        if flawed := lookups.behind(plans[1].calls):
            return Diagnosis(flawed)
        return replace(self._diagnose(self._fault(), plans, is_grave=True), matters=True)

    def values(
        self, slots: Sequence[Slot], *, is_grave: bool = False, buffers: Sequence[Tensor] = ()
    ) -> Diagnosis:
        selections = (self._tape.select([], slots, follow_bad=bad) for bad in (True, False))
        plans = [ReplayPlan(self._recorder, calls, slots) for calls in selections]
        fault = replace(self._fault(), spoiled_buffers=self._names.labels(buffers))
        return self._diagnose(fault, plans, is_grave=is_grave)

    def buffers(self, spoiled: Sequence[Tensor]) -> Diagnosis:
        writers = [call for call in self._tape.now.calls if "batch_norm" in call.kernel.name]
        return self.values([slot for call in writers for slot in call.outputs], buffers=spoiled)

    def arithmetic(self, spoiled: Sequence[Tensor]) -> Diagnosis:
        """The gradients were finite; the optimizer's own arithmetic was not."""
        update = self._update
        training = self._fault().training
        parameter = spoiled[0]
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

    def _fault(self) -> NonfiniteFault:
        update = self._update
        training = update and update.training(
            backward_at=sites.location_of(update.passes[-1].site) if update.passes else None,
            bad_gradients=self._names.labels(update.bad),
            parameters=len(update.parameters),
        )
        return inquiry.unfollowed(
            self._run,
            update,
            self._run.step,
            training=training,
            noticed_at=self._noticed_at,
            dialect=PADDLE,
        )

    def _diagnose(
        self, fault: NonfiniteFault, plans: list[ReplayPlan], *, is_grave: bool
    ) -> Diagnosis:
        """The first plan follows bad values into earlier steps, and the second does not."""
        for plan in plans[: 1 + (len(plans[0].calls) != len(plans[1].calls))]:
            if obstacle := obstacle_to(plan.calls, may_run_user_code=is_grave):
                continue
            graph, origin = plan.trace(self._names)
            if origin and (origin.first_op or origin.value.original is not None):
                return self._conclude(fault, plan, graph, origin)
            obstacle = self._why_not(plan, graph)
        if not is_grave:
            inquiry.give_up(self._run, obstacle)
        fault = replace(fault, obstacle=obstacle)
        return inquiry.concluded(self._run, self._update, fault, bool(fault.spoiled_buffers), None)

    def _conclude(
        self, fault: NonfiniteFault, plan: ReplayPlan, graph: Graph, origin: Origin
    ) -> Diagnosis:
        run = self._run
        update = self._update
        made = [graph.replay.made.get(slot) for slot in plan.results]
        is_meant = not origin.first_op and origin.priority is BlamePriority.MASK
        growth, amplifier = growth_before(origin, graph, self._names, self._set_at)
        from_model = any(graph.value_of(t).from_model for t in made if t is not None)
        trail = Trail(
            first_op=origin.first_op,
            source=None if origin.first_op else self._source(origin),
            turned=origin.turned,
            growth=growth,
            from_model=from_model and not is_meant,
            through_loss=origin.through_loss,
        )
        fault = replace(fault, trail=trail, outlier=_outlier(graph))
        matters = bool(plan.parameters or fault.spoiled_buffers) or is_worth_reporting(trail)
        kinds = {call.kernel.kind for call in plan.calls}

        def prove(finding: Finding) -> tuple[Finding, Repair | None]:
            history = update.history if update else None
            bench = StepBench(plan, graph, origin, amplifier, history, self._names)
            candidates = choosing.for_step(fault)
            with besides_diagnosis(run.process):
                bench.run(candidates)
            finding = proof.with_trials(finding, candidates, bench.done)
            if (fix := bench.fix) is None:
                return finding, None
            # A changed operand does not reach inside `to_static` code or `recompute`.
            lasts = fix.change.clipped_layer is not None or kinds.isdisjoint(RUNS_USER_CODE)
            return finding, Repair(fix.summary, lasts, False, (fix.change, plan))

        may_run_again = run.settings.on_fault == "repair" or run.process.scratch
        if may_run_again or kinds.isdisjoint(_CALLS_BACK):
            return inquiry.concluded(run, update, fault, matters, prove)
        found = inquiry.concluded(run, update, fault, matters, None)
        return replace(found, finding=said_to_have_run_again(found.finding))

    def _why_not(self, plan: ReplayPlan, graph: Graph) -> str:
        if graph.replay.is_partial or (self._update and not self._update.is_whole):
            return inquiry.TOO_LARGE
        if graph.replay.error:
            return f"the replay raised {graph.replay.error}"
        if not plan.calls:
            return "it came from code that is not taped"
        if private.has_peers():
            return "this rank's replay gave finite values, so it may have come from another"
        if any(call.kernel.kind is Kind.COMPILED for call in plan.calls):
            return "the step is finite when its `to_static` code is replayed eagerly"
        return inquiry.FINITE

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
    return arrays.outlier(numbers.reshape(len(numbers), -1).max(1).tolist(), step.call.site)
