"""One model in two precisions, or on two devices."""

from __future__ import annotations

import math
from collections.abc import Collection, Mapping
from dataclasses import replace

import torch
from torch import nn

from firstfault.api import run_in_float32
from firstfault.compare import metrics
from firstfault.compare.backends.torch import ports, running
from firstfault.compare.backends.torch.arbiter import Arbiter
from firstfault.compare.backends.torch.forcing import Forcing
from firstfault.compare.backends.torch.running import Call
from firstfault.compare.backends.torch.shadow import Shadowing, Step
from firstfault.compare.backends.torch.suspects import Symptom, is_abnormal, largest_term, symptoms
from firstfault.compare.backends.torch.tracing import Side, Site, Tracer
from firstfault.compare.job import Job, one_line, smallest
from firstfault.compare.outputs_only import above_noise, ruled
from firstfault.errors import UsageError
from firstfault.frameworks.torch.base.values import dtype_name
from firstfault.observations.divergence import (
    Comparison,
    Difference,
    Fault,
    Kind,
    Measured,
    Operation,
    OutputChange,
    Proof,
)

_ROUNDS = 4  # One fault can hide the next.
_MOST_RERUNS = 80
_CHECKED = frozenset(
    {
        *(kind.value for kind in Kind if kind not in (Kind.WEIGHT, Kind.QUANTISATION)),
        "nondeterministic",
    }
)
_LOCAL_CURE = 8
_CURE = 3  # Forcing must divide the error by this. Error that merely accumulates has no such seat.


def compare(model: nn.Module, call: Call, candidate: str, job: Job) -> Comparison:
    if candidate == "cuda":
        if not torch.cuda.is_available():
            raise UsageError("the candidate is cuda, and PyTorch finds no CUDA device here")
        reference = Side(*running.converted(model, call, "cpu"), backward=job.backward)
        other = Side(*running.converted(model, call, "cuda"), backward=job.backward)
        found = _Study(reference, other, None, job).comparison()
        if found.variation or not found.faults or not found.output.difference.is_finite:
            return found
        arbiter = Arbiter(reference, reference.run(), ports.floor_of(reference))
        return ruled(found, arbiter.ruling(other.run(), found.limit), job.tolerance)
    narrow = getattr(torch, candidate.removeprefix("autocast-"))
    given = [*running.stored_in(model).values(), *call.tensors().values()]
    if any(t.dtype in (*running.HALVES, torch.float64) for t in given):
        model, call = running.converted(model, call, torch.float32)
    reference = Side(model, call, backward=job.backward)
    if candidate.startswith("autocast-"):
        other = replace(reference, autocast=narrow)
    else:
        other = Side(*running.converted(model, call, narrow), backward=job.backward)
    return _Study(reference, other, narrow, job).comparison()


class _Study:
    def __init__(self, reference: Side, other: Side, narrow: torch.dtype | None, job: Job) -> None:
        self._reference, self._candidate, self._narrow, self._job = reference, other, narrow, job
        self._originals = {**running.stored_in(reference.model), **reference.call.tensors()}
        self._floor = metrics.roundoff(dtype_name(narrow or torch.float32))
        self._expected: metrics.Outputs = {}
        self._reruns: dict[frozenset[Site], tuple[Difference, Mapping[Site, int]]] = {}

    def comparison(self) -> Comparison:
        job = self._job
        job.progress("running the reference")
        self._expected, variation = ports.checked_outputs(self._reference)
        output = self._output_of(self._candidate)
        traced = self._shadowed(())
        steps = traced.steps
        self._floor = max([self._floor, *(step.measured.floor for step in steps)])
        limit = metrics.output_limit(self._floor) if job.tolerance is None else job.tolerance
        limit = above_noise(limit, variation)
        comparison = Comparison(
            output=output,
            limit=limit,
            operations=tuple(_rows(steps).values()),
            variation=variation,
            versions=running.VERSIONS,
            checked=_CHECKED,
            gaps=_gaps(self._reference.model),
        )
        error = output.difference.error
        is_strict = job.tolerance is not None or variation is not None
        if error <= (limit if is_strict else min(limit, 8 * max(self._floor, metrics.SINGLE))):
            return comparison
        # Tracing turns fused fast paths off, so reruns are held against a reference without them.
        self._expected = self._reference.run(Tracer())
        if fault := self._explained(steps, only_hard=error <= limit, limit=limit):
            return replace(comparison, faults=(fault,))
        if error <= limit:
            return comparison
        if traced.outputs and self._takes_another_path(traced, error):
            other = ports.compare_sides(self._reference, self._candidate, job)
            if other.faults and other.faults[0].blamed:
                return other
        if math.isinf(error) or job.tolerance is not None:
            return replace(comparison, faults=(Fault(kind=Kind.OUTPUT),))
        return comparison

    def _takes_another_path(self, traced: Shadowing, error: float) -> bool:
        """The shadows follow the candidate's code, which may depend on the type."""
        return metrics.output_change(self._expected, traced.outputs).difference.error > error / 2

    def _output_of(self, side: Side, tracer: Tracer | None = None, **how: object) -> OutputChange:
        try:
            outputs = side.run(tracer, **how)  # type: ignore[arg-type]
        except Exception as error:
            problem = Difference(problem=f"is never computed ({one_line(error)})")
            return OutputChange(name=next(iter(self._expected)), difference=problem)
        return metrics.output_change(self._expected, outputs)

    def _shadowed(self, forced: Collection[Site], keep: int | None = None) -> Shadowing:
        def on_step(index: int) -> None:
            self._job.progress(f"comparing operation {index + 1:,}")

        tracer = Shadowing(forced, self._originals, self._narrow, on_step, keep)
        try:
            self._candidate.run(tracer)
        except Exception:
            if self._rerun(forced)[0].problem is None:  # Then the failure is ours.
                raise
        else:  # The model caught whatever was raised.
            for step in (step for step in tracer.steps if step.exception):
                step.exception, step.error = None, 0.0
        finally:
            tracer.close()
        return tracer

    def _rerun(self, forced: Collection[Site]) -> tuple[Difference, Mapping[Site, int]]:
        key = frozenset(forced)
        if key not in self._reruns:
            self._job.progress(f"rerun {len(self._reruns) + 1}, with {len(key)} suspects forced")
            tracer = Forcing(key, self._originals, self._narrow)
            self._reruns[key] = self._output_of(self._candidate, tracer).difference, tracer.changed
        return self._reruns[key]

    def _explained(self, steps: list[Step], *, only_hard: bool, limit: float) -> Fault | None:
        def seen_in(run: list[Step]) -> list[Symptom]:
            found = symptoms(run, self._floor, self._job.tolerance)
            return [symptom for symptom in found if symptom.is_hard or not only_hard]

        first = seen_in(steps)
        if not first:
            return None
        before = self._rerun(())[0].error
        operations: dict[Site, Operation] = {}
        forced: list[Site] = []
        families: dict[Site, None] = {}
        run, found = steps, first
        for _ in range(_ROUNDS):
            for step in run:
                operations.setdefault(step.site, step.measured.operation)
            families |= {run[i].site.family: None for symptom in found for i in symptom.suspects}
            wider = [site for site in operations if site.family in families]
            if wider == forced:
                break
            forced = wider
            if self._rerun(forced)[0].error <= min(limit, before / _CURE):
                break
            run = self._shadowed(forced).steps
            found = seen_in(run)
        # The module in which the error shows is the place to mend, if that will do.
        modules = {steps[symptom.index].site.family.module for symptom in first}
        local = [site for site in forced if site.family.module in modules]
        enough = before / _LOCAL_CURE if math.isfinite(before) else 2 * limit
        forced = local if self._rerun(local)[0].error <= enough else forced
        best = self._rerun(forced)[0].error
        cured = best < before / _CURE
        if cured:
            nearest = {steps[symptom.index].site.family for symptom in first}
            order = sorted(families, key=nearest.__contains__)
            forced = self._fewest(
                forced, order, min(max(2 * best, 4 * self._floor), before / _CURE)
            )
        symptom = _behind(steps, first, forced if cured else None, math.isinf(before))
        if symptom is None:
            return None
        after, changed = self._rerun(forced)
        proof = Proof(
            remedy="in float32" if self._narrow else "on the CPU",
            suspects=tuple(operations[site] for site in forced if changed.get(site)),
            after=after,
            calls_changed=sum(changed.values()),
            cured=cured,
        )
        if cured and self._narrow:
            proof = replace(proof, code=self._code(proof))
        return self._fault(steps, symptom, set(forced) if cured else set(), proof)

    def _fewest(self, forced: list[Site], families: list[Site], target: float) -> list[Site]:
        """Later families are kept by preference."""

        def cures(sites: list[Site]) -> bool:
            return len(self._reruns) < _MOST_RERUNS and self._rerun(sites)[0].error <= target

        def of(kept: list[Site]) -> list[Site]:
            return [site for site in forced if site.family in kept]

        return smallest(of(smallest(families, lambda kept: cures(of(kept)))), cures)

    def _code(self, proof: Proof) -> tuple[str, ...]:
        """Lines to paste, if running the suspects' whole modules in float32 cures it as well."""
        names = list(dict.fromkeys(suspect.module or "" for suspect in proof.suspects))
        if not all(names):
            return ()

        def prepare(model: nn.Module) -> None:
            for name in names:
                run_in_float32(model.get_submodule(name))

        after = self._output_of(self._candidate, prepare=prepare).difference
        if after.error > max(2 * proof.after.error, 4 * self._floor):
            return ()
        return tuple(f"firstfault.run_in_float32(model.get_submodule({n!r}))" for n in names)

    def _fault(self, steps: list[Step], symptom: Symptom, cure: set[Site], proof: Proof) -> Fault:
        index = shown = symptom.index
        kind, peak, share = self._kind(steps[shown]), steps[shown].peak, None
        if symptom.backward:
            kind = self._kind_in_backward(steps[shown], symptom)
        elif kind in (Kind.NONFINITE, Kind.LOST_PRECISION):
            index = next((i for i in symptom.suspects if steps[i].site in cure), index)
            kind, peak = self._kind(steps[index]), steps[index].peak
        elif kind is Kind.OVERFLOW and (term := largest_term(steps, shown, cure)):
            index, share = term
        step, rows, key = steps[index], _rows(steps), (index, symptom.backward)
        blamed = rows.get(key, step.measured)
        # The capsule is of an operation that has an error to show.
        own = step.measured.own
        keep = shown if share or (own and not own.error) else index
        kept = self._shadowed((), keep=keep).kept if (out := self._job.out) else None
        return Fault(
            kind=kind,
            blamed=replace(blamed, operation=step.measured.operation),
            position=list(rows).index(key) if key in rows else sum(map(_is_listed, steps[:index])),
            peak=peak,
            share=share,
            symptom=steps[shown].measured if index != shown else None,
            error_before_symptom=symptom.error_before,
            backward=symptom.backward,
            tensor=None if step.overwrote is None else f"tensor argument {step.overwrote + 1}",
            exception=step.exception,
            proof=proof,
            capsule=kept.saved(out, backward=symptom.backward) if kept and out else None,
        )

    def _kind_in_backward(self, step: Step, symptom: Symptom) -> Kind:
        own = step.own_backward
        if symptom.is_hard or (own and not own.is_finite):
            return Kind.NONFINITE
        if own and is_abnormal(step, self._job.tolerance, backward=True):
            tiny = torch.finfo(getattr(torch, step.measured.operation.dtype)).tiny
            return Kind.OPERATION if abs(own.expected) > tiny else Kind.LOST_PRECISION
        return Kind.LOST_PRECISION

    def _kind(self, step: Step) -> Kind:
        dtype = getattr(torch, step.measured.operation.dtype)
        if step.exception:
            return Kind.EXCEPTION
        if step.overwrote is not None:
            return Kind.OVERWRITE
        if dtype.is_floating_point and step.peak > torch.finfo(dtype).max:
            return Kind.OVERFLOW
        if math.isinf(step.error):
            return Kind.NONFINITE
        if not is_abnormal(step, self._job.tolerance):
            return Kind.LOST_PRECISION
        return Kind.UNDERFLOW if step.peak < torch.finfo(dtype).tiny else Kind.OPERATION


def _behind(
    steps: list[Step], found: list[Symptom], cure: list[Site] | None, is_broken: bool
) -> Symptom | None:
    """The first symptom that the cure touches. With no cure, only a broken output has a culprit."""
    if cure is None:
        broken = [
            s for s in found if s.is_hard and (s.backward or math.isinf(steps[s.index].error))
        ]
        return next(iter(broken), None) if is_broken else None
    families = {site.family for site in cure}
    touched = [s for s in found if any(steps[i].site.family in families for i in s.suspects)]
    return min(touched, key=lambda s: (s.backward, not s.is_hard, not s.grows), default=found[0])


def _rows(steps: list[Step]) -> dict[tuple[int, bool], Measured]:
    """By the step's index, and whether it is its backward; in the order in which they ran."""
    listed = [(index, step) for index, step in enumerate(steps) if _is_listed(step)]
    rows = {(index, False): step.measured for index, step in listed}
    for index, step in reversed(listed):
        if step.gradient or step.own_backward:
            passed = (g for parent in step.parents if (g := steps[parent].gradient))
            operation = step.measured.operation
            rows[index, True] = Measured(
                replace(operation, name=f"{operation.name} (backward)"),
                step.own_backward,
                max(passed, key=lambda gradient: gradient.error, default=None),
                step.measured.floor,
            )
    return rows


def _is_listed(step: Step) -> bool:
    return not step.is_view and not step.measured.operation.is_stored


def _gaps(model: nn.Module) -> tuple[str, ...]:
    if any(isinstance(module, torch.jit.ScriptModule) for module in model.modules()):
        return ("operations inside TorchScript modules are not seen one by one",)
    return ()
