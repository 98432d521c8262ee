"""One of two traced runs, as seen against the other."""

from __future__ import annotations

import bisect
import math
from collections import defaultdict
from collections.abc import Iterable
from functools import cached_property
from typing import Any

from firstfault.diff.edits import Program
from firstfault.diff.traces import Operation, Origin, Read, Statement, Trace, Value
from firstfault.findings import Location
from firstfault.rules.flow import astray


class Run:
    other: Run

    def __init__(self, trace: Trace, count: int) -> None:
        """`count` is the update at which the two part."""
        self.trace, self.count = trace, count
        self.update: dict[str, Any] = trace.updates[count]
        self.operations = trace.operations[: self.update["end"]]
        self.later = trace.operations[self.update["end"] :]
        self.program = Program(trace.side, (one.file for one in trace.all_statements()))
        self.tolerance = 0.0
        self._agreeing: dict[tuple[int, float], bool] = {}

    # Tensors.

    def value(self, number: int) -> Value:
        return self.trace.values[number]

    def _is_in_time(self, value: Value) -> bool:
        is_early = value.maker is None or value.maker.index < len(self.operations)
        return is_early and value.count <= self.count

    @cached_property
    def _by_size(self) -> dict[int, list[tuple[float, int]]]:
        found = defaultdict(list)
        for value in filter(self._is_in_time, self.trace.values):
            if value.sample and math.isfinite(value.sample[-1]):
                found[math.prod(value.shape)].append((value.sample[-1], value.index))
        return {size: sorted(norms) for size, norms in found.items()}

    def like(self, theirs: Value) -> list[Value]:
        """This run's values that agree with one of the other's."""
        found = [*filter(self._is_in_time, self.trace.by_checksum.get(theirs.checksum, ()))]
        if found or not (self.tolerance and theirs.sample):
            return found
        norms, norm = self._by_size.get(math.prod(theirs.shape), []), theirs.sample[-1]
        ends = (bisect.bisect(norms, (norm * (1 + n * self.tolerance), n * 2**62)) for n in (-1, 1))
        near = (self.value(number) for _, number in norms[slice(*ends)])
        return [value for value in near if value.error(theirs) <= self.tolerance]

    def agrees(self, value: Value) -> bool:
        if (key := (value.index, self.other.tolerance)) not in self._agreeing:
            self._agreeing[key] = bool(self.other.like(value))
        return self._agreeing[key]

    def lost(self) -> list[Value]:
        """The values from which the differing weights come, back to those that both runs have."""
        ends = [weight["after"] for weight in self.update["weights"] if weight["has_grad"]]
        if self.tolerance:  # One update moves a weight by less than that.
            ends += [gradient.index for gradient in self.gradients()]
        values = self.trace.values
        return [values[n] for n in astray(values, ends, lambda n: self.agrees(values[n]))]

    @cached_property
    def used(self) -> set[Value]:
        """All that goes into the update, back to what the earlier ones left."""
        values = self.trace.values

        def is_left(number: int) -> bool:
            maker = values[number].maker
            return bool(maker and maker.name == "step" and maker.count < self.count)

        ends = (weight["after"] for weight in self.update["weights"] if weight["has_grad"])
        return {values[number] for number in astray(values, ends, is_left)}

    def gradients(self) -> list[Value]:
        """Those that the update used."""
        makers = (self.value(weight["after"]).maker for weight in self.update["weights"])
        steps = [op for op in makers if op and op.name == "step" and op.count == self.count]
        passes = [op for op in self.operations if op.name == "backward"]
        last = [op.results[0] for op in passes if op.count >= self.count - (not steps)]
        return [op.operands[1] for op in steps] or last

    def counterparts(self, theirs: Operation, among: Iterable[Operation] = ()) -> list[Operation]:
        """This run's calls of the same function on the same values, the nearest in time first."""
        name, given = theirs.key[0], theirs.operands
        if not given:
            return []
        users = {op for value in self.like(given[0]) for op in value.users}
        found = [
            op
            for op in users
            if op.key[0] == name
            and len(op.operands) == len(given)
            and (op in among if among else op.index < len(self.operations))
            and all(own in self.like(v) for own, v in zip(op.operands, given, strict=True))
        ]
        lag = self.other.count - theirs.count
        return sorted(found, key=lambda op: (abs(self.count - op.count - lag), op.index))

    # Statements.

    @cached_property
    def _digests(self) -> tuple[set[int | None], dict[str, set[int]]]:
        traces, by_text = (self.trace, *self.trace.workers), defaultdict(set)
        for read in (read for one in self.trace.all_statements() for read in one.reads):
            by_text[read.text].add(read.digest)
        returned = (digest for trace in traces for digest in trace.returned)
        read_ones = (digest for digests in by_text.values() for digest in digests)
        return {None, *self.trace.by_checksum, *returned, *read_ones}, by_text

    def differs(self, read: Read) -> bool:
        """A small number may be anywhere in the other run, so its name counts where both use it."""
        anywhere, by_text = self.other._digests
        ours = self.trace.digests.get((read.update, read.text), ())
        theirs = self.other.trace.digests.get(
            (read.update - self.count + self.other.count, read.text), ()
        )
        if (
            read.kind == "number"
            and len(ours) == len(theirs) > read.turn
            and ours[read.turn] == read.digest
        ):
            return theirs[read.turn] != read.digest
        if read.kind == "number" and read.text not in by_text:
            return True
        is_tensor = read.digest in self.other.trace.by_checksum
        return not is_tensor and read.digest not in by_text.get(read.text, anywhere)

    def upstream(
        self, starts: Iterable[Statement | None], *, widely: bool = False
    ) -> list[Statement]:
        """These, and the statements that made what differs in what they read. Nearest first.

        `widely` goes on through what was not recorded: the difference may be in a late sample.
        """
        found, known = list(dict.fromkeys(filter(None, starts))), self.other._digests[0]
        seen = set(found)
        for statement in found:
            own, is_open = statement.trace.statements, widely and statement.is_cut_short
            reads = (read for read in statement.reads if is_open or self.differs(read))
            linked = [own[number] for read in reads for number in read.writers]
            for number, digest in statement.returns:
                if digest not in known or (widely and (is_open or own[number].is_cut_short)):
                    linked.append(own[number])
            new = [
                s
                for s in dict.fromkeys([*linked, *(own[n] for n in statement.guards())])
                if s not in seen
            ]
            found += new
            seen.update(new)
        return found

    def from_workers(self) -> list[Statement]:
        """Those that returned a sample which the other run lacks."""
        known = self.other._digests[0]
        results = ((w, n, digest) for w in self.trace.workers for n, digest in w.results)
        return [worker.statements[n] for worker, n, digest in results if digest not in known]

    def edit_in(self, statement: Statement) -> Location | None:
        return self.program.edit_in(statement, self.other.program)

    def edits(self, statements: Iterable[Statement]) -> list[tuple[Statement, Location]]:
        once = {(one.file, one.line): one for one in reversed(list(statements))}
        return [(one, edit) for one in reversed(once.values()) if (edit := self.edit_in(one))]

    def edits_behind(self, *origins: Origin | None) -> list[Location]:
        behind = self.upstream(map(self.trace.statement_of, origins))
        return [edit for _, edit in self.edits(behind)]

    def statements_at(self, place: tuple[str, int] | None) -> list[Statement]:
        return [one for one in self.trace.statements if (one.file, one.line) == place][-1:]


def facing(before: Run, after: Run) -> tuple[Run, Run]:
    before.other, after.other = after, before
    return before, after
