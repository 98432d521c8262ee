"""Two stored runs: where their fingerprints and metrics part, and what differed first."""

from __future__ import annotations

import csv
import math
from array import array
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from firstfault.diff import draws, parting, results, surroundings
from firstfault.diff.causes import Cause, both
from firstfault.diff.parting import Change, Drift, Pair
from firstfault.diff.results import Result
from firstfault.errors import UsageError
from firstfault.files import read_lines
from firstfault.findings import Finding, Severity
from firstfault.findings.report import Report
from firstfault.launch.redaction import redact_stored
from firstfault.launch.unfinished import read_latest
from firstfault.rules import rounding, words
from firstfault.storage import fingerprints
from firstfault.storage.fingerprints import Fingerprints

_COLUMNS = ("learning_rate", "loss", "gradient_norm")  # In the order in which they can differ.
_NORM_SLACK = 1e-5  # The same gradients, summed in another order.
_NOTHING_ELSE = "Python sources, arguments and packages are the same; no other file is compared."
_RUN_BOTH = "To find the line, run both: `firstfault diff before.py after.py`, or with `--rev`."

Series = dict[str, Sequence[float]]  # By column, a number for each step. NaN where there is none.


@dataclass
class Stored:
    report: Report
    ranks: dict[int, Fingerprints]
    metrics: dict[int, dict[int, Series]]  # By rank and optimizer.

    @property
    def command(self) -> list[str]:
        return list(map(str, self.report.environment.get("command") or ()))

    def facts(self, rank: int) -> dict[str, Any]:
        around = self.report.environment
        devices = around.get("devices") or ()
        names = sorted({str(one.get("name")) for one in devices if isinstance(one, dict)})
        known = {"python": around.get("python"), "hardware": ", ".join(names)}
        own = self.ranks[rank].facts if rank in self.ranks else {}
        return {**known, "packages": around.get("libraries"), **own}


def load(path: Path) -> Stored:
    report, folder = redact_stored(read_latest(path)), path if path.is_dir() else path.parent
    if report.command != "run":
        raise UsageError(f"{path} holds a report of `{report.command}`, and not of `run`")
    ranks: dict[int, Fingerprints] = {}
    for one in map(fingerprints.read, fingerprints.files_in(folder)):
        rank = number if isinstance(number := one.facts.get("rank"), int) else 0
        ranks[rank] = ranks[rank].followed_by(one) if rank in ranks else one
    names = {rank: f"metrics{f'-{rank + 1}' * bool(rank)}.csv" for rank in ranks or range(1)}
    metrics = {}
    for rank, name in names.items():
        metrics[rank], lines = _metrics(folder / name)
        if rank in ranks:
            ranks[rank] = parting.joined(ranks[rank], lines)
    if not any(metrics.values()) and not any(one.rows for one in ranks.values()):
        raise UsageError(f"{path} holds no update to compare: it has no metrics or fingerprints")
    return Stored(report, ranks, metrics)


def _metrics(file: Path) -> tuple[dict[int, Series], dict[int, tuple[int, int]]]:
    """With `parting.successions`, by which they are joined."""
    found: dict[int, Any] = defaultdict(lambda: {name: array("d") for name in _COLUMNS})
    rows, order = csv.DictReader(read_lines(file) if file.is_file() else ()), array("q")
    try:
        for row in rows:
            if row.get("step") and row.get("gradient_norm") is not None:  # Not cut short.
                series = found[number := int(float(row.get("optimizer") or 0))]
                if int(float(row["step"])) == len(series["loss"]):
                    order.append(number)
                    for name in _COLUMNS:
                        series[name].append(float(row.get(name) or math.nan))
    except (ValueError, OverflowError, csv.Error) as error:
        raise UsageError(f"{file}, line {rows.line_num}: {error}") from None
    lines = parting.successions(order)
    for number in (number for number, (line, _) in lines.items() if line != number):
        for name, numbers in found.pop(number).items():
            found[lines[number][0]][name] += numbers
    return dict(found), lines


@dataclass
class _Training:
    """One optimizer of one rank, in both runs."""

    rank: int
    pairs: Sequence[Pair]  # The updates that have fingerprints.
    theirs: Series
    ours: Series

    @property
    def length(self) -> int:
        return min(len(self.theirs.get("loss", ())), len(self.ours.get("loss", ())))

    def gap(self, column: str, step: int) -> float:
        one, other = self.theirs[column][step], self.ours[column][step]
        is_unknown = column != "loss" and math.isnan(one + other)
        return 0.0 if is_unknown else parting.gap(one, other)

    def differs(self, column: str, step: int) -> bool:
        return self.gap(column, step) > _NORM_SLACK * (column == "gradient_norm")

    def first_figure(self, start: int, end: int) -> tuple[int, str] | None:
        """The weights are the same before `start`. A figure that differed there says nothing."""
        before = range(min(start, self.length))
        columns = [c for c in _COLUMNS if not any(self.differs(c, step) for step in before)]
        steps = range(start, min(end + 1, self.length))
        return next(((n, c) for n in steps for c in columns if self.differs(c, n)), None)


@dataclass
class _Parting:
    training: _Training
    first: int
    last: int  # The first update that leaves other weights is one of these.
    pair: Pair | None  # The first fingerprints that show it.
    figure: tuple[int, str] | None


def diff(before: Stored, after: Stored) -> Result:
    trainings = list(_trainings(before, after))
    if not trainings:
        raise UsageError("the two runs have no rank in common")
    partings = [found for training in trainings if (found := _parting(training))]
    found = min(
        partings, key=lambda p: (p.last, not (p.pair and p.pair.differs("loss"))), default=None
    )
    shown = found.training if found else trainings[0]
    curves = [[*enumerate(series.get("loss", ()))] for series in (shown.theirs, shown.ours)]
    if found is None:
        return Result([], curves, _same(trainings))
    return Result(_findings(before, after, found), curves)


def _trainings(before: Stored, after: Stored) -> Iterator[_Training]:
    for rank in sorted(before.metrics.keys() & after.metrics.keys()):
        theirs, ours = before.metrics[rank], after.metrics[rank]
        numbers, pairs = {n: n for n in ours if n in theirs}, []
        if rank in before.ranks and rank in after.ranks:
            runs = before.ranks[rank], after.ranks[rank]
            numbers, pairs = parting.optimizers_paired(*runs), parting.paired(*runs)
            if runs[0].facts.get("device") != runs[1].facts.get("device"):
                pairs = [_without_tensors(pair) for pair in pairs]
        for number, other in numbers.items():
            own = [pair for pair in pairs if pair.after.optimizer == number]
            yield _Training(rank, own, theirs.get(other, {}), ours.get(number, {}))


def _without_tensors(pair: Pair) -> Pair:
    """A device makes checksums of another kind than the host does."""
    names = ("start", "batch", "inputs", "gradients", "weights", "held")
    blank: Any = dict.fromkeys(names)
    return Pair(replace(pair.before, **blank), replace(pair.after, **blank), pair.counts)


def _parting(training: _Training) -> _Parting | None:
    pairs = [pair for pair in training.pairs if None not in (pair.before.held, pair.after.held)]
    place = parting.first_parted(pairs)
    same = pairs[:place]
    first = same[-1].after.step + 1 if same else 0
    pair = None if place is None else pairs[place]
    figure = training.first_figure(first, pair.after.step if pair else training.length)
    if figure is None:
        return pair and _Parting(training, first, pair.after.step, pair, None)
    if pair is None:
        pair = next((each for each in training.pairs if each.after.step >= figure[0]), None)
    return _Parting(training, first, figure[0], pair, figure)


def _same(trainings: Sequence[_Training]) -> str:
    first = [training for training in trainings if training.rank == trainings[0].rank]
    length = sum(training.length for training in first)
    hashed = [
        [p for p in training.pairs if None not in (p.before.held, p.after.held)]
        for training in first
    ]
    proved = sum(pairs[-1].after.step + 1 for pairs in hashed if pairs)
    figures = "no sign of a difference in the loss, the rate or the gradient norm"
    text = f"the same bits for {words.count(proved, 'update')}"
    if not proved:
        text = f"{figures}, for {words.count(length, 'update')}. "
        text += "There are no checksums of the weights to compare"
    elif length > proved:
        text += f", and for {length - proved:,} more {figures}"
    lengths = [
        sum(len(getattr(t, side).get("loss", ())) for t in first) for side in ("theirs", "ours")
    ]
    ends = f" The runs made {lengths[0]:,} and {lengths[1]:,} updates." * (lengths[0] != lengths[1])
    return f"{text}.{ends}"


def _findings(before: Stored, after: Stored, found: _Parting) -> list[Finding]:
    training, rank = found.training, found.training.rank
    facts = before.facts(rank), after.facts(rank)
    around = surroundings.between(*facts, before.command, after.command)
    commits = [run.report.environment.get("git") for run in (before, after)]

    def finding(cause: Cause, at: _Parting, severity: Severity = Severity.WARNING) -> Finding:
        span = f"The first update that leaves other weights is one of {at.first} to {at.last}."
        explains = around.sentence(cause.kind, sources=True)
        nothing = _NOTHING_ELSE if _is_whole(facts) else None
        commit = _commits(*commits)
        parts = (
            cause.text,
            span if at.first < at.last else None,
            explains or (nothing if not around.is_any else None),
            commit,
        )
        cause.text = words.sentences(*parts)
        ranks = (rank,) if len(after.metrics) > 1 else None
        evidence = {"span": [at.first, at.last]}
        made = results.finding_of(cause, at.last, ranks=ranks, severity=severity, evidence=evidence)
        can_run = "torch" in (after.report.watched.framework or "")
        return replace(made, fix=None, aftermath=_RUN_BOTH if can_run else None)

    cause = _first_difference(found, facts)
    floor = parting.floor_of(str(name) for own in facts for name in own.get("dtypes") or ())
    steps = range(found.last, min(found.last + 2, training.length))
    error = max((training.gap(column, n) for n in steps for column in _COLUMNS), default=math.inf)
    if not cause.may_be_rounding or error > max(rounding.output_limit(floor), 1e-4):
        return [finding(cause, found)]
    drift, jump = Drift(floor), None
    for step in range(found.last, training.length):
        if drift.jumps(training.gap("loss", step)) or training.gap("learning_rate", step) > 1e-6:
            jump = step
        if jump is not None or drift.is_lost:
            break
    cause.kind, cause.title = "rounding", "the runs part by no more than rounding does"
    cause.text += f" Loss and gradient norm differ by {error:.1g} of their size there, which is "
    cause.text += "within the noise floor."
    if jump is None:
        cause.text += results.after_rounding(training.length - 1, drift, None)
        return [
            finding(cause, found, Severity.NOTE if around.is_only_the_stack else Severity.WARNING)
        ]
    pair = next((pair for pair in training.pairs if pair.after.step >= jump), None)
    column = "learning_rate" if training.gap("learning_rate", jump) > 1e-6 else "loss"
    later = _Parting(training, jump, jump, pair, (jump, column))
    real = _first_difference(later, facts, has_drifted=True)
    real.text += f" Until here, rounding had taken the losses {drift.so_far:.1g} apart."
    return [finding(real, later), finding(cause, found, Severity.NOTE)]


def _is_whole(facts: Sequence[dict[str, Any]]) -> bool:
    return all("sources" in own for own in facts)


def _commits(*commits: Any) -> str | None:
    if not all(isinstance(one, dict) and one.get("commit") for one in commits):
        return None
    was, now = (
        f"{str(one['commit'])[:10]}{' with changes' * bool(one.get('dirty'))}" for one in commits
    )
    is_same = was == now and not commits[0].get("dirty")
    return None if is_same else f"The commit is {now}, and was {was}."


def _first_difference(
    found: _Parting, facts: Sequence[dict[str, Any]], *, has_drifted: bool = False
) -> Cause:
    """Past the first update that differs, only data, draws and settings are no mere effects."""
    pair, training = found.pair, found.training
    is_exact = pair is not None and pair.after.step == found.first and not has_drifted
    changes = parting.changes(pair) if pair else []
    structure, figures = _structure(*facts), _figures(found)
    if pair and is_exact and pair.differs("start"):
        seeds = [own.get("seed") for own in facts]
        why = structure or f"The seed is {seeds[1]}, and was {seeds[0]}." * (seeds[0] != seeds[1])
        text = words.sentences("The weights differ before the first update.", why)
        return _cause("start", "the runs start from other weights", text, not why)
    has_other_inputs = pair is not None and (pair.differs("inputs") or pair.differs("batch"))
    has_other_loss = not is_exact or (pair is not None and pair.differs("loss"))
    generator = next(iter(_generators(training.pairs, pair)), None) if pair else None
    moved = f"The state of {draws.named(generator)} differs too." if generator else None
    if pair and has_other_inputs and has_other_loss:
        where = f"At update {pair.after.step}"
        if pair.differs("order"):
            text = words.sentences(f"{where}, the loader chose other samples.", moved)
            return _cause("data", "the data comes in another order", text)
        what = (
            "the model's input" if pair.differs("inputs") else "the batch, but not its first input,"
        )
        text = words.sentences(f"{where}, {what} holds other values.", moved)
        return _cause("data", "the data differs", text, not moved)
    is_forward = (
        pair.differs("loss")
        if pair and is_exact
        else bool(found.figure and found.figure[1] == "loss")
    )
    numeric = [change for change in changes if change.is_numeric]
    if numeric and not (is_exact and is_forward):
        texts = (_setting(pair, change) for change in numeric[:4])
        was, now = both(numeric[0].before, numeric[0].after)
        name, owner = numeric[0].name, numeric[0].owner.partition(" ")[0]
        subject = f"the {owner}" if name == "class" else f"`{name}`"
        return _cause("setting", f"{subject} is {now}, not {was}", " ".join(texts))
    flags = " ".join(f"`{c.name}` is {c.after}, and was {c.before}." for c in changes[:4])
    if found.figure and found.figure[1] == "learning_rate":
        return _cause("setting", "the learning rate differs", figures)
    if is_forward and generator and not structure:
        text = f"The state of {draws.named(generator)} differs."
        return _cause("random", "the random state differs", words.sentences(text, figures))
    if is_forward:
        same = (
            "The weights and the input are the same."
            if is_exact and pair and pair.after.inputs is not None
            else None
        )
        title = "the forward pass differs" if is_exact else "the loss differs"
        text = words.sentences(same, figures or "The loss has other bits.", structure, flags)
        return _cause("forward", title, text, not structure)
    if (pair and is_exact and pair.differs("gradients")) or found.figure:
        text = words.sentences("The loss is the same, and the gradients are not.", figures, flags)
        return _cause("gradient", "the gradients differ", text, True)
    text = "The loss and the gradients are the same, and the weights that they lead to are not."
    text = text if is_exact else "The weights differ, while loss and gradient norm do not show it."
    return _cause("update", "the update differs", words.sentences(text, flags), True)


def _cause(kind: str, title: str, text: str, may_be_rounding: bool = False) -> Cause:
    return Cause(kind, title, text, "", may_be_rounding=may_be_rounding)


def _setting(pair: Pair | None, change: Change) -> str:
    kind = ((pair.after.settings or {}) if pair else {}).get(change.owner, {}).get("class")
    owner = f"`{kind}`" if kind else f"the {change.owner.partition(' ')[0]}"
    was, now = both(change.before, change.after)
    is_class = change.name == "class"
    subject = f"The {change.owner.partition(' ')[0]}" if is_class else f"`{change.name}` of {owner}"
    return f"{subject} is {now}; before it was {was}."


def _figures(found: _Parting) -> str:
    if found.figure is None:
        return ""
    step, column = found.figure
    was, now = both(found.training.theirs[column][step], found.training.ours[column][step])
    return f"At update {step} the {column.replace('_', ' ')} is {now}; before it was {was}."


def _generators(pairs: Sequence[Pair], pair: Pair) -> list[str]:
    """One that was never seeded always differs. It counts only if the program draws from it."""
    return [
        name for name in pair.generators() if len({p.after.random.get(name) for p in pairs}) > 1
    ]


def _structure(before: dict[str, Any], after: dict[str, Any]) -> str:
    """The first module that is built differently. Names do not count."""
    theirs, ours = (_layers(facts) for facts in (before, after))
    for old, new in zip(theirs, ours, strict=False):
        name = f"`{new.get('name') or 'the model'}`"
        if old.get("class") != new.get("class"):
            return (
                f"The layer {name} is `{new.get('class')}`, where there was `{old.get('class')}`."
            )
        if changes := parting.changed("", old["settings"], new["settings"]):
            was, now = both(changes[0].before, changes[0].after)
            return (
                f"{name} ({new.get('class')}) has `{changes[0].name}` {now}; before it was {was}."
            )
    is_longer = theirs and ours and len(theirs) != len(ours)
    return f"The model has {len(ours)} layers, and had {len(theirs)}." if is_longer else ""


def _layers(facts: dict[str, Any]) -> list[dict[str, Any]]:
    listed = facts.get("modules")
    found = [m for m in listed if isinstance(m, dict)] if isinstance(listed, list) else []
    own = [m for m in found if isinstance(m.get("settings"), dict) and m["settings"]]
    ignored = ("inplace", "is_hf_initialized")
    own = [m for m in own if m.get("class") not in ("Sequential", "ModuleList", "ModuleDict")]
    return [
        {**m, "settings": {k: v for k, v in m["settings"].items() if k not in ignored}} for m in own
    ]
