"""Clipping that was asked for, beside the gradients that the update then used."""

from __future__ import annotations

import math
import weakref
from dataclasses import dataclass, replace
from types import FrameType
from typing import Any

import torch
from torch import Tensor

from firstfault.frameworks.torch.audit import iterators
from firstfault.frameworks.torch.audit.check import (
    AuditContext,
    Check,
    Step,
    Streaks,
    gradient_norms,
)
from firstfault.frameworks.torch.audit.penalties import Penalties
from firstfault.frameworks.torch.base import values
from firstfault.frameworks.torch.base.encoding import Ref
from firstfault.frameworks.torch.base.operations import Kind
from firstfault.frameworks.torch.program.optimizers import OptimizerHistory, Update
from firstfault.frameworks.torch.record.tape import Call
from firstfault.observations.ineffective import ClipOrder, ClippedUpdate, UsedUp
from firstfault.rules.ineffective.clipping import exceeds, judge_clipping
from firstfault.watched import sites

_IN_A_ROW = 2
_ONLY_MEASURES = 1e6  # A limit this high is a way to get the norm for a log.
_UNIFORM = 1.02
_MOST_SITES = 64


@dataclass
class _Request:
    """The calls from one line since the last backward pass. A loop may clip tensor by tensor."""

    function: str
    site: sites.Site | None
    limit: float
    norm_type: float
    groups: list[list[Ref]]
    norms: dict[int, float]  # Just after clipping.
    passes: int
    updates: int
    unscalings: int
    follows_update: bool
    iterator: UsedUp | None = None
    iterator_id: int = 0
    repeated: bool = False  # After an earlier pass of the same step too.
    consumed: bool = False
    bystander: ClippedUpdate | None = None  # An update of other parameters that came next.


class Clipping(Check):
    rules = ("ineffective/clipping",)

    def __init__(self, audit: AuditContext, penalties: Penalties) -> None:
        super().__init__(audit)
        self._penalties = penalties
        self.unscalings = 0
        self._requests: dict[sites.Site | None, _Request] = {}
        self._updated_at: dict[
            OptimizerHistory, int
        ] = {}  # The count of backward passes at the time.
        self._passes_at_update = -1
        self._streaks = Streaks()
        self._harmless: dict[sites.Site | None, tuple[OptimizerHistory, ClippedUpdate]] = {}

    def on_call(
        self, function: str, frame: FrameType, given: Any, seen: Any, args: Any, kwargs: Any
    ) -> None:
        limit = args[0] if args else kwargs.get("max_norm", kwargs.get("clip_value"))
        if type(limit) not in (int, float) or not limit < _ONLY_MEASURES:
            return
        parameters = [seen] if isinstance(seen, Tensor) else list(seen)
        site = sites.user_site(frame)
        earlier = self._requests.get(site)
        now = (self.run.backward_passes, self.audit.schedule.updates)
        if earlier and (earlier.passes, earlier.updates) == now:
            earlier.groups.append([weakref.ref(p) for p in parameters])
            earlier.norms |= gradient_norms(parameters)
            earlier.limit = max(earlier.limit, limit)
            return
        norm_type = (
            math.inf
            if "value" in function
            else args[1]
            if len(args) > 1
            else kwargs.get("norm_type", 2)
        )
        request = _Request(
            function=function,
            site=site,
            limit=limit,
            norm_type=float(norm_type),
            groups=[[weakref.ref(p) for p in parameters]],
            norms=gradient_norms(parameters),
            passes=self.run.backward_passes,
            updates=self.audit.schedule.updates,
            unscalings=self.unscalings,
            follows_update=self._passes_at_update == self.run.backward_passes,
            repeated=bool(earlier and earlier.updates == self.audit.schedule.updates),
        )
        if not parameters and given is not seen:
            request.iterator, request.iterator_id = (
                iterators.describe(self.program.optimizers, given, frame),
                id(given),
            )
        if earlier or len(self._requests) < _MOST_SITES:
            self._requests[site] = request

    def before_backward(self, call: Call) -> None:
        for request in self._requests.values():
            if request.bystander:
                self._conclude(request.site, None, None if request.consumed else request.bystander)
                request.bystander = None

    def before_update(self, step: Step) -> None:
        since = self._updated_at.get(step.history, 0)
        recent = [request for request in self._requests.values() if request.passes >= since]
        if not any(step.norms.values()):
            return
        reporter = [(request, self._examine(request, step)) for request in recent]
        own = [(request, seen) for request, seen in reporter if seen]
        is_bounded = any(s.order is ClipOrder.IN_PLACE for _, s in own)
        for request, seen in own:
            self.audit.checked("ineffective/clipping")
            if seen.order is ClipOrder.OTHER_PARAMETERS:
                request.bystander = None if is_bounded else seen
            elif seen.order is ClipOrder.IN_PLACE or not is_bounded:
                self._conclude(request.site, step.history, seen)
        if not own:
            self._check_clamps(step)

    def after_update(self, update: Update) -> None:
        self._updated_at[update.history] = self._passes_at_update = self.run.backward_passes

    def on_rest(self) -> None:
        self._requests.clear()
        self._updated_at.clear()

    def finish(self) -> None:
        for history, seen in self._harmless.values():
            self.audit.say(judge_clipping(_at_its_worst(history, seen)))

    def forget_tensors(self) -> None:
        self._requests.clear()

    def _examine(self, request: _Request, step: Step) -> ClippedUpdate | None:
        own = {id(parameter) for parameter in step.parameters}
        groups = [[p for ref in group if (p := ref()) is not None] for group in request.groups]
        covered = [
            part
            for group in groups
            if (part := [p for p in group if id(p) in own and id(p) in step.norms])
        ]
        is_latest = request.passes == self.run.backward_passes
        had_gradients = any(request.norms.values())
        if not any(request.groups):
            order = ClipOrder.NO_PARAMETERS
        elif not covered:
            order = ClipOrder.OTHER_PARAMETERS
            if not is_latest or request.consumed or any(id(p) in own for g in groups for p in g):
                return None
        elif is_latest:
            order, request.consumed = ClipOrder.IN_PLACE, True
        elif request.consumed:
            return None
        elif not had_gradients:
            order = ClipOrder.BEFORE_BACKWARD
        else:
            order = ClipOrder.AFTER_UPDATE if request.follows_update else ClipOrder.BETWEEN_PASSES
        everything = [[p for p in step.parameters if id(p) in step.norms]]
        scale = vars(step.optimizer).get("grad_scale") if step.optimizer else None
        divisor = scale.item() if isinstance(scale, Tensor) else 1.0  # A fused optimizer unscales.
        used = max(_size(part, step, request.norm_type) for part in covered or everything) / divisor
        rescaled = None
        if order is ClipOrder.IN_PLACE and not request.repeated:
            factors = [
                step.norms[id(p)] / before
                for part in covered
                for p in part
                if (before := request.norms.get(id(p)))
            ]
            if factors and 0 < max(factors) <= _UNIFORM * min(factors):
                rescaled = max(factors) / divisor
        return ClippedUpdate(
            step=step.update.step,
            function=request.function,
            order=order,
            by_value="value" in request.function,
            limit=request.limit,
            used=used,
            rescaled=rescaled,
            unscaled=self.unscalings > request.unscalings or divisor != 1,
            clip_call=sites.location_of(request.site),
            update_call=step.location,
            backward_call=sites.location_of(self.audit.last_backward),
            iterator=request.iterator,
            empty_penalty_at=self._penalties.claim(request.iterator_id),
        )

    def _check_clamps(self, step: Step) -> None:
        """`p.grad.clamp(-1, 1)` makes a new tensor, and leaves the gradient as it was."""
        if not self.audit.recorder.tape.of_kind(Kind.GET_GRAD):
            return
        calls = self.audit.recorder.tape.calls
        gradients: set[int] = set()
        used = {id(ref) for call in calls for ref in call.inputs}
        for call in calls:
            kind, name = call.function.kind, call.function.name
            if kind is Kind.GET_GRAD or (kind is Kind.ALIAS and id(call.inputs[0]) in gradients):
                gradients.update(map(id, call.outputs))
            elif name in ("clamp", "clip") and call.inputs and id(call.inputs[0]) in gradients:
                bounds = [
                    abs(a)
                    for a in (*call.args, *(call.kwargs or {}).values())
                    if type(a) in (int, float)
                ]
                if (
                    bounds
                    and not call.writes
                    and not any(id(r) in used or r() is not None for r in call.outputs)
                ):
                    seen = ClippedUpdate(
                        step=step.update.step,
                        function=name,
                        order=ClipOrder.RESULT_DROPPED,
                        by_value=True,
                        limit=max(bounds),
                        used=_size(
                            [p for p in step.parameters if id(p) in step.norms], step, math.inf
                        ),
                        clip_call=sites.location_of(call.site),
                        update_call=step.location,
                    )
                    self._conclude(call.site, step.history, seen)
                    return

    def _conclude(
        self, site: sites.Site | None, history: OptimizerHistory | None, seen: ClippedUpdate | None
    ) -> None:
        finding = seen and judge_clipping(seen)
        if self._streaks.count((site, history), bool(finding)) < _IN_A_ROW or seen is None:
            self._harmless.pop(site, None)
            return
        worst = _at_its_worst(history, seen) if history else seen
        if exceeds(worst) or worst.order is ClipOrder.IN_PLACE:
            self.audit.say(judge_clipping(worst))
        elif history:
            self._harmless[site] = (history, seen)


def _at_its_worst(history: OptimizerHistory, seen: ClippedUpdate) -> ClippedUpdate:
    """Where nothing was clipped, the tripwire's own record tells what the other updates used."""
    if seen.order is not ClipOrder.NO_PARAMETERS or seen.by_value:
        return seen
    known = [(past.gradient_norm or 0.0, past.step) for past in history.summaries]
    used, step = max([*known, (seen.used, seen.step)])
    return replace(seen, used=used, step=step) if used < math.inf else seen


def _size(parameters: list[Tensor], step: Step, norm_type: float) -> float:
    if norm_type == 2:
        return math.hypot(*(step.norms[id(p)] for p in parameters))
    local = (values.floats(p.grad) for p in parameters if p.grad is not None)
    parts = [
        torch.linalg.vector_norm(g, norm_type).float() for g in local if g is not None and g.numel()
    ]
    return float(
        torch.linalg.vector_norm(torch.tensor(values.read(parts) or [0.0], device="cpu"), norm_type)
    )
