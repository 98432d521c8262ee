"""Why a global generator is in another state: an extra draw, a missing one, or another seed."""

from __future__ import annotations

import difflib
from collections.abc import Sequence

from firstfault.diff import parting
from firstfault.diff.causes import BEFORE, Case, Cause, Place, at, earlier, gone, places_of
from firstfault.diff.runs import Run
from firstfault.diff.traces import Draw, Origin
from firstfault.rules import words

_MOST_ALIGNED = 800  # Draws of each run, from where they first differ. The time is quadratic.
_NAMES = {"random": "Python's `random`", "np.random": "NumPy's global generator"}
_SEEDS = {"random": "random.seed(0)", "np.random": "np.random.seed(0)"}


def named(generator: str) -> str:
    return _NAMES.get(generator, "PyTorch's global generator")


def explain(case: Case, generator: str, use: Draw | None, effect: str) -> Cause | None:
    """None if both runs reach `use`, or the end of the update, in the same state."""
    first = next(iter(_draws(case.after, generator, None)), None)
    if first and not case.repeats and not _seeds(case.after, first):
        theirs = _draws(case.before, generator, None)
        is_from_the_start = not first.count or generator in case.pairs[0].generators()
        if is_from_the_start and all(
            draw.before != first.before or first.before < 0 for draw in theirs
        ):
            seeding = next((draw for draw in theirs if _seeds(case.before, draw)), None)
            return _without_seed(case, generator, seeding, first, effect)
    lag = case.after.count - use.count if use else 0
    place = len(case.pairs) - 1 - lag
    since = parting.since_when(case.pairs, place - 1, generator)
    if since is None and use is None and generator not in case.pair.generators():
        return None
    counts = case.pairs[max(0, place) if since is None else since].counts
    runs = case.before, case.after
    theirs, ours = (_draws(run, generator, n) for run, n in zip(runs, counts, strict=True))
    if use in ours:
        ours = ours[: ours.index(use) + 1]
    found = _first_unlike(case, theirs, ours, is_cut=use in ours)
    return found and _worded(case, generator, *found, use, effect)


def _draws(run: Run, generator: str, count: int | None) -> list[Draw]:
    """Of one update, or of all that were traced."""

    def is_real(draw: Draw) -> bool:
        calls = " ".join(run.program.calls_in(draw.statement))
        return draw.before >= 0 or bool(draw.by) or "seed" in calls or "random" in calls

    own = (d for d in run.trace.draws if d.generator == generator and count in (None, d.count))
    return list(filter(is_real, own))


def _seeds(run: Run, draw: Draw | None) -> bool:
    if draw is None or draw.by:
        return False
    calls = " ".join(run.program.calls_in(draw.statement))
    return draw.generator not in _NAMES or "seed" in calls or "state" in calls


def _signature(run: Run, draw: Draw) -> tuple[object, ...]:
    if _seeds(run, draw):
        return ("seed",)
    if draw.by:
        loader = (draw.by.get("loader") or {}).get("settings", {})
        about = (loader.get(name) for name in ("samples", "batch_size", "sampler"))
        return draw.by["name"].removesuffix("_like"), tuple(draw.by["shape"]), *about
    calls = run.program.calls_in(draw.statement)
    return tuple(call.rpartition(".")[2] for call in calls if "random" in call)


def _first_unlike(
    case: Case, theirs: Sequence[Draw], ours: Sequence[Draw], *, is_cut: bool
) -> tuple[Draw | None, Draw | None] | None:
    """After the last draw that both runs made alike."""
    before, after = case.before, case.after
    seeded = {draw.after: n for n, draw in enumerate(theirs) if _seeds(before, draw)}
    anew = [
        (seeded[d.after], n) for n, d in enumerate(ours) if d.after in seeded and _seeds(after, d)
    ]
    start, first = (n + 1 for n in anew[-1]) if anew else (0, 0)
    a = [_signature(before, draw) for draw in theirs]
    b = [_signature(after, draw) for draw in ours]
    while start < len(a) and first < len(b):
        if a[start] != b[first] or theirs[start].after != ours[first].after:
            break
        start, first = start + 1, first + 1
    rest = a[start : start + _MOST_ALIGNED], b[first : first + _MOST_ALIGNED]
    if is_cut:  # The earlier run goes on, and a later draw of its own could pass for the last here.
        rest = rest[0][: len(rest[1]) + _MOST_ALIGNED // 8], rest[1]
    found: tuple[Draw | None, Draw | None] | None = None
    for tag, i, end, j, last in difflib.SequenceMatcher(None, *rest, autojunk=False).get_opcodes():
        old, new = theirs[start + i : start + end], ours[first + j : first + last]
        if is_cut and j == len(rest[1]):
            break
        if len(old) == len(new) or (is_cut and last == len(rest[1]) and tag == "replace"):
            for one, other in zip(old, new, strict=False):
                found = None if one.after == other.after else found or (one, other)
        elif tag == "replace" and len(new) > len(old):
            edited = (d for d in new if d.statement and after.edit_in(d.statement))
            found = found or (None, next(edited, new[0]))
        else:
            found = found or (old[0] if old else None, None if old else new[0])
    return found


def _origins(draw: Draw | None) -> list[Origin]:
    if draw is None:
        return []
    if draw.by:
        made = (draw.by.get("module") or draw.by.get("loader") or {}).get("made")
        return [draw.by["origin"], *([made] if made else [])]
    return [draw.statement.origin] if draw.statement else []


def _what(run: Run, draw: Draw) -> str:
    place = at(run, next(iter(_origins(draw)), None))
    if draw.by and draw.by.get("loader"):
        return f"starting a pass over a `DataLoader`{place}"
    if draw.by:
        module = draw.by.get("module") or {}
        inside = words.inside(module.get("name"), module.get("class"))
        return f"`{draw.by['name']}` of shape {draw.by['shape']}{inside}{place}"
    calls = run.program.calls_in(draw.statement)
    call = next((call for call in calls if "random" in call or "seed" in call), None)
    return f"`{call}`{place}" if call else f"the statement{place}"


def _worded(
    case: Case, generator: str, old: Draw | None, new: Draw | None, use: Draw | None, effect: str
) -> Cause:
    before, after, name = case.before, case.after, named(generator)
    used: list[Place] = [(after.trace.line(o), "draws other numbers") for o in _origins(use)[:1]]
    theirs, own = earlier(before, *_origins(old)[:1]), "Give it a generator of its own"
    first = next(iter(_draws(after, generator, 0)), None)
    is_unseeded = new is not None and new is first and not _seeds(after, new)
    if (is_unseeded and old and new and old.before != new.before) or (
        _seeds(before, old) and not new
    ):
        return _without_seed(case, generator, old, new or first, effect)
    if new and old and _seeds(before, old) and _seeds(after, new):
        places = places_of(after, "seeded here", *_origins(new))
        text = f"{_what(after, new)} leaves {name} in another state than before. {effect}"
        fix = "Give both runs the same seed, which the clock or the process does not decide."
        return Cause("seed", f"{name} gets another seed", text, fix, places + used, theirs)
    if new and _seeds(after, new):
        text = f"{_what(after, new)} seeds {name} again, which the earlier program did not do here."
        places = places_of(after, "seeded again here", *_origins(new))
        fix = "Seed once at the start, or use a generator of its own for what needs this seed."
        return Cause("seed", f"{name} is seeded again", f"{text} {effect}", fix, places + used)
    if new and not old:
        text = f"An extra random draw: {_what(after, new)} draws from {name}, and advances it."
        is_loader = bool(new.by and new.by.get("loader"))
        text += " A loader draws a seed even if it does not shuffle." * is_loader
        fix = f"{own}: `DataLoader(..., generator=torch.Generator())`." if is_loader else f"{own}."
        lines = after.trace.lines(next(iter(_origins(new)), None))
        places = [(line, "called from here" if n else "extra draw") for n, line in enumerate(lines)]
        places += [(after.trace.line(made), "made here") for made in _origins(new)[1:]]
        title = f"an extra draw from {name}"
        return Cause("random", title, f"{text} {effect}", fix, [*places, *used], op=_op(new))
    assert old
    if not new:
        text = f"A random draw is missing: before, {_what(before, old)} drew from {name}."
        fix = "Put that draw back, or seed the generator again after this point in both programs."
        places = [*gone(case, *_origins(old)), *used]
        title = f"a missing draw from {name}"
        return Cause("random", title, f"{text} {effect}", fix, places, theirs, op=_op(old))
    text = f"{_what(after, new)} draws from {name}, where before {_what(before, old)} did."
    text += " They use it in another order, or for another count of random numbers."
    places = places_of(after, "draws here", *_origins(new))
    fix = "Make the same draws in the same order, or give this one a generator of its own."
    kind, title = "random", f"another draw from {name}"
    return Cause(kind, title, f"{text} {effect}", fix, places + used, theirs, op=_op(new))


def _without_seed(
    case: Case, generator: str, old: Draw | None, first: Draw | None, effect: str
) -> Cause:
    before, after, name = case.before, case.after, named(generator)
    was_seeded = old is not None and _seeds(before, old)
    own = (draw for draw in after.trace.draws if draw.generator == generator and draw.before >= 0)
    late = next((draw for draw in own if _seeds(after, draw)), None)
    places: list[Place] = [(after.trace.line(o), "seeded too late") for o in _origins(late)]
    places += places_of(after, "draws with no seed", *_origins(first))
    if old and was_seeded and first and (old.count or _seeds(after, first)):
        text = f"Before, {_what(before, old)} seeded {name} at this point; now nothing does."
        theirs: list[Place] = [(before.trace.line(_origins(old)[0]), BEFORE)]
        title, fix = f"{name} is no longer seeded here", "Put that seed back."
        return Cause("seed", title, f"{text} {effect}", fix, gone(case, *_origins(old)), theirs)
    text = f"{name[0].upper()}{name[1:]} is not seeded before "
    text += f"{_what(after, first)} draws from it." if first else "it is used."
    text += f" Before, {_what(before, old)} seeded it." if old and was_seeded else ""
    fix = f"Seed it first: `{_SEEDS.get(generator, 'torch.manual_seed(0)')}`."
    places += gone(case, *_origins(old)) if was_seeded else []
    theirs = earlier(before, *_origins(old)) if was_seeded else []
    return Cause(
        "unseeded", f"{name} is used without a seed", f"{text} {effect}", fix, places, theirs
    )


def _op(draw: Draw) -> str | None:
    return (draw.by and ("DataLoader" if draw.by.get("loader") else draw.by["name"])) or None
