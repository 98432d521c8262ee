"""Follow a non-finite value back to its birth, and hand the observation to the rules."""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from functools import partial
from types import FrameType
from typing import Any

from torch import Tensor, nn

from firstfault.frameworks.torch.base import private, values
from firstfault.frameworks.torch.base.encoding import Ref
from firstfault.frameworks.torch.base.names import Names
from firstfault.frameworks.torch.base.operations import Kind
from firstfault.frameworks.torch.base.structure import parameters_of
from firstfault.frameworks.torch.capsule.making import record, with_capsule
from firstfault.frameworks.torch.diagnose import sources
from firstfault.frameworks.torch.diagnose.compiled import find_miscompiled, runs_compiled_code
from firstfault.frameworks.torch.diagnose.optimizer_arithmetic import diagnose_inner_step
from firstfault.frameworks.torch.fixes.proving import Traced, prove_nonfinite
from firstfault.frameworks.torch.fixes.repair import as_repair
from firstfault.frameworks.torch.program.optimizers import Update
from firstfault.frameworks.torch.program.records import Program
from firstfault.frameworks.torch.record.tape import Call, dependencies
from firstfault.frameworks.torch.replay import plan as plans
from firstfault.frameworks.torch.replay.growth import growth_before
from firstfault.frameworks.torch.replay.plan import ReplayPlan
from firstfault.frameworks.torch.replay.playback import Replay
from firstfault.frameworks.torch.replay.replayer import Replayer
from firstfault.frameworks.torch.replay.sandbox import Sandbox
from firstfault.frameworks.torch.replay.taint import BlamePriority, Origin
from firstfault.frameworks.torch.replay.traced_calls import is_close
from firstfault.frameworks.torch.replay.tracer import Collective, Tracer
from firstfault.observations.common import Maker
from firstfault.observations.compiled import Miscompiled
from firstfault.observations.nonfinite import Circumstance, NonfiniteFault, Outlier, Trail, Training
from firstfault.rules.compiled import judge_compiled
from firstfault.rules.nonfinite import is_worth_reporting, judge_nonfinite, origin_key
from firstfault.training.diagnosis import Diagnosis, Symptom
from firstfault.training.trials import besides_diagnosis
from firstfault.watched import isolation, sites


def diagnose_apart(
    replayer: Replayer, update: Update | None, diagnose: Callable[[], Diagnosis | None]
) -> Diagnosis | None:
    """Where it can leave no mark on the program; if that cannot be, the finding says so."""

    def work() -> Diagnosis | None:
        found = diagnose()
        return found and replace(found, finding=replayer.told_how(found.finding))

    try:
        return replayer.isolated(work)
    except isolation.IsolationError as error:
        replayer.process.not_checked(f"the cause of a non-finite value, as {error}")
        if update is None or not update.bad:
            return None
        at = sites.location_of(update.site)
        training = update.history.training(update_at=at)
        fault = NonfiniteFault(
            step=update.step, trail=None, noticed_at=at, training=training, obstacle=str(error)
        )
        return Diagnosis(judge_nonfinite(fault))


def investigate(
    replayer: Replayer,
    program: Program,
    inquire: Callable[[Investigation], Diagnosis | None],
    update: Update | None = None,
    error: BaseException | None = None,
) -> Diagnosis | None:
    return diagnose_apart(
        replayer, update, lambda: inquire(Investigation(replayer, program, update, error))
    )


class Investigation:
    def __init__(
        self,
        replayer: Replayer,
        program: Program,
        update: Update | None,
        error: BaseException | None,  # That ended the program.
    ) -> None:
        self._replayer, self._program, self._update = replayer, program, update
        self._run, self._step = replayer.run, replayer.step
        trace = error.__traceback__ if error else None
        frames = [entry.tb_frame for entry in sites.traceback_entries(trace)]
        here = sites.location_of(sites.user_site(sys._getframe()))
        self._noticed_at = next(iter(sites.user_locations(trace)), here)
        self._traced: Traced | None = None
        self._replays_clean = False
        self._is_exact = True  # False where an earlier step's trace gave another finite loss.
        self._miscompiled: Miscompiled | None = None
        self.names = Names(frames or sites.frames_from(sys._getframe()))

    def of(self, symptom: Symptom, subject: Any) -> Diagnosis:
        inquiries: dict[Symptom, Callable[[Any], Diagnosis]] = {
            Symptom.GRADIENTS: self.gradients,
            Symptom.BUFFERS: self.buffers,
        }
        return inquiries.get(symptom, self.value)(subject)

    def gradients(self, parameters: Sequence[Tensor] | None) -> Diagnosis:
        """Of these parameters; with None, of whichever have bad ones."""
        update = self._update
        is_inner = update and update.evaluation
        if (
            update
            and is_inner
            and (found := diagnose_inner_step(self._replayer, self._program, update))
        ):
            return found
        losses = [loss for loss, _ in self._step.losses if values.kinds_in(loss)]
        live = losses or [p.grad for p in parameters or () if p.grad is not None]
        return self._conclude(
            self._follow(plans.of_gradients(self._replayer, parameters), live), True
        )

    def value(self, ref: Ref) -> Diagnosis:
        def damaged(replay: Replay, sandbox: Sandbox) -> list[Tensor]:
            made = replay.made(ref)
            return [made] if made is not None else [] if replay.calls else [replay.resolve(ref)]

        live = ref()
        fault = self._follow(
            ReplayPlan(self._replayer, [], [ref], damaged), [] if live is None else [live]
        )
        maker = self._step.tape.maker_of(ref)
        is_models = bool(maker and (maker.function.kind is Kind.MODULE or maker.function.is_loss))
        return self._conclude(fault, is_worth_reporting(fault.trail) if fault.trail else is_models)

    def buffers(self, slots: list[tuple[nn.Module, str, Tensor]]) -> Diagnosis:
        def prepare(sandbox: Sandbox) -> None:
            plans.unspoil_buffers(self._replayer, sandbox)
            for _, _, buffer in slots:  # Of some, no copy was taken.
                sandbox.protect_values(buffer)
                buffer.data.nan_to_num_(1.0, 1.0, 1.0)

        def damaged(replay: Replay, sandbox: Sandbox) -> list[Tensor]:
            return [private.buffers_of(module)[name] for module, name, _ in slots]

        roots = [c for c in self._step.tape.calls if c.function.kind is Kind.MODULE and c.training]
        losses = [ref for _, ref in self._step.losses]
        replay_plan = ReplayPlan(self._replayer, roots, losses, damaged, prepare, losses=losses)
        fault = self._follow(replay_plan, [buffer for *_, buffer in slots])
        spoiled = tuple(f"{self.names.module(module)}.{name}" for module, name, _ in slots)
        statistics = any(name.startswith("running_") for _, name, _ in slots)
        matters = is_worth_reporting(fault.trail, kept=True) if fault.trail else statistics
        diagnosis = self._conclude(replace(fault, spoiled_buffers=spoiled), matters)
        return replace(diagnosis, explains=tuple(("source", name) for name in spoiled))

    def failure(self, call: Call) -> Diagnosis | None:
        """The non-finite value that made a call raise, if there is one."""

        def damaged(replay: Replay, sandbox: Sandbox) -> list[Tensor]:
            if replay.error is None:
                return []
            entries = sites.traceback_entries(replay.error.__traceback__)
            frames = [
                e.tb_frame
                for e in entries
                if not e.tb_frame.f_code.co_filename.startswith(sites.OURS)
            ]
            return replay.tracer.failed_operands or bad_locals(frames)

        fault = self._follow(ReplayPlan(self._replayer, [call], [], damaged), [])
        return self._conclude(fault, True) if fault.trail else None

    def cast_to_index(self, call: Call) -> Diagnosis | None:
        def damaged(replay: Replay, sandbox: Sandbox) -> list[Tensor]:
            return replay.tracer.taint.cast_to_integer[-1:]

        fault = self._follow(ReplayPlan(self._replayer, [call], [], damaged), [])
        return self._conclude(fault, True) if fault.trail else None

    def _conclude(self, fault: NonfiniteFault, matters: bool) -> Diagnosis:
        traced, finding = self._traced, judge_nonfinite(fault)
        finding = replace(finding, trial=self._update.trial if self._update else None)
        if self._miscompiled:
            return Diagnosis(judge_compiled(self._miscompiled), matters, finding.id, certainty=2)
        diagnosis = Diagnosis(finding, matters, origin_key(fault.trail))
        if self._run.rank is not None:
            diagnosis = self._for_ranks(diagnosis, fault.trail)
        is_new = not self._run.reporter.has_published(finding.id)
        repairs = self._run.settings.on_fault == "repair"
        if not (traced and matters and (is_new or repairs)):
            return diagnosis
        traced.replay_plan.check_traces()
        fix = None
        if self._is_exact or self._replayer.reruns.borrowed_from is None:
            finding, fix = prove_nonfinite(
                self._program.parameters, finding, fault, traced, self._update, self.names
            )
        if is_new:
            replay = partial(record, traced.replay_plan)
            finding = with_capsule(self._run.process, finding, traced.origin, self.names, replay)
        repair = as_repair(fix, traced.replay_plan) if fix and repairs else None
        return replace(diagnosis, finding=finding, repair=repair)

    def _for_ranks(self, diagnosis: Diagnosis, trail: Trail | None) -> Diagnosis:
        first_op, source = (trail.first_op, trail.source) if trail else (None, None)
        is_named = bool(source and source.sample)
        batch = None if is_named else sources.only_batch(self._program.loaders, self._step.tape)
        indices = (batch.indices if batch and batch.feed.batched else None) or []
        samples = [batch.sample(place) for place in range(len(indices))] if batch else []
        is_per_sample = first_op and first_op.result.shape[:1] == (len(samples),)
        return replace(
            diagnosis,
            certainty=2 if first_op or is_named else int(trail is not None),
            replays_clean=self._replays_clean,
            sample=samples[first_op.result.element[0]] if first_op and is_per_sample else None,
            samples=tuple(sample.index for sample in samples if sample.index is not None),
        )

    def _follow(self, replay_plan: ReplayPlan, live: list[Tensor]) -> NonfiniteFault:
        deep = self._replayer.deep
        fault = NonfiniteFault(
            step=self._update.step if self._update else self._replayer.step_number,
            trail=None,
            noticed_at=self._noticed_at,
            training=self._training(),
        )
        as_it_ran = self._trail(deep.tracer, live, None) if deep else None
        if as_it_ran and not (self._run.rank is not None and _came_from_a_buffer(as_it_ran)):
            return replace(fault, trail=as_it_ran, replayed=False)
        obstacles: list[str] = []
        reruns = self._replayer.reruns
        for prefer_live in (False, True, False, True):
            if len(obstacles) == 2:
                if reruns.borrowed_from is None:
                    break
                reruns.forget_tensors()  # An earlier step's trace does not show this fault.
                self._replays_clean = False
            if not reruns.is_rationed:
                reruns.forget_own()
            try:
                replay_plan = replace(replay_plan, prefer_live=prefer_live)
                with replay_plan.played(self.names) as (replay, sandbox):
                    damaged = replay_plan.damaged(replay, sandbox)
                    if isinstance(replay.error, Collective):  # Look at how far it got.
                        losses = (
                            loss
                            for loss in map(replay.made, replay_plan.losses)
                            if loss is not None
                        )
                        damaged = [*damaged, *losses, *replay.tracer.withheld]
                    trail = (
                        None if replay.unfit else self._trail(replay.tracer, damaged, replay_plan)
                    )
                    if trail and not self._is_artefact(replay):
                        return replace(fault, trail=trail, outlier=_outlier(replay))
                    obstacles.append(self._obstacle(replay))
                    is_whole = bool(damaged) and not (replay.error or replay.lost)
                    self._replays_clean |= is_whole and not any(map(values.kinds_in, damaged))
            except Exception as error:
                obstacles.append(f"the replay failed with {type(error).__name__}")
        self._traced, obstacle = None, obstacles[-2]
        if self._replays_clean and any(map(runs_compiled_code, self._step.tape.calls)):
            if self._run.settings.on_fault != "stop":
                obstacle += " (`--on-fault stop` runs the compiled code again, to tell which)"
            else:
                self._run_compiled(replace(replay_plan, prefer_live=False), fault.step)
        return replace(fault, obstacle=obstacle, last_seen_bad=self._earliest_bad(replay_plan))

    def _run_compiled(self, replay_plan: ReplayPlan, step: int) -> None:
        process = self._run.process
        self._replayer.reruns.uses_traces = self._replayer.reruns.is_rationed = False
        with besides_diagnosis(process, "a replay of the compiled code"):
            self._miscompiled = find_miscompiled(
                replay_plan, self.names, step, process.settings.out
            )

    def _is_artefact(self, replay: Replay) -> bool:
        """Without the other ranks' part, or in another step's trace, a count may be 0."""
        made = ((loss, replay.made(ref)) for loss, ref in self._step.losses)
        pairs = [(loss, again.detach().reshape(())) for loss, again in made if again is not None]
        if self._replayer.reruns.borrowed_from is None:
            is_spoiled = (
                values.kinds_in(again) and not values.kinds_in(loss) for loss, again in pairs
            )
            return self._run.rank is not None and any(is_spoiled)
        self._is_exact = all(is_close(loss, again) for loss, again in pairs)
        return any(values.kinds_in(again) != values.kinds_in(loss) for loss, again in pairs)

    def _trail(
        self, tracer: Tracer, damaged: list[Tensor], replay_plan: ReplayPlan | None
    ) -> Trail | None:
        if (first := tracer.taint.first_origin(damaged)) is None:
            return None
        origin, tensor = first
        memory = tracer.taint.memory(tensor)
        trail = Trail(
            turned=origin.turned,
            from_model=bool(memory and memory.from_model),
            through_loss=origin.through_loss,
            path=tuple(place.waypoint(self.names) for place in origin.path),
        )
        # A remedy may steer the step to other writes; those must not matter.
        if replay_plan and self._run.process.scratch:
            replay_plan = replace(replay_plan, needs_guard=tracer.had_to_guard)
        self._traced = Traced(replay_plan, origin) if replay_plan else None
        if not origin.first_op:
            return self._from_outside(trail, origin, tracer)
        growth, amplifier = growth_before(
            origin.first_op, origin.chain, self.names, tracer.calls_of, self._program.parameters
        ) or (None, None)
        self._traced = Traced(replay_plan, origin, amplifier) if replay_plan else None
        return replace(trail, first_op=origin.first_op, growth=growth)

    def _from_outside(self, trail: Trail, origin: Origin, tracer: Tracer) -> Trail | None:
        source = sources.describe(self._replayer, self._program, self.names, origin)
        if source is None:
            return None
        memory = tracer.taint.memory(origin.found.tensor) if origin.found else None
        if memory and memory.maker and not memory.owned:
            source = replace(source, written_in_step=memory.maker.maker())
        return replace(
            trail,
            source=source,
            from_model=trail.from_model and origin.rank is not BlamePriority.CONSTANT,
        )

    def _obstacle(self, replay: Replay) -> str:
        tape = self._step.tape
        if replay.unfit:
            return replay.unfit
        if isinstance(replay.error, Collective) or replay.tracer.has_passed_over:
            return "the step talks to other ranks, which a replay must not"
        if replay.error is not None:
            return f"the replay raised {type(replay.error).__name__}"
        if replay.tracer.own_error is not None:
            return f"tracing an operation failed with {replay.tracer.own_error}"
        if replay.lost or tape.cut:
            return "the step is larger than the tape"
        if tape.blind or not replay.calls:
            return "it came from code that is not taped, such as a torch.func transform"
        if any(map(runs_compiled_code, replay.calls)):
            return (
                "the step is finite when replayed eagerly, so the compiled code or its random "
                "numbers differ"
            )
        return "the replay gave finite values, so the step depends on something that is not taped"

    def _earliest_bad(self, replay_plan: ReplayPlan) -> Maker | None:
        for call in dependencies(self._step.tape.calls, replay_plan.roots, replay_plan.wanted):
            alive = [tensor for ref in call.outputs if (tensor := ref()) is not None]
            if any(set(values.kinds_in(tensor)) - {values.MINUS_INF} for tensor in alive):
                return Maker(call.function.name, sites.location_of(call.site))
        return None

    def _training(self) -> Training | None:
        update = self._update
        if update is None:
            latest = self._run.latest
            return latest.training() if latest else None
        backward = self._step.last_backward
        trained = parameters_of(update.optimizer) if update.optimizer else []
        labels = [self.names.label(p) or "a parameter" for p in update.bad]
        return update.training(
            backward_at=sites.location_of(backward.site) if backward else None,
            bad_gradients=tuple(labels),
            parameters=sum(p.grad is not None for p in trained),
        )


def _came_from_a_buffer(trail: Trail) -> bool:
    """A collective fills it out of sight, so the value may be another rank's."""
    return trail.first_op is None or trail.first_op.circumstance is Circumstance.UNINITIALISED


def bad_locals(frames: Iterable[FrameType]) -> list[Tensor]:
    """The tensors with a NaN or +inf in the innermost frame that has any."""
    for frame in frames:
        held: list[Any] = list(frame.f_locals.values())
        tensors = [
            v for v in held if issubclass(type(v), Tensor) and not isinstance(v, nn.Parameter)
        ]
        if bad := [t for t in tensors if set(values.kinds_in(t)) - {values.MINUS_INF}]:
            return bad
    return []


def _outlier(replay: Replay) -> Outlier | None:
    found = []
    for tensor, call in replay.model_inputs:
        memory = replay.tracer.taint.memory(tensor)
        if (
            values.floats(tensor) is tensor
            and tensor.dim() > 1
            and tensor.numel()
            and not (memory and memory.from_model)
        ):
            rows = tensor.nan_to_num(0.0, 0.0, 0.0).abs().flatten(1).amax(1).float()
            location = sites.location_of(call.site)
            found.append(
                Outlier(
                    largest=rows.max().item(),
                    typical=rows.median().item(),
                    position=int(rows.argmax()),
                    location=location,
                )
            )
    return max(found, key=lambda outlier: outlier.largest, default=None)
