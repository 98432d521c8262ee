"""Other data: how two batches are related, and which of the user's lines made the difference."""

from __future__ import annotations

import ast
import math
import statistics
from collections import Counter
from collections.abc import Sequence
from typing import Any

from firstfault.diff import draws, parting
from firstfault.diff.causes import (
    BEFORE,
    EDITED,
    Case,
    Cause,
    Place,
    at,
    both,
    earlier,
    first_of,
    gone,
    places_of,
)
from firstfault.diff.runs import Run
from firstfault.diff.traces import Origin, Statement, Value
from firstfault.findings import Location
from firstfault.rules import words
from firstfault.training.diffing.units import head_of
from firstfault.watched.source_file import name_of

_EXACT = 1e-5  # Of a factor and an offset: what float32 leaves of the values' spread.
_SET_MAKERS = ("set", "frozenset", "hash")


def relation(case: Case) -> str:
    """Of the first batch that differs, as a sentence. Empty if all are the same."""
    runs = case.before, case.after
    lost = {value for run in runs for value in run.lost()}
    for choose in (_of_loaders, _of_models):
        for old, new in zip(*map(choose, runs), strict=False):
            is_one_field = len(old.shape) == len(new.shape) and bool(old.sample) == bool(new.sample)
            if is_one_field and old.checksum != new.checksum and not lost.isdisjoint([old, new]):
                elements = runs[0].trace.elements(old), runs[1].trace.elements(new)
                if text := related(old, new, *elements):
                    return f"The batch {text}."
    return ""


def _of_loaders(run: Run) -> list[Value]:
    return [value for batch in _batches_used(run) for value in batch["fields"]]


def _of_models(run: Run) -> list[Value]:
    return [value for count, value in run.trace.inputs if count == run.count]


def related(old: Value, new: Value, a: Sequence[float], b: Sequence[float]) -> str:
    if old.shape != new.shape:
        return f"has a tensor of shape {new.shape}, where it was {old.shape}"
    if not a or len(a) != len(b):
        return ""
    if a == b:
        return f"has the same values in {new.dtype}, where they were in {old.dtype}"
    width = len(a) // (old.shape[0] if old.shape else 1)
    rows = [Counter(tuple(x[n : n + width]) for n in range(0, len(x), width)) for x in (a, b)]
    if rows[0] == rows[1]:
        return "holds the same samples in another order"
    if sorted(a) == sorted(b):
        return "holds the same values, arranged in another order within the samples"
    if math.isfinite(sum(a) + sum(b)) and len(set(a)) > 2:
        factor, offset = statistics.linear_regression(a, b)
        spread = max(map(abs, b))
        if all(abs(factor * x + offset - y) <= _EXACT * spread for x, y in zip(a, b, strict=True)):
            parts = [f"scaled by a constant factor of {factor:.4g}"] * (abs(factor - 1) > _EXACT)
            parts += [f"shifted by {offset:.4g}"] * (abs(offset) > _EXACT * spread)
            return f"holds the earlier values, {' and '.join(parts) or 'to within rounding'}"
    unlike = sum(x != y for x, y in zip(a, b, strict=True))
    kept = (rows[0] & rows[1]).total()
    samples = f"; {kept} of its {len(a) // width} samples were in it before" * bool(
        kept and width > 1
    )
    return f"holds other values in {unlike:,} of the {len(a):,} elements of {new.form}{samples}"


def other_order(case: Case) -> Cause | None:
    """A loader has chosen other samples."""
    before, after = case.before, case.after
    theirs, ours = (_batches_used(run) for run in (before, after))
    pairs = zip(theirs, ours, strict=False)
    old, new = next(((a, b) for a, b in pairs if a["indices"] != b["indices"]), (None, None))
    if not (old and new and old["indices"] and new["indices"]):
        return None
    is_reordered = sorted(old["indices"]) == sorted(new["indices"])
    effect = "The batch holds the same samples in another order."
    if not is_reordered:
        firsts = [", ".join(map(str, batch["indices"][:3])) for batch in (new, old)]
        effect = "The loader's order differs: the batch holds other samples, "
        effect += f"beginning with {firsts[0]} where it was {firsts[1]}."
    made, their_made = new["loader"]["made"], old["loader"]["made"]
    changes = parting.changed("loader", old["loader"]["settings"], new["loader"]["settings"])
    places = places_of(after, "the loader", made, new["origin"])
    if changes := [change for change in changes if change.name != "num_workers"]:
        name, (was, now) = changes[0].name, both(changes[0].before, changes[0].after)
        text = f"`DataLoader`{at(after, made)} has `{name}` {now}; before it was {was}."
        if name == "samples":
            text = f"The data set of `DataLoader`{at(after, made)} has {now} samples; it had {was}."
        text += " That is what `shuffle` sets." * (name == "sampler")
        fix = f"Give it `{name}` {was} again." if name != "samples" else "Give it the same samples."
        title = f"`DataLoader` has `{name}` {now}, not {was}"
        theirs_at = earlier(before, their_made)
        return Cause("data", title, f"{text} {effect}", fix, places, theirs_at, op="DataLoader")
    is_stock = not new["loader"]["has_generator"] and not old["loader"]["has_generator"]
    if is_stock and (cause := draws.explain(case, "torch", None, effect)):
        cause.places.append((after.trace.line(made), "shuffled here"))
        return cause
    return in_statements(case, [made, new["origin"]], [their_made, old["origin"]], effect)


def _batches_used(run: Run) -> list[dict[str, Any]]:
    """The latest first. Those of earlier updates may be the same tensors."""
    used = [batch for batch in run.trace.batches if not run.used.isdisjoint(batch["fields"])]
    return [batch for batch in reversed(used) if run.count - 1 <= batch["count"] <= run.count]


def from_outside(case: Case, old: Value | None, new: Value) -> Cause:
    """A tensor that no traced operation made from other tensors."""
    effect = relation(case) or f"A tensor {new.form} holds other values."
    ours, theirs = _entries(case.after, new), _entries(case.before, old) if old else []
    cause = in_statements(case, ours, theirs, effect)
    seeds = [[b["seed"] for b in _batches_used(run)][:1] for run in (case.before, case.after)]
    if cause.kind == "data" and case.after.trace.workers and seeds[0] != seeds[1]:
        more = f"A loader's workers are seeded from it. {effect}"
        return draws.explain(case, "torch", None, more) or cause
    return cause


def _entries(run: Run, value: Value) -> list[Origin]:
    """Where it comes in."""
    batches = (batch for batch in run.trace.batches if value in batch["fields"])
    operations = [value.maker] if value.maker else value.users[:1]
    return [*(op.origin for op in operations), *(batch["origin"] for batch in batches)]


def by_chance(case: Case, origins: Sequence[Origin | None], effect: str) -> Cause | None:
    """A generator or a set behind these statements, before any edit."""
    reached = _behind(case.after, origins)
    edited = {(one.file, one.line) for one, _ in case.after.edits(reached)}
    for statement in reached:
        if cause := _at_statement(case, statement, reached, effect):
            cause.places += [(case.after.trace.line(origin), "used here") for origin in origins]
            return cause
        if (statement.file, statement.line) in edited:
            break
    return None


def in_statements(
    case: Case, ours: Sequence[Origin | None], theirs: Sequence[Origin | None], effect: str
) -> Cause:
    before, after = case.before, case.after
    if cause := by_chance(case, ours, effect):
        return cause
    entry: list[Place] = [(after.trace.line(origin), "used here") for origin in ours]
    for widely in (False, True):
        edits = after.edits(_behind(after, ours, widely))
        removed = before.edits(_behind(before, theirs, widely))
        if edits or removed:
            return _by_edit(case, [edit for _, edit in edits], removed, entry, effect)
    reached = _behind(after, ours)
    roots = [s for s in reached if not any(map(after.differs, s.reads)) and not _guards(s, reached)]
    place = next((one.location for one in (*roots, *reached)), None)
    text = f"The first value that differs comes from the statement{words.line(place)}, which is "
    text += "the same in both programs: it gets something else from a file, a library or the clock."
    fix = "Check what that statement reads, and whether a package behind it has changed."
    places = [(place, "the first value that differs"), *entry]
    return Cause("data", "the data differs", f"{effect} {text}" if place else effect, fix, places)


def _guards(statement: Statement, reached: Sequence[Statement]) -> bool:
    return any(one.trace is statement.trace and statement.index in one.guards() for one in reached)


def _behind(run: Run, origins: Sequence[Origin | None], widely: bool = False) -> list[Statement]:
    """In the order in which they ran."""
    starts = [*map(run.trace.statement_of, origins), *run.from_workers()]
    return sorted(
        run.upstream(starts, widely=widely), key=lambda one: (one.trace is not run.trace, one.index)
    )


def _by_edit(
    case: Case,
    edits: list[Location],
    removed: Sequence[tuple[Statement, Location]],
    entry: list[Place],
    effect: str,
) -> Cause:
    now, then = next(iter(edits), None), next((line for _, line in removed), None)
    parts = [f"It comes through {_quoted(now)}{words.line(now)}, which is edited." if now else None]
    parts += [f"Before, it came through {_quoted(then)}{words.line(then)}." if then else None]
    own = (one.origin for one, _ in removed if one.trace is case.before.trace)
    places = [*((edit, EDITED) for edit in edits), *gone(case, *own), *entry]
    fix = f"Prepare the data as the earlier program does{words.line(then)}."
    title, text = "the data is prepared differently", words.sentences(effect, *parts)
    return Cause("data", title, text, fix, places, [(line, BEFORE) for _, line in removed])


def _quoted(place: Location) -> str:
    return f"`{(place.source or '').strip()[:120]}`"


def _at_statement(
    case: Case, statement: Statement, reached: Sequence[Statement], effect: str
) -> Cause | None:
    """A cause that needs no edit at this statement."""
    after = case.after
    if statement.is_unseeded and not case.repeats:
        return _unseeded(case, statement, reached, effect)
    if _uses_a_set(after, statement) and case.depends_on_hash_seed():
        text = "The order of a set, or the hash of a string, goes into the data"
        text += (
            f"{words.line(statement.location)}. Python hashes strings anew in each process: with "
        )
        text += f"only `PYTHONHASHSEED` changed, this program's weights change. {effect}"
        later = [s for s in reached if s.index > statement.index and _uses_a_set(after, s)]
        places = [(s.location, "depends on the hash seed") for s in (statement, *later)]
        fix = "Sort it first, with `sorted(...)`, or use a hash such as `zlib.crc32`."
        return Cause("set-order", "the result depends on how strings hash", text, fix, [*places])
    if statement.trace is not after.trace:
        return None
    uses = {draw.generator: draw for draw in reversed(statement.draws) if not draw.by}
    return first_of(draws.explain(case, name, use, effect) for name, use in uses.items())


def _unseeded(case: Case, statement: Statement, reached: Sequence[Statement], effect: str) -> Cause:
    calls = case.after.program.calls_in(statement)
    makers = (call for call in calls if any(word in call.lower() for word in ("rng", "random")))
    call = min(makers, key=len, default=None)
    subject = f"`{call}`" if call else "The statement"
    text = f"{subject}{words.line(statement.location)} makes a random generator without a seed, so "
    text += f"it takes entropy from the system. No global seed reaches it. {effect}"
    users = (s for s in reached if any(read.kind == "generator" for read in s.reads))
    places = [(statement.location, "unseeded"), *((s.location, "draws from it") for s in users)]
    title, fix = (
        f"{subject.replace('The statement', 'a generator')} is not seeded",
        "Give it a seed.",
    )
    return Cause("unseeded", title, text, fix, [*places], op=call and call.rpartition(".")[2])


def _uses_a_set(run: Run, statement: Statement) -> bool:
    if any(read.kind == "set" and run.differs(read) for read in statement.reads):
        return True
    node = run.program.node_of(statement)
    parts = list(head_of(node)) if node else []
    calls = [name_of(part) for part in parts if isinstance(part, ast.Call)]
    has_set = any(isinstance(part, ast.Set | ast.SetComp) for part in parts)
    return (has_set or any(name in _SET_MAKERS for name in calls)) and "sorted" not in calls
