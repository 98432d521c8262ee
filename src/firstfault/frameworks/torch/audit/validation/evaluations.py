"""Where a model's inputs come from, in training and in each evaluation."""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from firstfault.frameworks.torch.audit.check import AuditContext, Check, Step, alive
from firstfault.frameworks.torch.audit.experiment import Bench, Switch, as_it_ran
from firstfault.frameworks.torch.audit.scores import Score
from firstfault.frameworks.torch.base import private, structure, values
from firstfault.frameworks.torch.base.encoding import Ref, modules_in
from firstfault.frameworks.torch.base.operations import Ops
from firstfault.frameworks.torch.program.loaders import Batch, Feed, innermost
from firstfault.frameworks.torch.program.optimizers import Update
from firstfault.frameworks.torch.record.tape import Call
from firstfault.frameworks.torch.replay.running import Unfit, is_close
from firstfault.frameworks.torch.trace.graph import ModelInput, Node, Trace, ancestors
from firstfault.frameworks.torch.trace.script import is_small
from firstfault.observations.validation import Comparison
from firstfault.training import data_lines
from firstfault.training.epochs import Epoch
from firstfault.watched import sites
from firstfault.watched.origins import Origins, Spot

_MOST_LINKS = 8  # Operations between a batch and the model: a move, a reshape, some arithmetic.
_MOST_CALLS = 16  # Of one trace; a cap on time, for a model that is called in a loop.
_MOST_LOADERS = 8  # A cap on traces; a program has a validation set, a test set and few more.
_MOST_LABELS = 2**16  # In a NumPy array; a cap on time.
_RETRY_RATIO = 1.5  # Once in each audit, as those begin at powers of 2.
_SIGMAS = 3  # Chance gives such a difference once in 700 times.
_LEAST_GAIN = 0.1  # Of accuracy; of a loss, three times that share.


@dataclass(eq=False)
class Source:
    """What a model's first input came from. It keeps none of that alive."""

    site: sites.Site | None  # Of the model's call.
    feed: Feed | None = None
    indices: list[Any] | None = None
    batch: Sequence[Ref] = ()  # The loader's tensors.
    tensor: Ref | None = None  # Without a loader: the tensor that it is, or is rows of.
    scaled_at: sites.Site | None = None  # Arithmetic on the way to the model.

    @property
    def key(self) -> object:
        return self.feed.data if self.feed else id(self.tensor) if self.tensor else self.site

    def taken_from(self, batch: Batch) -> Source:
        return replace(
            self, feed=batch.feed, indices=batch.indices, batch=batch.tensors, tensor=None
        )

    def holders(self) -> list[Any]:
        found = [self.feed.dataset(), self.feed.loader()] if self.feed else []
        found += [self.tensor()] if self.tensor else []
        return [holder for holder in found if holder is not None]

    def dataset(self) -> Any:
        """The one that holds the batch's samples, under any subsets."""
        dataset = self.feed.dataset() if self.feed else None
        return innermost(dataset, self.indices[0])[0] if self.indices else dataset

    def history(self, origins: Origins) -> list[Spot]:
        site = self.feed.created_at if self.feed else None if self.holders() else self.site
        return data_lines.history(origins, self.holders(), site)

    def files(self) -> list[str]:
        own = [self.site.code.co_filename] if self.site else []
        return own + (self.feed.files() if self.feed else [])


@dataclass
class Scored:
    """One batch of an evaluation. It is valid while its trace is."""

    trace: Trace
    score: Score
    call: Call
    model: nn.Module
    given: Tensor
    source: Source
    # Where the program scores outside PyTorch: the batch's own labels. `score` is then the output.
    labels: Tensor | None = None

    def scores(
        self, bench: Bench, inputs: Tensor | None = None, switch: Switch = as_it_ran
    ) -> tuple[str, Tensor] | None:
        """For each sample, from a run of the trace."""
        changes = None if inputs is None else {ModelInput(self.call, 0, None, inputs): inputs}
        if self.labels is None:
            return each_sample(self.score, bench.operands(changes, switch), len(self.given))
        output, own = bench.read(changes, switch).result, self.score.prediction
        if output is None or own is None:
            return None
        if inputs is None and switch is as_it_ran and not is_close(own, output):
            raise Unfit("its trace does not give the program's own result")
        return _against(output, self.labels)

    def scores_as_run(self) -> tuple[str, Tensor] | None:
        """The same with no run. None if the prediction is gone."""
        prediction, target = self.score.prediction, self.score.target
        if prediction is None or target is None:
            return None
        if self.labels is not None:
            return _against(prediction, self.labels)
        operands = [target, prediction] if self.score.side else [prediction, target]
        return each_sample(self.score, operands, len(self.given))


class EvaluationCheck(Check):
    """`Evaluations` tells it of a model's inputs. A model is known by its first parameter."""

    wants_another = False  # Evaluation to be traced, later in the run.

    def on_training(self, key: Tensor, given: Tensor, source: Source) -> None: ...

    def on_evaluation(self, key: Tensor, scored: Scored) -> None: ...


class Evaluations(Check):
    def __init__(self, audit: AuditContext, checks: list[EvaluationCheck]) -> None:
        super().__init__(audit)
        self._listeners = checks
        self._calls: dict[Call, Source] = {}  # Of the present trace.
        self._scored: set[Call] = set()
        self._loaders: set[object] = set()
        self._asked_at = 0
        self._unread: tuple[Call, Node, Tensor] | None = None  # With its last operation and result.

    def on_model_result(self, trace: Trace, call: Call) -> None:
        given, model = _input_of(trace, call), _model_of(call)
        if model is None or given is None or not values.is_dense(given) or not given.dim():
            return
        maker = trace.maker_of(given)
        is_data = type(given) is Tensor and given.numel() and not (maker and maker.from_model)
        if is_data and len(self._calls) < _MOST_CALLS:
            is_unscored = any(c.site is call.site and not c.grad for c in self._calls)
            is_unscored &= not any(c.site is call.site for c in self._scored)
            source = self._calls[call] = self._source_of(call)
            # The last batch was not scored in PyTorch, so this one will not be.
            output = None if call.grad or not self.run.updates else _output_of(trace)
            if output is not None and is_unscored and source.batch:
                self._score_by(alive(source.batch), trace, call, trace.nodes[-1], output)
            elif output is not None and not source.feed:
                self._unread = call, trace.nodes[-1], output

    def on_read(self, trace: Trace, node: Node) -> None:
        """A result goes to NumPy. With no loader, its labels are in the program's next lines."""
        if self._unread is None or self._unread[1] not in ancestors([node]):
            return
        from firstfault.training.learning.nearby import arrays_nearby

        (call, last, output), self._unread = self._unread, None
        if call not in self._scored:
            self._scored.add(call)
            tensors = map(_as_tensor, arrays_nearby(len(output)))
            self._score_by([t for t in tensors if t is not None], trace, call, last, output)

    def _score_by(
        self, tensors: list[Tensor], trace: Trace, call: Call, last: Node, output: Tensor
    ) -> None:
        """By the only one of these that could be its labels."""
        given, model = _input_of(trace, call), _model_of(call)
        if given is None or model is None or len(output) != len(given):
            return
        others = [t for t in tensors if is_small(t) and t.shape[:1] == output.shape[:1]]
        fitting = [t for t in others if t.shape != given.shape and _may_label(t, output)]
        if len(fitting) == 1:
            labels = fitting[0].to(output.device)
            score = Score(last, 0, output, labels)
            scored = Scored(trace, score, call, model, given, self._calls[call], labels)
            key = structure.parameters_in(model)[0]
            self._tell(lambda check: check.on_evaluation(key, scored))

    def on_score(self, trace: Trace, score: Score) -> None:
        if score.target is None or not self.run.updates:
            return
        calls = {node.call for node in score.feeding}
        for call in [call for call in self._calls if call in calls and call not in self._scored]:
            model = _model_of(call)
            is_evaluation = not call.grad or (call.training is False and not score.is_loss)
            given = _input_of(trace, call) if is_evaluation else None
            if model is not None and given is not None and (call.grad or not score.node.live):
                self._scored.add(call)
                scored = Scored(trace, score, call, model, given, self._calls[call])
                key = structure.parameters_in(model)[0]
                self._tell(lambda check: check.on_evaluation(key, scored))  # noqa: B023

    def on_trace(self, trace: Trace, step: Step | None) -> None:
        calls = self._calls
        self.forget_tensors()
        trained = {n.call for n in ancestors(trace.backwards) if n.live} if calls else ()
        for call, source in calls.items():
            model, given = _model_of(call), _input_of(trace, call)
            if call in trained and model is not None and given is not None:
                key = structure.parameters_in(model)[0]
                self._tell(lambda check: check.on_training(key, given, source))  # noqa: B023

    def on_first_batch(self, epoch: Epoch) -> None:
        """One function may evaluate several sets, from one line."""
        is_new = epoch.data not in self._loaders and epoch.data not in self.run.epochs.counts
        if is_new and self.run.updates and len(self._loaders) < _MOST_LOADERS:
            self._loaders.add(epoch.data)
            self.audit.trace_evaluations_again()

    def after_update(self, update: Update) -> None:
        """A model that has learnt little shows little, so a suspect is seen again later."""
        updates = update.step + 1
        if updates > _RETRY_RATIO * self._asked_at and any(
            c.wants_another for c in self._listeners
        ):
            self._asked_at = updates
            self._loaders.clear()
            self.audit.trace_evaluations_again()

    def on_new_run(self) -> None:
        self._asked_at = 0
        self._loaders.clear()

    def forget_tensors(self) -> None:
        self._calls, self._scored, self._unread = {}, set(), None

    def _tell(self, event: Any) -> None:
        self.audit.pass_on(event, self._listeners)

    def _source_of(self, call: Call) -> Source:
        source, tape = Source(call.site), self.audit.recorder.tape
        ref, is_rows = call.inputs[0], True
        for _ in range(_MOST_LINKS):
            batches = reversed(self.program.loaders.batches)
            if batch := next((b for b in batches if b.field_of(ref) is not None), None):
                return source.taken_from(batch)
            if is_rows and ref() is not None:
                source.tensor = ref
            maker = tape.maker_of(ref)
            if maker is None or not maker.inputs or maker in tape.lasting:
                break
            name = maker.function.name
            if name in Ops.BINARY:
                source.scaled_at = source.scaled_at or maker.site
            is_rows &= name in Ops.REARRANGING or name in Ops.BINARY or name == "index_select"
            if name in ("index", "index_select", "split", "chunk") and is_rows:
                source.tensor, is_rows = maker.inputs[0], False  # No further: that may be a split.
            ref = maker.inputs[0]
        # A view of a batch may have been made where the tape does not look.
        latest = self.program.loaders.batches
        if latest and (given := call.inputs[0]()) is not None and (batch := _like(latest, given)):
            return source.taken_from(batch)
        return source


def _like(batches: Iterable[Batch], given: Tensor) -> Batch | None:
    for batch in list(batches)[:-3:-1]:
        parts = filter(values.is_dense, alive(batch.tensors))
        if private.storage_key(given) in map(private.storage_key, parts):
            return batch
    return None


def _input_of(trace: Trace, call: Call) -> Tensor | None:
    """The first. A large one is not copied, so it may be gone."""
    given = call.inputs[0]() if call.inputs else None
    copies = (g.copy for g in trace.model_inputs if g.call is call and not g.place)
    return next(copies, None) if given is None else given


def _output_of(trace: Trace) -> Tensor | None:
    """A copy of the last result, if it has a score or a number for each sample."""
    results = (value.ref for node in trace.nodes[-1:] for value in node.operation.results)
    output = next(iter(alive(results)), None)
    fits = output is not None and is_small(output) and 0 < output.dim() <= 2
    return output.detach().clone() if output is not None and fits else None


def _as_tensor(array: Any) -> Tensor | None:
    """None for what cannot be labels."""
    if isinstance(array, Tensor):
        return array if values.is_dense(array) and not array.requires_grad else None
    if array.dtype.kind not in "if" or array.ndim > 2 or array.size > _MOST_LABELS:
        return None
    return torch.tensor(array.tolist(), device="cpu")


def _model_of(call: Call) -> nn.Module | None:
    models = modules_in(call.args[:1])
    return models[0] if models and structure.has_parameters(models[0]) else None


def each_sample(score: Score, operands: list[Tensor], samples: int) -> tuple[str, Tensor] | None:
    """A score for each sample of the batch, on the host. NaN for one with no label."""
    prediction, target = operands[score.side].detach(), operands[1 - score.side].detach()
    name, measure, counts = score.node.name, "loss", None
    if name == "eq":
        measure, each = "accuracy", (prediction == target).float()
    elif name in Ops.CLASS_LOSS and not target.is_floating_point():
        ignored = -100 if score.ignore_index is None else score.ignore_index
        loss = F.nll_loss if name == "nll_loss" else F.cross_entropy
        each = loss(prediction, target, ignore_index=ignored, reduction="none").float()
        counts = (target != ignored).float()
    elif prediction.shape != target.shape:
        return None
    elif name.startswith("binary_cross_entropy"):
        each = getattr(F, name)(prediction.float(), target.float(), reduction="none")
    elif name in Ops.BROADCASTING_LOSS or name == "sub":
        difference = (prediction - target).float()
        is_absolute = "l1" in name or any(user.name == "abs" for user in score.node.users)
        each = difference.abs() if is_absolute else difference.square()
    else:
        return None
    if not each.numel() or each.numel() % samples:
        return None
    counts = torch.ones_like(each) if counts is None else counts
    return measure, (each.reshape(samples, -1).sum(1) / counts.reshape(samples, -1).sum(1)).cpu()


def _may_label(tensor: Tensor, output: Tensor) -> bool:
    if tensor.is_floating_point():
        return tensor.numel() == output.numel()
    is_class = tensor.dim() == 1 and output.dim() == 2 and output.shape[1] > 1
    return is_class and int(tensor.max()) < output.shape[1]


def _against(output: Tensor, labels: Tensor) -> tuple[str, Tensor]:
    if not labels.is_floating_point():
        return "accuracy", (output.argmax(1) == labels).float().cpu()
    errors = output.float().reshape(len(output), -1) - labels.reshape(len(output), -1)
    return "squared error", errors.square().mean(1).cpu()


def compared(measure: str, before: Tensor, after: Tensor) -> Comparison:
    """Of the same samples."""
    known = ~(before.isnan() | after.isnan())
    before, after = before[known].double(), after[known].double()
    first, second = float(before.mean()), float(after.mean())
    gains = after - before if measure == "accuracy" else before - after
    error = float(gains.std()) / math.sqrt(len(gains)) if len(gains) > 1 else math.inf
    is_better = is_gain(measure, float(gains.mean()), first, error)
    return Comparison(measure, first, second, len(gains), is_better)


def is_gain(measure: str, gain: float, base: float, error: float) -> bool:
    least = _LEAST_GAIN * (1 if measure == "accuracy" else 3 * abs(base))
    return gain > max(least, _SIGMAS * error)
