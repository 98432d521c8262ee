"""Two stored runs: where their fingerprints and metrics part, and what differed first."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from firstfault.diff import parting, results, surroundings
from firstfault.diff.causes import Cause
from firstfault.diff.folders import COLUMNS, Stored
from firstfault.diff.parting import Drift
from firstfault.diff.precedence import first_difference
from firstfault.diff.results import Result
from firstfault.diff.spans import Span, Training, span_of, trainings_of
from firstfault.errors import UsageError
from firstfault.findings import Finding, Severity
from firstfault.rules import rounding, words

_NOTHING_ELSE = "Python sources, arguments and packages are the same; no other file is compared."
_RUN_BOTH = "To find the line, run both: `firstfault diff before.py after.py`, or with `--rev`."


def diff(before: Stored, after: Stored) -> Result:
    trainings = list(trainings_of(before, after))
    if not trainings:
        raise UsageError("the two runs have no rank in common")
    partings = [found for training in trainings if (found := span_of(training))]
    found = min(
        partings, key=lambda p: (p.last, not (p.pair and p.pair.differs("loss"))), default=None
    )
    shown = found.training if found else trainings[0]
    curves = [[*enumerate(series.get("loss", ()))] for series in (shown.theirs, shown.ours)]
    if found is None:
        return Result([], curves, _same(trainings))
    return Result(_findings(before, after, found), curves)


def _same(trainings: Sequence[Training]) -> str:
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


def _findings(before: Stored, after: Stored, found: Span) -> list[Finding]:
    training, rank = found.training, found.training.rank
    facts = before.facts(rank), after.facts(rank)
    around = surroundings.between(*facts, before.command, after.command)
    commits = [run.report.environment.get("git") for run in (before, after)]

    def finding(cause: Cause, at: Span, severity: Severity = Severity.WARNING) -> Finding:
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

    cause = first_difference(found, facts)
    floor = parting.floor_of(str(name) for own in facts for name in own.get("dtypes") or ())
    steps = range(found.last, min(found.last + 2, training.length))
    error = max((training.gap(column, n) for n in steps for column in COLUMNS), default=math.inf)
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
    later = Span(training, jump, jump, pair, (jump, column))
    real = first_difference(later, facts, has_drifted=True)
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
