"""Compare two programs: judge by their outputs, and explain by their inner tensors."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace

from firstfault.compare import metrics
from firstfault.compare.alignment.archive import Archive, Link
from firstfault.compare.alignment.blaming import fault_at, is_listed
from firstfault.compare.alignment.locating import Locator, Parting
from firstfault.compare.alignment.passes import Pass, Runner, siblings, with_patches
from firstfault.compare.alignment.program import Node, Program, Result
from firstfault.compare.alignment.slices import (
    LeakLocator,
    SliceLocator,
    has_other_shapes,
    later_steps,
)
from firstfault.compare.job import Job, smallest
from firstfault.observations.divergence import (
    TAKEN,
    Comparison,
    Difference,
    Fault,
    Kind,
    Measured,
    OutputChange,
    Proof,
)

_ROUNDS = 4
_CHECKED = frozenset(["overflow", "operation", "weight", "output", "nondeterministic"])
_JUMP = 3  # A fault multiplies the error that reaches it; accumulation does not.


def compare_programs(
    reference: Program,
    candidate: Program,
    job: Job,
    *,
    output: OutputChange,
    floor: float,
    limit: float,
    is_slow: bool = False,
) -> Comparison:
    """`output` is from runs that nobody watched, and `limit` the error that it may have.

    Programs that are slow are not run again only to explain a fault.
    """
    archive = Archive(job.scratch / "reference")

    def record(node: Node, array: metrics.Array) -> None:
        job.progress(f"running the reference, operation {node.index + 1:,}")
        archive.add(node, array)

    expected = reference.run(record)
    runner = Runner(candidate, archive, max(limit / 2, 2 * floor), job.progress)
    study = _Study(runner, expected, job, floor, limit)
    return study.comparison(output, None if is_slow else reference)


class _Study:
    def __init__(
        self, runner: Runner, expected: Result, job: Job, floor: float, limit: float
    ) -> None:
        self._runner, self._expected, self._job = runner, expected, job
        self._archive, self._floor, self._limit = runner.archive, floor, limit
        self._behind: dict[int, Fault] = {}  # By node, the faults that an earlier one hides.
        self._reruns: dict[frozenset[tuple[int, Link]], Pass] = {}

    def comparison(self, output: OutputChange, reference: Program | None) -> Comparison:
        base = self._runner.run("running the candidate", {})
        if reference and has_other_shapes(base, self._archive):
            runner = replace(self._runner, by_slices=True)
            sliced = runner.run("pairing slices", {})
            if any(link.window for link in sliced.links.values()):
                self._runner, base = runner, sliced
        is_apart = output.difference.error > self._limit
        partings, patches = self._partings(base) if is_apart else ([], {})
        # A wrong weight stays in, so that it shows as the own error of the operation that reads it.
        cuts = {n: link for n, link in patches.items() if not base.nodes[n].operation.is_stored}
        for parting, count in partings:
            repeated = self._in_every_layer(base, parting.node, parting.counterpart)
            # Each step of decoding is cut at its source already.
            is_repeated = count > 1 and not (parting.source and parting.counterpart.window)
            cuts |= repeated if is_repeated else {parting.node: parting.counterpart}
        alone = self._runner.run("measuring own errors", cuts, follow_reference=True)
        inherited = dict(base.differences)
        if unmeasured := {n: link for n, link in alone.links.items() if n not in inherited}:
            inherited |= self._runner.run("measuring", {}, known=unmeasured).differences
        rows = {
            node.index: Measured(
                node.operation,
                alone.differences.get(node.index),
                inherited.get(node.index),
                max(self._floor, metrics.roundoff(node.operation.dtype)),
            )
            for node in base.nodes
        }
        faults: list[Fault] = []
        if partings and self._is_sudden(partings[0][0], base, rows):
            proof = self._proof(base, patches, output.difference)
            for parting, patched in partings:
                out, again = (None, None) if faults else (self._job.out, reference)
                fault = self._behind.get(parting.node) or fault_at(
                    parting, self._runner, base, rows, out, again
                )
                faults.append(replace(fault, count=patched, proof=None if faults else proof))
        elif is_apart and self._is_beyond_rounding(output.difference):
            faults.append(Fault(kind=Kind.OUTPUT))
        # A view has no row of its own, unless it is blamed.
        blamed = {f.position: f.blamed for f in faults if f.blamed}
        listed = {
            n.index: rows[n.index] if is_listed(n) else blamed[n.index]
            for n in base.nodes
            if is_listed(n) or n.index in blamed
        }
        positions: dict[int | None, int] = {index: n for n, index in enumerate(listed)}
        return Comparison(
            output=output,
            limit=self._limit,
            operations=tuple(listed.values()),
            faults=tuple(replace(f, position=positions.get(f.position)) for f in faults),
            checked=_CHECKED,
        )

    def _is_beyond_rounding(self, difference: Difference) -> bool:
        """With no operation to blame, only a difference that no accumulation gives is a fault."""
        if self._job.tolerance is not None:
            return True
        return difference.error > (0.5 if self._floor > metrics.SINGLE else 50 * self._limit)

    def _error(self, done: Pass) -> Difference:
        assert done.result
        exact = self._floor <= metrics.SINGLE
        return metrics.output_change(
            self._expected.outputs, done.result.outputs, exact=exact
        ).difference

    def _partings(self, base: Pass) -> tuple[list[tuple[Parting, int]], dict[int, Link]]:
        """Each with the number of layers that have it, and all that was put in to get past them."""
        found: list[tuple[Parting, int]] = []
        patches: dict[int, Link] = {}
        enough = self._enough(self._error(base))
        for _ in range(_ROUNDS):
            if (parting := self._next_parting(patches, base, enough)) is None:
                break
            index, link = parting.source or (parting.node, parting.counterpart)
            link = replace(link, earlier=patches.get(index)) if link.window else link
            before, repeated = base, self._in_every_layer(base, index, link)
            base = self._rerun({**patches, index: link})
            added = {index: link}
            if len(repeated) > 1 and self._error(base).error > enough:
                wider = self._rerun({**patches, **repeated})
                gain = len(wider.matched) - len(base.matched)
                if link.window:  # Every step of decoding matches the same tensors.
                    gain = len(wider.links) - len(base.links)
                if gain > len(repeated) or self._error(wider).error <= enough:
                    base, added = wider, {n: k for n, k in repeated.items() if n in wider.replaced}
            if link.earlier:
                pass  # The same operation, in another sample of the batch.
            elif found and _is_repeat(base, found[-1][0], parting) and index in base.replaced:
                found[-1] = found[-1][0], found[-1][1] + len(added)
            elif (found and not self._is_distinct(parting, base)) or (
                found
                and self._runner.by_slices
                and not self._is_explained(parting, before, patches)
            ):
                break
            else:
                found.append((parting, len(added)))
            patches |= added
            if self._error(base).error <= enough:
                break
        return found, patches

    def _next_parting(
        self, patches: Mapping[int, Link], base: Pass, enough: float
    ) -> Parting | None:
        def by(kind: type[Locator]) -> Parting | None:
            return kind(self._runner, self._expected, patches, base).parting()

        if not self._runner.by_slices or (parting := by(SliceLocator)) is None:
            return by(Locator)
        if parting.source and not patches:
            cure = self._in_every_layer(base, *parting.source)
            return (
                parting
                if self._error(self._rerun(cure)).error <= enough
                else by(LeakLocator) or parting
            )
        return parting

    def _enough(self, before: Difference) -> float:
        """An error that only slips under the limit has not been cured."""
        return min(self._limit, before.error / _JUMP)

    def _rerun(self, patches: Mapping[int, Link]) -> Pass:
        if (key := frozenset(patches.items())) not in self._reruns:
            self._reruns[key] = self._runner.run("proving it", patches)
        return self._reruns[key]

    def _in_every_layer(self, base: Pass, index: int, link: Link) -> dict[int, Link]:
        theirs = siblings(self._archive.nodes, link.index)
        if link.earlier:
            return {index: link}
        return {
            n: replace(step, index=other)
            for first, step in later_steps(base.nodes, index, link).items()
            for n, other in zip(siblings(base.nodes, first), theirs, strict=False)
        }

    def _is_distinct(self, parting: Parting, done: Pass) -> bool:
        """A later parting may be no more than rounding that has grown past the limit."""
        index = parting.source[0] if parting.source else parting.node
        return index in done.replaced and done.differences[index].error > _JUMP * self._limit

    def _is_explained(self, parting: Parting, before: Pass, patches: Mapping[int, Link]) -> bool:
        """Between slices, a later parting may be no more than a pairing that was not found."""
        rows = {n.index: Measured(n.operation, None, None, self._floor) for n in before.nodes}
        fault = fault_at(parting, with_patches(self._runner, patches), before, rows, None)
        self._behind[parting.node] = fault
        return bool(fault.sliced and fault.sliced.is_explained)

    def _is_sudden(self, parting: Parting, base: Pass, rows: Mapping[int, Measured]) -> bool:
        operands = (p for n in parting.steps for p in base.nodes[n].parents if p in base.links)
        before = max((base.differences[p].error for p in operands), default=0.0)
        here = self._runner.run(
            "measuring",
            {},
            known={parting.node: parting.counterpart},
            until=lambda _, node: node.index >= parting.node,
        ).differences[parting.node]
        # An operation may amplify the rounding of its operands, and be sound: its own error tells.
        source = parting.source[0] if parting.source else parting.node
        own = rows[parting.node if base.nodes[source].operation.is_stored else source].own or here
        is_rounded = self._floor > metrics.SINGLE and self._job.tolerance is None
        allowed = metrics.own_limit(self._floor) if is_rounded else self._runner.limit
        return min(here.error, own.error) > allowed and here.error > _JUMP * before

    def _proof(self, base: Pass, patches: Mapping[int, Link], before: Difference) -> Proof:
        def rerun(indices: Sequence[int]) -> Pass:
            return self._rerun({index: patches[index] for index in indices})

        def cures(indices: Sequence[int]) -> bool:
            return self._error(rerun(indices)).error <= self._enough(before)

        needed = sorted(patches)
        # A later activation of the reference hides every fault before it, so only weights are cut.
        if all(base.nodes[n].operation.is_stored for n in needed) and cures(needed):
            needed = smallest(needed, cures)
        done = rerun(needed)
        after = self._error(done)
        return Proof(
            remedy=TAKEN,
            suspects=tuple(base.nodes[index].operation for index in done.replaced),
            after=after,
            calls_changed=len(done.replaced),
            cured=bool(done.replaced) and (cures(needed) or after.error < before.error / 10),
        )


def _is_repeat(base: Pass, earlier: Parting, later: Parting) -> bool:
    """The same call on the same line, or the same kind of node in a graph that has no modules."""
    if earlier.source and later.source:
        one, other = (base.nodes[n].operation for n, _ in (earlier.source, later.source))
        return bool(one.location) and one.expression == other.expression
    if earlier.source or later.source:
        return False
    one, other = (base.nodes[parting.node].operation for parting in (earlier, later))
    is_same = all(getattr(one, key) == getattr(other, key) for key in ("name", "constants"))
    return is_same and one.location == other.location and bool(one.location or not one.module)
