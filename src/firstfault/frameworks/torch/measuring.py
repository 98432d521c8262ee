"""Read what an update needs to know, in one wait for the device."""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import compress
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
from torch import Tensor, nn

from firstfault.frameworks.torch import private, values
from firstfault.frameworks.torch.ledger import Ledger, Update
from firstfault.frameworks.torch.recorder import Recorder
from firstfault.watched.unclipped import Call, Groups, calls_in, norm_before

if TYPE_CHECKING:
    from firstfault.frameworks.torch.watcher import Watcher

# Below this, one copy and one product cost less than a norm per tensor.
_MOST_JOINED_ELEMENTS = 2**16
_LARGEST_ROUTINE_BACKUP = 256 * 2**20
_SMALLEST_HALF = 2.0**-24


class Questions(NamedTuple):
    scalars: dict[str, list[Tensor]]  # Still on the device.
    parameters: list[Tensor]
    graded: list[Tensor]  # Those with gradients.
    buffers: list[tuple[nn.Module, str, Tensor]]
    baseline: tuple[int, int]
    extras: tuple[str, ...]
    clipped: Groups | None  # Those with gradients, by the calls that clipped them.
    unread: list[Call]

    def flat(self) -> list[Tensor]:
        return [scalar for group in self.scalars.values() for scalar in group]

    def sorted(self, numbers: list[float]) -> dict[str, list[float]]:
        """The values of `flat`, under the names of their groups."""
        answers = iter(numbers)
        return {name: [next(answers) for _ in group] for name, group in self.scalars.items()}


@dataclass
class Reading:
    extras: dict[str, float]
    earlier: list[float]
    bad_index: bool
    gradients: list[float]  # The norm of each.
    weights: list[float]  # Likewise, if they are new or have been written to.
    bad: list[Tensor] = field(default_factory=list)  # Parameters with non-finite gradients.
    buffers: list[tuple[nn.Module, str, Tensor]] = field(default_factory=list)
    bad_loss: Any = None


def host_norm(ledger: Ledger, tensors: list[Tensor]) -> float:
    """The quick way, for ordinary tensors on the CPU. NaN means: look properly."""
    try:
        if ledger.is_small:
            joined = private.flatten(tensors)
            return math.sqrt(joined.dot(joined).item())
        return math.hypot(*map(Tensor.item, private.norms(tensors)))
    except (RuntimeError, TypeError, ValueError):  # None at all, or sparse ones.
        return math.nan


def is_plainly_healthy(
    watcher: Watcher, recorder: Recorder, update: Update, parameters: list[Tensor]
) -> bool:
    """Settles nearly every update of a model on the CPU that has no buffers to check."""
    if watcher.saver.draft:
        watcher.saver.before_update()
    ledger = update.ledger
    is_unchanged = ledger.baseline == (len(parameters), watcher.parameters.writes)
    if not (ledger.on_host and is_unchanged) or recorder.trained or watcher.guard.pending:
        return False
    if private.function_modes():  # The program's own, which must not see our operations.
        with private.without_torch_function():
            return _is_finite(recorder, update, parameters)
    return _is_finite(recorder, update, parameters)


def _is_finite(recorder: Recorder, update: Update, parameters: list[Tensor]) -> bool:
    norm = host_norm(update.ledger, [grad for p in parameters if (grad := p.grad) is not None])
    loss = 0.0
    for part, _ in recorder.losses:
        loss += part.item()
    if not math.isfinite(norm + loss):
        return False
    _record(recorder, update, loss, norm)
    metrics, ledger = recorder.watcher.metrics, update.ledger
    if metrics.clippings and metrics.clippings.noted:
        groups = metrics.clippings.take([p for p in parameters if p.grad is not None])
        for call in calls_in(groups):
            call.norm = float(call.norm)  # A call may span devices.
        before = norm_before(groups, norm, lambda group: host_norm(ledger, gradients_of(group)))
        metrics.before_clipping[id(update.record)] = (update.record, before)
    return True


def ask(
    watcher: Watcher,
    recorder: Recorder,
    update: Update,
    parameters: list[Tensor],
    extras: Mapping[str, Tensor],
    earlier: Sequence[Tensor],
) -> Questions:
    """Queue the work on the device. `extras` and `earlier` are single values to read as well."""
    if watcher.saver.draft:
        watcher.saver.before_update()
    baseline = (len(parameters), watcher.parameters.writes)
    with private.without_torch_function():
        graded = [p for p in parameters if p.grad is not None]
        buffers = [slot for habits in recorder.trained.values() for slot in habits.live_buffers()]
        clippings = watcher.metrics.clippings
        clipped = clippings.take(graded) if clippings and clippings.noted else {}
        unread = [call for call in calls_in(clipped) if isinstance(call.norm, Tensor)]
        scalars = {
            "gradients": values.start_norms(gradients_of(graded)),
            "losses": [loss for loss, _ in recorder.losses],
            "buffers": values.start_norms(buffer for *_, buffer in buffers),
            "weights": values.start_norms(parameters) if update.ledger.baseline != baseline else [],
            "indices": watcher.guard.flags(),
            "probes": [probe.largest for probe in watcher.suspicions.probes],
            "extras": [extra.reshape(()) for extra in extras.values()],
            "earlier": list(earlier),
            "clipping": [call.norm for call in unread],
        }
    return Questions(scalars, parameters, graded, buffers, baseline, tuple(extras), clipped, unread)


def read(watcher: Watcher, questions: Questions) -> list[float]:
    with private.without_torch_function():
        return values.read(questions.flat(), together=watcher.like_cuda)


def conclude(
    watcher: Watcher, recorder: Recorder, update: Update, questions: Questions, numbers: list[float]
) -> Reading:
    answers = questions.sorted(numbers)
    norms, losses, weights = answers["gradients"], answers["losses"], answers["weights"]
    extras = dict(zip(questions.extras, answers["extras"], strict=True))
    reading = Reading(extras, answers["earlier"], any(answers["indices"]), norms, weights)
    if not reading.bad_index:
        watcher.guard.pending.clear()
    if not any(map(math.isnan, answers["probes"])):
        watcher.suspicions.probes.clear()
    if len(norms) < len(questions.graded):
        watcher.process.gap("gradients on a device, or of a kind, that cannot be read")
    norm = math.hypot(*norms)
    if "spoilt" in answers:  # The gradients themselves are gone by now.
        reading.bad = list(compress(questions.graded, answers["spoilt"]))
    elif not math.isfinite(norm):
        reading.bad = [
            p for p in questions.graded if p.grad is not None and values.kinds_in(p.grad)
        ]
        norm = values.exact_norm(gradients_of(questions.graded))
    if not math.isfinite(sum(answers["buffers"])):
        reading.buffers = [slot for slot in questions.buffers if values.kinds_in(slot[2])]
    pairs = zip(recorder.losses, losses, strict=True)
    reading.bad_loss = next((ref for (_, ref), value in pairs if not math.isfinite(value)), None)
    _record(recorder, update, sum(losses), norm if norms else None)
    if questions.clipped != {} and len(norms) == len(questions.graded):
        for call, number in zip(questions.unread, answers["clipping"], strict=True):
            call.norm = number
        own = dict(zip(map(id, questions.graded), norms, strict=True))
        before = norm_before(
            questions.clipped, norm, lambda group: math.hypot(*(own[id(p)] for p in group))
        )
        watcher.metrics.before_clipping[id(update.record)] = (update.record, before)
    if weights:
        update.ledger.baseline = questions.baseline
        _survey(watcher, update, questions.parameters, math.hypot(*weights))
    return reading


def measure(
    watcher: Watcher, recorder: Recorder, update: Update, parameters: list[Tensor]
) -> Reading:
    questions = ask(watcher, recorder, update, parameters, {}, ())
    return conclude(watcher, recorder, update, questions, read(watcher, questions))


def gradients_of(parameters: Iterable[Tensor]) -> list[Tensor]:
    return [gradient for p in parameters if (gradient := p.grad) is not None]


def _survey(watcher: Watcher, update: Update, parameters: list[Tensor], norm: float) -> None:
    """The parameters are new, or the program has written to them."""
    ledger = update.ledger
    ledger.tolerate(() if math.isfinite(norm) else filter(values.kinds_in, parameters))
    norm = norm if norm < math.inf else values.exact_norm(parameters)
    if ledger.first_weight_norm is None:
        ledger.first_weight_norm = norm
        ledger.epochs_before.update({data: n - 1 for data, n in watcher.epochs.counts.items()})
    if update.optimizer is None:
        update.record["weight_norm"] = norm
    if update.optimizer is not None:
        ledger.fragile = _fragile(watcher, update, parameters)
    ledger.party = private.ranks_holding(parameters) if watcher.peers else None
    ledger.on_host = not (
        watcher.like_cuda or watcher.peers or watcher.process.settings.deep_from is not None
    ) and all(type(p) in values.PLAIN and p.is_cpu and values.floats(p) is p for p in parameters)
    ledger.tame_until = 0
    ledger.is_wide = {p.dtype for p in parameters} in ({torch.float32}, {torch.float64})
    ledger.is_small = (
        ledger.on_host
        and ledger.is_wide
        and sum(p.numel() for p in parameters) <= _MOST_JOINED_ELEMENTS
    )


def _fragile(watcher: Watcher, update: Update, parameters: list[Tensor]) -> Sequence[int]:
    """Which parameters an update may spoil from finite gradients, and we would then want back."""
    if not all(type(p) in values.PLAIN for p in parameters):
        return ()
    is_small = sum(p.numel() * p.element_size() for p in parameters) <= _LARGEST_ROUTINE_BACKUP
    if is_small and (update.line_search is not None or watcher.policy.intervenes):
        return range(len(parameters))
    epsilons = [g.get("eps") for g in update.optimizer.param_groups for _ in g["params"]]
    return [
        place
        for place, (p, eps) in enumerate(zip(parameters, epsilons, strict=True))
        if p.dtype is torch.float16 and isinstance(eps, float) and eps < _SMALLEST_HALF / 2
    ]


def _record(recorder: Recorder, update: Update, loss: float, norm: float | None) -> None:
    record = update.record
    if "step" not in record:
        update.ledger.history.append(record)
        watcher = recorder.watcher
        epoch = update.late.epoch if update.late else watcher.epochs.number
        watcher.metrics.rows.append((update.ledger.created_as, epoch, record))
    record["step"] = update.step
    record["loss"] = loss if recorder.losses else None
    record["gradient_norm"] = norm
    record["batch_shape"] = recorder.batch_shape
    record["model_calls"] = recorder.model_calls
