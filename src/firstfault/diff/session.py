"""Run two programs: find the update at which they part, then trace both to it."""

from __future__ import annotations

import functools
import os
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from firstfault.diff import noise, parting, results, surroundings
from firstfault.diff.causes import Case, Cause, places_of
from firstfault.diff.parting import Drift, Pair
from firstfault.diff.results import Result
from firstfault.diff.runs import Run, facing
from firstfault.diff.traces import read_trace
from firstfault.diff.turns import Outcome, Runner
from firstfault.errors import UsageError
from firstfault.findings import Finding, Severity
from firstfault.rules import rounding, words
from firstfault.storage.fingerprints import Fingerprints
from firstfault.storage.loss_pairs import Points
from firstfault.training.diffing.plan import Plan

_DRIFT_MARGIN = 30  # Inner tensors drift further than the loss does.


@dataclass(frozen=True)
class Parting:
    rank: int
    pairs: Sequence[Pair]  # Up to and with the one that parts.


def diff(runner: Runner, most: int) -> Result:
    first = runner.in_turns(most, lambda *both: bool(_parting(*both)) or _is_over(*both))
    _check(runner, first)
    found = _parting(*first)
    if found is None:
        return _same(runner, first)
    session, curves = _Session(runner, first), _curves(first, found.rank, found.pairs[-1])
    try:
        return _diagnosed(session, found, curves, most)
    except Exception as error:  # The update is known all the same.
        cause, kind = _unexplained(None), type(error).__name__
        problem = error if isinstance(error, UsageError) else f"firstfault failed, {kind}: {error}"
        cause.text = f"They could not be traced: {problem}."
        return Result([session.finding(cause, found)], curves)


def _diagnosed(session: _Session, found: Parting, curves: Sequence[Points], most: int) -> Result:
    cause, case = session.explain(found)
    if case is None or not cause.may_be_rounding:
        return Result([session.finding(cause, found)], curves)
    floor = noise.floor_of(case)
    limit = rounding.own_limit(floor) if floor <= rounding.SINGLE else rounding.output_limit(floor)
    error = noise.error_of(case)
    if error > limit:
        real = noise.cause_within(case, limit)
        is_other = real and (real.kind, real.places[:1]) != (cause.kind, cause.places[:1])
        chosen = real if real and is_other and noise.asks_for_more(real) else cause
        return Result([session.finding(chosen, found)], curves)
    return session.after_rounding(cause, found, error, floor, most)


class _Session:
    def __init__(self, runner: Runner, first: Sequence[Outcome]) -> None:
        self._runner, self._first = runner, first
        theirs, ours = (next(iter(outcome.ranks.values())).facts for outcome in first)
        self._around = surroundings.between(theirs, ours, *(side.command for side in runner.sides))
        self._is_one_program = not (self._around.is_any or runner.sides[0].changed)
        self._repeats = (True, True)

    def explain(self, found: Parting, tolerance: float = 0.0) -> tuple[Cause, Case | None]:
        runs, repeats = [], []
        for which, side in enumerate(self._runner.sides):
            count = found.pairs[-1].counts[which]
            traced = sorted({count + 1, *(pair.counts[which] for pair in _to_trace(found.pairs))})
            again = self._runner.alone(which, count + 2, Plan(traced, found.rank))
            if again.failure and len(again.ranks.get(found.rank, Fingerprints()).rows) <= count:
                raise UsageError(f"when it was run again, {again.failure}")
            trace = read_trace(side, again.folder, found.rank)
            runs.append(Run(trace, count) if trace and count in trace.updates else None)
            is_compiled = bool(trace and trace.compiled)  # Then it ran eagerly where it was traced.
            repeats.append(is_compiled or _is_same(self._first[which], again, found.rank, count))
        self._repeats = repeats[0], repeats[1]
        before, after = runs
        if before is None or after is None:
            return _unexplained(None), None
        hash_order = functools.cache(functools.partial(self._depends_on_hash_seed, found))
        case = Case(*facing(before, after), found.pairs, repeats[1], hash_order)
        return noise.cause_within(case, tolerance) or _unexplained(case), case

    def _depends_on_hash_seed(self, found: Parting) -> bool:
        if not self._repeats[1] or len(set(self._runner.hash_seeds)) == 1:
            return False
        count = found.pairs[-1].counts[1]
        other = self._runner.alone(1, count + 1, Plan(), seed=0)
        return not _is_same(self._first[1], other, found.rank, count)

    def finding(self, cause: Cause, found: Parting, **more: object) -> Finding:
        pair, notes = found.pairs[-1], [cause.text]
        same = sum(each.after.optimizer == pair.after.optimizer for each in found.pairs) - 1
        if same and not any(each.has_parted for each in found.pairs[:-1]):
            notes.append(f"The weights had the same bits for {words.count(same, 'update')}.")
        if len({each.after.optimizer for each in found.pairs}) > 1:
            notes.append(f"Each optimizer counts its own; all made {len(found.pairs) - 1} before.")
        if changed := self._runner.sides[0].changed:
            notes.append(f"The commit differs in {words.listed(changed)} too.")
        if self._is_one_program and (cause.kind == "set-order" or not all(self._repeats)):
            notes.append("Both runs are of one program, so it is not reproducible.")
        elif self._is_one_program:
            notes.append("Both have the same code, and each repeats itself: check what they read.")
        elif not all(self._repeats):
            which = "earlier" if self._repeats[1] else "later"
            notes.append(f"The {which} program does not repeat itself: its two runs differ too.")
        notes.append(self._around.sentence(cause.kind, cause.operation, sources=False))
        owner = ((cause.operation and cause.operation.library) or "").partition("/")[0]
        if self._around.is_only_the_stack and owner in self._around.packages:
            cause.fix = f"This call is in `{owner}`, and its releases differ. To get the earlier "
            cause.fix += f"result, install {owner} {self._around.packages[owner][0]}."
        ranks = (found.rank,) if len(self._first[1].ranks) > 1 else None
        cause.text = words.sentences(*notes)
        return results.finding_of(cause, pair.after.step, ranks=ranks, **more)

    def after_rounding(
        self, cause: Cause, found: Parting, error: float, floor: float, most: int
    ) -> Result:
        """Go on, in case rounding hides a real difference."""
        start, rank = len(found.pairs) - 1, found.rank

        def scan(*both: Outcome) -> tuple[list[Pair], int | None, Drift]:
            pairs, drift = parting.paired(*(one.ranks[rank] for one in both)), Drift(floor)
            later = parting.beyond_rounding(pairs, start, drift) if start < len(pairs) else iter(())
            return pairs, next(later, None), drift

        def is_enough(*both: Outcome) -> bool:
            if any(rank not in one.ranks for one in both):
                return True
            _, place, drift = scan(*both)
            return place is not None or drift.is_lost or _is_over(*both)

        longer = self._runner.in_turns(most, is_enough)
        _check(self._runner, longer)
        (pairs, place, drift), repeats, findings = scan(*longer), self._repeats, []
        if place is not None and all(repeats):
            later, self._first = Parting(rank, pairs[: place + 1]), longer
            tolerance = max(rounding.own_limit(floor), _DRIFT_MARGIN * drift.so_far)
            real, _ = self.explain(later, min(tolerance, 0.1))
            if noise.asks_for_more(real):
                real.text += " Until here, the runs differ by rounding alone (see the note)."
                findings.append(self.finding(real, later))
        self._repeats = repeats
        cause.text += f" That is rounding: an error of {error:.1g} is within the noise floor."
        if not findings:
            cause.text += results.after_rounding(
                pairs[place if place else -1].after.step, drift, place
            )
        is_expected = findings or (all(repeats) and self._around.is_only_the_stack)
        severity = Severity.NOTE if is_expected else Severity.WARNING
        cause.kind = "rounding" if all(repeats) else cause.kind
        findings.append(self.finding(cause, found, severity=severity))
        return Result(findings, _curves(longer, rank, found.pairs[-1]))


def _unexplained(case: Case | None) -> Cause:
    text = "The traces of this update do not show the difference."
    fix = "Run each program against itself, to see whether it is reproducible."
    cause = Cause("unexplained", "the weights differ, and no cause was found", text, fix)
    if case and (compiled := case.after.trace.compiled or case.before.trace.compiled):
        cause.text += " They were taken with `torch.compile` switched off, so it may lie in the "
        cause.text += "compiled code, which rounds and draws random numbers in its own way."
        cause.fix = "Check the model with `firstfault compare --candidate compile`."
        cause.places = places_of(case.after, "compiled here", case.after.trace.compiled)
        cause.op = "compile" if compiled else None
    elif case:
        cause.places = places_of(case.after, "updated here", case.after.update.get("origin"))
    return cause


def _to_trace(pairs: Sequence[Pair]) -> list[Pair]:
    """The set-up, the last two updates, and those at which something else began to differ."""
    last, places = len(pairs) - 1, list[int | None]()
    for name in ("loss", "gradients"):
        places.append(next((n for n, pair in enumerate(pairs) if pair.differs(name)), None))
    for end in {last, max(0, last - 1)}:
        places += [parting.since_when(pairs, end, name) for name in pairs[end].generators()]
    optimizer = pairs[-1].after.optimizer  # Its state, which the update before has left.
    own = [n for n, pair in enumerate(pairs) if pair.after.optimizer == optimizer]
    since = own[-2] if len(own) > 1 else 0
    return [pairs[n] for n in {0, *filter(None, places), *range(max(since, last - 8), last + 1)}]


def _parting(before: Outcome, after: Outcome) -> Parting | None:
    """The earliest of any rank. Of those, one whose own loss differs is nearest to the cause."""
    found = []
    for rank in sorted(before.ranks.keys() & after.ranks.keys()):
        pairs = parting.paired(before.ranks[rank], after.ranks[rank])
        if (place := parting.first_parted(pairs)) is not None:
            found.append(Parting(rank, pairs[: place + 1]))
    return min(found, key=lambda p: (len(p.pairs), not p.pairs[-1].differs("loss")), default=None)


def _is_over(before: Outcome, after: Outcome) -> bool:
    """Whether no more updates can be paired."""
    ended = [one for one in (before, after) if one.status is not None]
    if len(ended) != 1 or not (ranks := before.ranks.keys() & after.ranks.keys()):
        return bool(ended)
    runs = before.ranks[min(ranks)], after.ranks[min(ranks)]
    own = ended[0].ranks[min(ranks)]
    other = runs[runs[0] is own]
    return len(parting.paired(*runs)) == len(own.rows) or len(other.rows) > 4 * len(own.rows)


def _is_same(first: Outcome, again: Outcome, rank: int, count: int) -> bool:
    rows = [one.ranks[rank].rows[: count + 1] for one in (first, again) if rank in one.ranks]
    return len(rows) == 2 and all(a.has_weights_of(b) for a, b in zip(*rows, strict=False))


def _check(runner: Runner, outcomes: Sequence[Outcome]) -> None:
    for side, outcome in zip(runner.sides, outcomes, strict=True):
        if not outcome.ranks:
            raise UsageError(
                outcome.failure
                or f"{side.name} made no update of PyTorch's that could be seen. For Paddle, or "
                "updates in compiled code, diff the folders of two runs of `firstfault run`"
            )
        loaded = next(iter(outcome.ranks.values())).facts.get("sources", {})
        if side.checkout and (stray := _from_the_tree(side.tree, side.checkout, loaded)):
            raise UsageError(
                f"--rev: the earlier program imported {stray} from the working tree, through an "
                "editable install; put that package's parent folder on PYTHONPATH"
            )


def _from_the_tree(tree: str, checkout: str, files: Sequence[str]) -> str | None:
    for file in (Path(file) for file in files if os.path.isabs(file)):
        old = Path(checkout, os.path.relpath(file, tree))
        if file.is_relative_to(tree) and old.is_file() and old.read_bytes() != file.read_bytes():
            return str(file)
    return None


def _same(runner: Runner, outcomes: Sequence[Outcome]) -> Result:
    before, after = outcomes
    if (
        not (ranks := before.ranks.keys() & after.ranks.keys())
        or before.ranks.keys() != after.ranks.keys()
    ):
        raise UsageError(f"the jobs have {len(before.ranks)} and {len(after.ranks)} ranks")
    runs = before.ranks[min(ranks)], after.ranks[min(ranks)]
    same = len(parting.paired(*runs))
    text = f"the same bits for {words.count(same, 'update')}"
    text += f" on each of {len(ranks)} ranks" * (len(ranks) > 1)
    if failure := before.failure or after.failure:
        raise UsageError(f"{text}; then {failure}")
    lengths = [len(run.rows) for run in runs]
    if all(one.status is None for one in outcomes):
        text += ", where --updates ended both"
    elif lengths != [same, same]:
        longer = runner.sides[lengths[1] > lengths[0]].name
        text += f"; {longer} makes more updates, which have nothing to be compared with"
    return Result([], _curves(outcomes, min(ranks)), f"{text}.")


def _curves(
    outcomes: Sequence[Outcome], rank: int, pair: Pair | None = None
) -> list[list[tuple[int, float]]]:
    numbers = (pair.before.optimizer, pair.after.optimizer) if pair else (0, 0)
    return [
        [(r.step, r.loss) for r in one.ranks[rank].rows if r.loss is not None and r.optimizer == n]
        for one, n in zip(outcomes, numbers, strict=True)
    ]
