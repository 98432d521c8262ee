"""Follow a non-finite value back to its birth, and hand the observation to the rules."""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field, replace
from types import FrameType
from typing import TYPE_CHECKING, Any

from torch import Tensor, nn

from firstfault.findings import Finding
from firstfault.frameworks.torch import private, sources, values
from firstfault.frameworks.torch import scene as scenes
from firstfault.frameworks.torch.capsule.making import with_capsule
from firstfault.frameworks.torch.compiled import find_miscompiled, runs_compiled_code
from firstfault.frameworks.torch.cure.changes import Treatment
from firstfault.frameworks.torch.cure.proving import Traced, prove_nonfinite
from firstfault.frameworks.torch.encoding import Ref
from firstfault.frameworks.torch.forks import isolated, told_how
from firstfault.frameworks.torch.functions import Kind
from firstfault.frameworks.torch.growth import growth_before
from firstfault.frameworks.torch.names import Names
from firstfault.frameworks.torch.recorder import Recorder, parameters_of
from firstfault.frameworks.torch.replay import Replay
from firstfault.frameworks.torch.sandbox import Sandbox
from firstfault.frameworks.torch.scene import Scene
from firstfault.frameworks.torch.taint import Origin, Rank
from firstfault.frameworks.torch.tape import Call, dependencies
from firstfault.frameworks.torch.trace.calls import is_close
from firstfault.frameworks.torch.tracer import Collective, Tracer
from firstfault.observations.common import Maker, Sample
from firstfault.observations.compiled import Miscompiled
from firstfault.observations.nonfinite import Circumstance, NonfiniteFault, Outlier, Trail, Training
from firstfault.rules.compiled import judge_compiled
from firstfault.rules.nonfinite import birth_of, is_worth_reporting, judge_nonfinite
from firstfault.watched import isolation, sites
from firstfault.watched.trials import besides_diagnosis

if TYPE_CHECKING:
    from firstfault.frameworks.torch.ledger import Update
    from firstfault.frameworks.torch.watcher import Watcher


@dataclass(frozen=True)
class Diagnosis:
    finding: Finding
    matters: bool  # False for a value that was meant, or that no model had a part in.
    birth: object
    explains: tuple[object, ...] = ()
    cure: Treatment | None = None  # Only under --on-fault repair.
    prefer_live: bool = False  # This and the next are as in the replay that showed the fault.
    kept: dict[int, tuple[int, int]] = field(default_factory=dict)
    # The rest is for ranks, to settle whose fault it is.
    certainty: int = 0  # 2: born in this step or its data; 1: bad as it entered; 0: not found.
    replays_clean: bool = False
    sample: Sample | None = None
    samples: tuple[int | str, ...] = ()


def diagnose_aside(
    watcher: Watcher, update: Update | None, diagnose: Callable[[], Diagnosis | None]
) -> Diagnosis | None:
    """Where it can leave no mark on the program; if that cannot be, the finding says so."""

    def work() -> Diagnosis | None:
        found = diagnose()
        return found and replace(found, finding=told_how(watcher, found.finding))

    try:
        return isolated(watcher, work)
    except isolation.IsolationError as error:
        watcher.process.gap(f"the cause of a non-finite value, as {error}")
        if update is None or not update.bad:
            return None
        at = sites.location_of(update.site)
        training = update.ledger.training(update_at=at)
        fault = NonfiniteFault(
            step=update.step, trail=None, noticed_at=at, training=training, obstacle=str(error)
        )
        return Diagnosis(judge_nonfinite(fault), True, None)


def investigate_aside(
    watcher: Watcher,
    recorder: Recorder,
    update: Update | None,
    inquire: Callable[[Investigation], Diagnosis | None],
    error: BaseException | None = None,
) -> Diagnosis | None:
    return diagnose_aside(
        watcher, update, lambda: inquire(Investigation(watcher, recorder, update, error))
    )


class Investigation:
    def __init__(
        self,
        watcher: Watcher,
        recorder: Recorder,
        update: Update | None,
        error: BaseException | None,  # That ended the program.
    ) -> None:
        self._watcher = watcher
        self._recorder = recorder
        self._update = update
        trace = error.__traceback__ if error else None
        frames = [entry.tb_frame for entry in sites.traceback_entries(trace)]
        here = sites.location_of(sites.user_site(sys._getframe()))
        self._noticed_at = next(iter(sites.user_locations(trace)), here)
        self._traced: Traced | None = None
        self._replays_clean = False
        self._is_exact = True  # False where an earlier step's trace gave another finite loss.
        self._miscompiled: Miscompiled | None = None
        self.names = Names(frames or sites.frames_from(sys._getframe()))

    def gradients(self, parameters: Sequence[Tensor] | None) -> Diagnosis:
        """Of these parameters; with None, of whichever have bad ones."""
        if self._update and self._update.evaluation:
            from firstfault.frameworks.torch.optimizer_arithmetic import diagnose_inner_step

            if found := diagnose_inner_step(self._watcher, self._update):
                return found
        losses = [loss for loss, _ in self._recorder.losses if values.kinds_in(loss)]
        live = losses or [p.grad for p in parameters or () if p.grad is not None]
        return self._conclude(
            self._follow(scenes.of_gradients(self._recorder, parameters), live), True
        )

    def value(self, ref: Ref) -> Diagnosis:
        def damaged(replay: Replay, sandbox: Sandbox) -> list[Tensor]:
            made = replay.made(ref)
            return [made] if made is not None else [] if replay.calls else [replay.resolve(ref)]

        live = ref()
        fault = self._follow(
            Scene(self._recorder, [], [ref], damaged), [] if live is None else [live]
        )
        maker = self._recorder.tape.maker_of(ref)
        is_models = bool(maker and (maker.function.kind is Kind.MODULE or maker.function.is_loss))
        return self._conclude(fault, is_worth_reporting(fault.trail) if fault.trail else is_models)

    def buffers(self, slots: list[tuple[nn.Module, str, Tensor]]) -> Diagnosis:
        def prepare(sandbox: Sandbox) -> None:
            scenes.unspoil_buffers(self._recorder, sandbox)
            for _, _, buffer in slots:  # Of some, no copy was taken.
                sandbox.protect_values(buffer)
                buffer.data.nan_to_num_(1.0, 1.0, 1.0)

        def damaged(replay: Replay, sandbox: Sandbox) -> list[Tensor]:
            return [private.buffers_of(module)[name] for module, name, _ in slots]

        roots = [
            c for c in self._recorder.tape.calls if c.function.kind is Kind.MODULE and c.training
        ]
        losses = [ref for _, ref in self._recorder.losses]
        scene = Scene(self._recorder, roots, losses, damaged, prepare, losses=losses)
        fault = self._follow(scene, [buffer for *_, buffer in slots])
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

        fault = self._follow(Scene(self._recorder, [call], [], damaged), [])
        return self._conclude(fault, True) if fault.trail else None

    def cast_to_index(self, call: Call) -> Diagnosis | None:
        def damaged(replay: Replay, sandbox: Sandbox) -> list[Tensor]:
            return replay.tracer.taint.cast_to_integer[-1:]

        fault = self._follow(Scene(self._recorder, [call], [], damaged), [])
        return self._conclude(fault, True) if fault.trail else None

    def _conclude(self, fault: NonfiniteFault, matters: bool) -> Diagnosis:
        watcher, traced, finding = self._watcher, self._traced, judge_nonfinite(fault)
        finding = replace(finding, trial=self._update.trial if self._update else None)
        if self._miscompiled:
            return Diagnosis(judge_compiled(self._miscompiled), matters, finding.id, certainty=2)
        diagnosis = Diagnosis(finding, matters, birth_of(fault.trail))
        if watcher.peers:
            diagnosis = self._for_peers(diagnosis, fault.trail)
        is_new = not watcher.verdicts.has_published(finding.id)
        repairs = watcher.policy.choice == "repair"
        if not (traced and matters and (is_new or repairs)):
            return diagnosis
        traced.scene.check_traces()
        cure = None
        if self._is_exact or self._recorder.reruns.borrowed_from is None:
            finding, cure = prove_nonfinite(
                watcher, finding, fault, traced, self._update, self.names
            )
        if is_new:
            finding = with_capsule(watcher, finding, traced.origin, self.names, traced.scene.record)
        return replace(
            diagnosis,
            finding=finding,
            cure=cure if repairs else None,
            prefer_live=traced.scene.prefer_live,
            kept=traced.scene.kept,
        )

    def _for_peers(self, diagnosis: Diagnosis, trail: Trail | None) -> Diagnosis:
        birth, source = (trail.birth, trail.source) if trail else (None, None)
        is_named = bool(source and source.sample)
        batch = None if is_named else sources.only_batch(self._watcher, self._recorder)
        indices = (batch.indices if batch and batch.feed.batched else None) or []
        samples = [batch.sample(place) for place in range(len(indices))] if batch else []
        is_per_sample = birth and birth.result.shape[:1] == (len(samples),)
        return replace(
            diagnosis,
            certainty=2 if birth or is_named else int(trail is not None),
            replays_clean=self._replays_clean,
            sample=samples[birth.result.element[0]] if birth and is_per_sample else None,
            samples=tuple(sample.index for sample in samples if sample.index is not None),
        )

    def _follow(self, scene: Scene, live: list[Tensor]) -> NonfiniteFault:
        watcher = self._watcher
        fault = NonfiniteFault(
            step=self._update.step if self._update else watcher.step,
            trail=None,
            noticed_at=self._noticed_at,
            training=self._training(),
        )
        as_it_ran = self._trail(watcher.deep.tracer, live, None) if watcher.deep else None
        if as_it_ran and not (watcher.peers and _came_from_a_buffer(as_it_ran)):
            return replace(fault, trail=as_it_ran, replayed=False)
        obstacles: list[str] = []
        reruns = self._recorder.reruns
        for prefer_live in (False, True, False, True):
            if len(obstacles) == 2:
                if reruns.borrowed_from is None:
                    break
                reruns.forget_audited()  # An earlier step's trace does not show this fault.
                self._replays_clean = False
            if not reruns.is_rationed:
                reruns.forget_own()
            try:
                scene = replace(scene, prefer_live=prefer_live)
                with scene.played(self.names) as (replay, sandbox):
                    damaged = scene.damaged(replay, sandbox)
                    if isinstance(replay.error, Collective):  # Look at how far it got.
                        losses = (
                            loss for loss in map(replay.made, scene.losses) if loss is not None
                        )
                        damaged = [*damaged, *losses, *replay.tracer.withheld]
                    trail = None if replay.unfit else self._trail(replay.tracer, damaged, scene)
                    if trail and not self._is_artefact(replay):
                        return replace(fault, trail=trail, outlier=_outlier(replay))
                    obstacles.append(self._obstacle(replay))
                    is_whole = bool(damaged) and not (replay.error or replay.lost)
                    self._replays_clean |= is_whole and not any(map(values.kinds_in, damaged))
            except Exception as error:
                obstacles.append(f"the replay failed with {type(error).__name__}")
        self._traced, obstacle = None, obstacles[-2]
        if self._replays_clean and any(map(runs_compiled_code, self._recorder.tape.calls)):
            if watcher.policy.choice != "stop":
                obstacle += " (`--on-fault stop` runs the compiled code again, to tell which)"
            else:
                self._run_compiled(replace(scene, prefer_live=False), fault.step)
        return replace(fault, obstacle=obstacle, last_seen_bad=self._earliest_bad(scene))

    def _run_compiled(self, scene: Scene, step: int) -> None:
        process = self._watcher.process
        self._recorder.reruns.uses_traces = self._recorder.reruns.is_rationed = False
        with besides_diagnosis(process, "a replay of the compiled code"):
            self._miscompiled = find_miscompiled(scene, self.names, step, process.settings.out)

    def _is_artefact(self, replay: Replay) -> bool:
        """Without the other ranks' part, or in another step's trace, a count may be 0."""
        made = ((loss, replay.made(ref)) for loss, ref in self._recorder.losses)
        pairs = [(loss, again.detach().reshape(())) for loss, again in made if again is not None]
        if self._recorder.reruns.borrowed_from is None:
            is_spoiled = (
                values.kinds_in(again) and not values.kinds_in(loss) for loss, again in pairs
            )
            return self._watcher.peers is not None and any(is_spoiled)
        self._is_exact = all(is_close(loss, again) for loss, again in pairs)
        return any(values.kinds_in(again) != values.kinds_in(loss) for loss, again in pairs)

    def _trail(self, tracer: Tracer, damaged: list[Tensor], scene: Scene | None) -> Trail | None:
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
        if scene and self._watcher.process.scratch:
            scene = replace(scene, needs_guard=tracer.had_to_guard)
        self._traced = Traced(scene, origin) if scene else None
        if not origin.birth:
            return self._from_outside(trail, origin, tracer)
        growth, amplifier = growth_before(
            origin.birth, origin.chain, self.names, tracer.calls_of, self._watcher.parameters
        ) or (None, None)
        self._traced = Traced(scene, origin, amplifier) if scene else None
        return replace(trail, birth=origin.birth, growth=growth)

    def _from_outside(self, trail: Trail, origin: Origin, tracer: Tracer) -> Trail | None:
        source = sources.describe(self._watcher, self._recorder, self.names, origin)
        if source is None:
            return None
        memory = tracer.taint.memory(origin.found.tensor) if origin.found else None
        if memory and memory.maker and not memory.owned:
            source = replace(source, written_in_step=memory.maker.maker())
        return replace(
            trail, source=source, from_model=trail.from_model and origin.rank is not Rank.CONSTANT
        )

    def _obstacle(self, replay: Replay) -> str:
        tape = self._recorder.tape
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

    def _earliest_bad(self, scene: Scene) -> Maker | None:
        for call in dependencies(self._recorder.tape.calls, scene.roots, scene.wanted):
            alive = [tensor for ref in call.outputs if (tensor := ref()) is not None]
            if any(set(values.kinds_in(tensor)) - {values.MINUS_INF} for tensor in alive):
                return Maker(call.function.name, sites.location_of(call.site))
        return None

    def _training(self) -> Training | None:
        update = self._update
        if update is None:
            latest = self._watcher.updates.latest
            return latest.training() if latest else None
        backward = self._recorder.last_backward
        trained = parameters_of(update.optimizer) if update.optimizer else []
        labels = [self.names.label(p) or "a parameter" for p in update.bad]
        return update.ledger.training(
            update_at=sites.location_of(update.site),
            backward_at=sites.location_of(backward.site) if backward else None,
            evaluation=update.evaluation,
            line_search=update.line_search,
            trial_weight_norm=update.trial_weight_norm,
            bad_gradients=tuple(labels),
            parameters=sum(p.grad is not None for p in trained),
        )


def _came_from_a_buffer(trail: Trail) -> bool:
    """A collective fills it out of sight, so the value may be another rank's."""
    return trail.birth is None or trail.birth.circumstance is Circumstance.UNINITIALISED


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
