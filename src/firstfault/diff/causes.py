"""Why two runs part, before it is given its step and its severity."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any

from firstfault.diff.parting import Pair
from firstfault.diff.runs import Run
from firstfault.diff.traces import Operation, Origin
from firstfault.findings import Location
from firstfault.rules import words

Place = tuple[Location | None, str]
EDITED, BEFORE = "edited", "in the earlier program"


@dataclass
class Cause:
    kind: str  # The rule's name within its family.
    title: str
    text: str
    fix: str
    places: list[Place] = field(default_factory=list)  # In the later program.
    earlier: list[Place] = field(default_factory=list)
    operation: Operation | None = None
    op: str | None = None
    may_be_rounding: bool = False  # It asks for the same numbers, or may.


@dataclass
class Case:
    """All that is known of one parting."""

    before: Run
    after: Run
    pairs: Sequence[Pair]  # Up to the one at which they part.
    repeats: bool  # The later program gave the same weights in both of its runs.
    depends_on_hash_seed: Callable[[], bool]

    @property
    def pair(self) -> Pair:
        return self.pairs[-1]


def name_of(operation: Operation) -> str:
    """As the user wrote it."""
    return operation.via or operation.name


def called(run: Run, operation: Operation) -> str:
    """As in "`dropout` in `head.0` (Dropout) at line 12"."""
    module = operation.module or {}
    inside = words.inside(module.get("name"), module.get("class"))
    if operation.function not in (None, "forward", "__call__"):
        inside += f" in `{operation.function}`"
    place = f" at {operation.library}" if operation.library else at(run, origins(operation)[0])
    return f"`{name_of(operation)}`{inside}{place}"


def at(run: Run, origin: Origin | None) -> str:
    return words.line(run.trace.line(origin))


def origins(operation: Operation) -> list[Origin]:
    """A layer that the user did not write is known by the line that built it."""
    module = operation.module or {}
    made = [module["made"]] if module.get("made") and module["made"]["at"] else []
    return [operation.origin, *made] if module.get("is_users") else [*made, operation.origin]


def places_of(run: Run, label: str, *given: Origin | None) -> list[Place]:
    """The first origin's line, then the edits that lead to any of them, then their other lines."""
    lines = [run.trace.lines(origin) for origin in given]
    own = [each[0] for each in lines if each]
    edits = run.edits_behind(*given)
    callers = [(line, "called from here") for each in lines for line in each[1:]]
    first = [(line, label) for line in own[:1]]
    return [*first, *((e, EDITED) for e in edits), *((line, "used here") for line in own), *callers]


def earlier(run: Run, *given: Origin | None) -> list[Place]:
    return [(run.trace.line(origin), BEFORE) for origin in given]


def gone(case: Case, *given: Origin | None) -> list[Place]:
    """Where the later program would run these statements of the earlier one, or decides not to."""
    before, after, found = case.before, case.after, list[Place]()
    for statement in filter(None, map(before.trace.statement_of, given)):
        guards = [before.trace.statements[number] for number in statement.guards()][:1]
        own, *around = (after.program.place_of(one, before.program) for one in (statement, *guards))
        is_kept = own and after.program.is_like(own, statement, before.program)
        deciding = [one for place in around if is_kept for one in after.statements_at(place)]
        found += [(edit, EDITED) for _, edit in after.edits(after.upstream(deciding))]
        role = "ran at this point before" if is_kept else "the earlier program has more near here"
        found.append((own and after.trace.side.locate(*own, None, None), role))
    return found


def shown(value: Any) -> str:
    if isinstance(value, float):
        return f"{value:.6g}"
    if isinstance(value, list):
        return f"({', '.join(map(shown, value))})"
    return f"`{value}`" if isinstance(value, str) else str(value)


def both(before: Any, after: Any) -> tuple[str, str]:
    """With as many digits as tell them apart."""
    texts = shown(before), shown(after)
    return (repr(before), repr(after)) if texts[0] == texts[1] else texts


def first_of(causes: Iterable[Cause | None]) -> Cause | None:
    return next(filter(None, causes), None)
