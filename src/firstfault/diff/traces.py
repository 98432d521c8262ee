"""Read the trace that a program left: its values, operations, statements and draws."""

from __future__ import annotations

import json
import math
from array import array
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

from firstfault.diff.sides import Side
from firstfault.files import left_behind
from firstfault.findings import Location
from firstfault.rules import words
from firstfault.storage.fingerprints import Settings
from firstfault.training.diffing.plan import KEPT, ROWS, TRACE

Origin = dict[str, Any]  # The user's lines under "at", innermost first, and the "statement".


@dataclass(eq=False, kw_only=True)
class Value:
    checksum: int
    dtype: str
    shape: list[int]
    sample: list[float]  # Some elements, and last the norm.
    requires_grad: bool
    parents: Sequence[int] = ()
    index: int = 0
    count: int = 0  # The update that it belongs to.
    maker: Operation | None = None
    users: list[Operation] = field(default_factory=list)
    gradient: Value | None = None

    @property
    def form(self) -> str:
        return words.tensor(self.dtype, tuple(self.shape))

    def error(self, other: Value) -> float:
        """Relative, as far as the samples tell."""
        if self.checksum == other.checksum:
            return 0.0
        if not self.sample or math.prod(self.shape) != math.prod(other.shape) or not other.sample:
            return math.inf
        parts = ((self.sample[:-1], other.sample[:-1]), (self.sample[-1:], other.sample[-1:]))
        errors = [math.dist(a, b) / (math.hypot(*a) or math.hypot(*b) or 1) for a, b in parts]
        return max(errors) if math.isfinite(sum(errors)) else math.inf


@dataclass(eq=False, kw_only=True)
class Operation:
    name: str
    operands: list[Value]
    results: list[Value]
    origin: Origin
    index: int
    count: int
    constants: Settings = field(default_factory=dict)
    module: dict[str, Any] | None = None
    loader: dict[str, Any] | None = None
    library: str | None = None  # Its line in an installed package,
    function: str | None = None  # and the function there.
    via: str | None = None  # The function of PyTorch's that the user called.
    drew: dict[str, int] = field(default_factory=dict)
    generator: int | None = None  # The state of one that it was given.
    autocast: str | None = None
    is_view: bool = False
    has_data: bool = False  # It was given an array or a list.
    has_grad: bool = True
    weight: int | None = None  # Of "backward": the value of the parameter.
    subject: str | None = None  # Its name.
    adds: bool = False  # To a gradient that was there.

    @property
    def only_moves(self) -> bool:
        return self.is_view or self.name in ("contiguous", "reshape", "flatten", "clone")

    @property
    def key(self) -> tuple[object, ...]:
        return self.name.rstrip("_"), *(value.checksum for value in self.operands)


class Read(NamedTuple):
    text: str
    digest: int
    kind: str | None
    writers: list[int]
    update: int  # The one that it belongs to,
    turn: int  # and how often that had read this expression before.


@dataclass(eq=False)
class Statement:
    """One run of one."""

    trace: Trace
    index: int
    file: str
    line: int
    reads: list[Read]
    guard: int | None  # The `if`, `with` or loop that it is in.
    caller: int | None
    returns: list[tuple[int, int | None]] = field(default_factory=list)  # Of its calls.
    draws: list[Draw] = field(default_factory=list)
    is_unseeded: bool = False
    is_cut_short: bool = False  # It stands for later runs too, which were not recorded.

    @property
    def origin(self) -> Origin:
        return {"at": [(self.file, self.line, 0, 0, 0)], "statement": self.index}

    def guards(self) -> Iterator[int]:
        """Its own, and those of the statements that it was called from."""
        statement: Statement | None = self
        while statement:
            if statement.guard is not None:
                yield statement.guard
            caller = statement.caller
            statement = (
                None
                if caller is None or caller >= statement.index
                else self.trace.statements[caller]
            )

    @property
    def location(self) -> Location:
        return self.trace.side.locate(self.file, self.line, None, None)


@dataclass(eq=False)
class Draw:
    """A global generator has moved."""

    generator: str
    before: int
    after: int
    count: int
    statement: Statement | None
    by: dict[str, Any] | None  # The operation. Empty for a change between two of them.


class Trace:
    def __init__(self, side: Side, file: Path) -> None:
        self.side, self._stem = side, file.with_suffix("")
        self.values: list[Value] = []
        self.operations: list[Operation] = []
        self.statements: list[Statement] = []
        self.draws: list[Draw] = []
        self.batches: list[dict[str, Any]] = []
        self.inputs: list[tuple[int, Value]] = []  # Of models, each with its update.
        self.updates: dict[int, dict[str, Any]] = {}
        self.compiled: Origin | None = None
        self.workers: list[Trace] = []
        self.returned: set[int | None] = set()
        self.results: list[tuple[int, int | None]] = []  # Handed to no statement: in a worker.
        self.digests: dict[tuple[int, str], list[int]] = defaultdict(list)  # As they were read.
        self.by_checksum: dict[int, list[Value]] = defaultdict(list)
        self._count = 0
        for line in left_behind(file).split(b"\n")[:-1]:
            kind, fields = json.loads(line)
            getattr(self, f"_on_{kind}")(**fields)

    def _on_begin(self, count: int) -> None:
        self._count = count

    def _on_value(self, **fields: Any) -> None:
        self.values.append(value := Value(index=len(self.values), count=self._count, **fields))
        self.by_checksum[value.checksum].append(value)

    def _on_gradient(self, of: int, **fields: Any) -> None:
        self.values[of].gradient = Value(**fields)

    def _on_operation(self, operands: list[int], results: list[int], **fields: Any) -> None:
        given, made = ([self.values[number] for number in part] for part in (operands, results))
        place: dict[str, Any] = {"index": len(self.operations), "count": self._count}
        self.operations.append(one := Operation(operands=given, results=made, **place, **fields))
        for value in made:
            value.maker, value.parents = one, operands
        for value in given:
            value.users.append(one)

    def _on_update(self, count: int, **fields: Any) -> None:
        self.updates[count] = {"end": len(self.operations), **fields}

    def _on_batch(self, fields: list[int], **more: Any) -> None:
        self.batches.append(
            {"count": self._count, "fields": [self.values[n] for n in fields], **more}
        )

    def _on_inputs(self, value: int) -> None:
        self.inputs.append((self._count, self.values[value]))

    def _on_compiled(self, origin: Origin) -> None:
        self.compiled = origin

    def _on_statement(self, file: str, line: int, reads: list[Any], **links: Any) -> None:
        read = []
        for text, digest, kind, writers in reads:
            earlier = self.digests[self._count, text]
            read.append(Read(text, digest, kind, writers, self._count, len(earlier)))
            earlier.append(digest)
        self.statements.append(Statement(self, len(self.statements), file, line, read, **links))

    def _on_return(self, to: int | None, statement: int, digest: int | None) -> None:
        self.returned.add(digest)
        (self.statements[to].returns if to is not None else self.results).append(
            (statement, digest)
        )

    def _on_draw(self, statement: int | None, **fields: Any) -> None:
        own = None if statement is None else self.statements[statement]
        self.draws.append(draw := Draw(count=self._count, statement=own, **fields))
        if own:
            own.draws.append(draw)

    def _on_cut_short(self, statement: int) -> None:
        self.statements[statement].is_cut_short = True

    def _on_entropy(self, statement: int | None) -> None:
        if statement is not None:
            self.statements[statement].is_unseeded = True

    def all_statements(self) -> Iterator[Statement]:
        return (statement for trace in (self, *self.workers) for statement in trace.statements)

    def statement_of(self, origin: Origin | None) -> Statement | None:
        number = origin.get("statement") if origin else None
        return None if number is None else self.statements[number]

    def lines(self, origin: Origin | None) -> list[Location]:
        """Innermost first."""
        return [
            self.side.locate(file, line, *((start, end) if line == last else (None, None)))
            for file, line, last, start, end in (origin["at"] if origin else ())
        ]

    def line(self, origin: Origin | None) -> Location | None:
        return next(iter(self.lines(origin)), None)

    def elements(self, value: Value) -> Sequence[float]:
        """Empty unless they were kept."""
        return array("d", left_behind(f"{self._stem}-{value.checksum}{KEPT}"))


def read_trace(side: Side, folder: Path, rank: int) -> Trace | None:
    """That of the process which trained as this rank, with those of its loaders' workers."""
    traces, ranks = {file: Trace(side, file) for file in sorted(folder.glob(f"*{TRACE}"))}, {}
    for file in traces:
        if first := left_behind(file.with_suffix(ROWS)).partition(b"\n")[0]:
            ranks[file] = json.loads(first)["facts"]["rank"]
    main = next((traces[file] for file, own in ranks.items() if own == rank), None)
    if main:
        main.workers = [trace for file, trace in traces.items() if file not in ranks]
    return main
