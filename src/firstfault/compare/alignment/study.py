"""Compare two programs: judge by their outputs, and explain by their inner tensors."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace

from firstfault.compare import metrics
from firstfault.compare.alignment.archive import Archive, Link
from firstfault.compare.alignment.locating import Locator, Parting
from firstfault.compare.alignment.passes import Pass, Runner, siblings
from firstfault.compare.alignment.program import Node, Program, Result
from firstfault.compare.job import Job, smallest
from firstfault.compare.saving import save_operation
from firstfault.observations.divergence import (
    Comparison,
    Difference,
    Fault,
    Kind,
    Measured,
    Operation,
    OutputChange,
    Proof,
)
from firstfault.rules.words import LARGEST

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
) -> Comparison:
    """`output` is from runs that nobody watched, and `limit` the error that it may have."""
    archive = Archive(job.scratch / "reference")

    def record(node: Node, array: metrics.Array) -> None:
        job.progress(f"running the reference, operation {node.index + 1:,}")
        archive.add(node, array)

    expected = reference.run(record)
    runner = Runner(candidate, archive, max(limit / 2, 2 * floor), job.progress)
    return _Study(runner, expected, job, floor, limit).comparison(output)


class _Study:
    def __init__(
        self, runner: Runner, expected: Result, job: Job, floor: float, limit: float
    ) -> None:
        self._runner, self._expected, self._job = runner, expected, job
        self._archive, self._floor, self._limit = runner.archive, floor, limit

    def comparison(self, output: OutputChange) -> Comparison:
        base = self._runner.run("running the candidate", {})
        is_apart = output.difference.error > self._limit
        partings, patches = self._partings(base) if is_apart else ([], {})
        # A wrong weight stays in, so that it shows as the own error of the operation that reads it.
        cuts = {n: link for n, link in patches.items() if not base.nodes[n].operation.is_stored}
        for parting, count in partings:
            repeated = self._in_every_layer(base, parting.node, parting.counterpart)
            cuts |= repeated if count > 1 else {parting.node: parting.counterpart}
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
        listed = [n.index for n in base.nodes if not (n.is_view or n.operation.is_stored)]
        faults: list[Fault] = []
        if partings and self._is_sudden(partings[0][0], base, rows):
            proof = self._proof(base, patches, output.difference)
            for parting, patched in partings:
                fault = self._fault(parting, base, rows, listed, save=not faults)
                faults.append(replace(fault, count=patched, proof=None if faults else proof))
        elif is_apart and self._is_beyond_rounding(output.difference):
            faults.append(Fault(kind=Kind.OUTPUT))
        return Comparison(
            output=output,
            limit=self._limit,
            operations=tuple(rows[index] for index in listed),
            faults=tuple(faults),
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
        for _ in range(_ROUNDS):
            parting = Locator(self._runner, self._expected, patches, base).parting()
            if parting is None:
                break
            index, link = parting.source or (parting.node, parting.counterpart)
            repeated = self._in_every_layer(base, index, link)
            base = self._runner.run("proving it", {**patches, index: link})
            added = {index: link}
            if len(repeated) > 1 and self._error(base).error > self._limit:
                wider = self._runner.run("proving it", {**patches, **repeated})
                if len(wider.matched) > len(base.matched) + len(repeated) or (
                    self._error(wider).error <= self._limit
                ):
                    base, added = wider, {n: k for n, k in repeated.items() if n in wider.replaced}
            if found and not self._is_distinct(parting, base):
                break
            patches |= added
            found.append((parting, len(added)))
            if self._error(base).error <= self._limit:
                break
        return found, patches

    def _in_every_layer(self, base: Pass, index: int, link: Link) -> dict[int, Link]:
        ours, theirs = siblings(base.nodes, index), siblings(self._archive.nodes, link.index)
        return {n: replace(link, index=other) for n, other in zip(ours, theirs, strict=False)}

    def _is_distinct(self, parting: Parting, done: Pass) -> bool:
        """A later parting may be no more than rounding that has grown past the limit."""
        index = parting.source[0] if parting.source else parting.node
        return index in done.replaced and done.differences[index].error > _JUMP * self._limit

    def _is_sudden(self, parting: Parting, base: Pass, rows: Mapping[int, Measured]) -> bool:
        operands = (p for n in parting.steps for p in base.nodes[n].parents if p in base.links)
        before = max((base.differences[p].error for p in operands), default=0.0)
        here = self._runner.run(
            "measuring",
            {},
            known={parting.node: parting.counterpart},
            until=lambda _, node: node.index >= parting.node,
        ).differences[parting.node]
        if self._floor <= metrics.SINGLE or self._job.tolerance is not None:
            return here.error > _JUMP * before
        # In half precision an operation may amplify the rounding of its operands, and be sound.
        own = rows[parting.node].own if parting.source is None else here
        worst = min(here.error, own.error if own else here.error)
        return worst > max(_JUMP * before, metrics.own_limit(self._floor))

    def _proof(self, base: Pass, patches: Mapping[int, Link], before: Difference) -> Proof:
        runs: dict[tuple[int, ...], Pass] = {}

        def rerun(indices: Sequence[int]) -> Pass:
            if tuple(indices) not in runs:
                chosen = {index: patches[index] for index in indices}
                runs[tuple(indices)] = self._runner.run("proving it", chosen, known={})
            return runs[tuple(indices)]

        def cures(indices: Sequence[int]) -> bool:
            return self._error(rerun(indices)).error <= self._limit

        needed = sorted(patches)
        # A later activation of the reference hides every fault before it, so only weights are cut.
        if all(base.nodes[n].operation.is_stored for n in needed) and cures(needed):
            needed = smallest(needed, cures)
        done = rerun(needed)
        after = self._error(done)
        return Proof(
            remedy="taken from the reference",
            suspects=tuple(base.nodes[index].operation for index in done.replaced),
            after=after,
            calls_changed=len(done.replaced),
            cured=bool(done.replaced) and (cures(needed) or after.error < before.error / 10),
        )

    def _fault(
        self,
        parting: Parting,
        base: Pass,
        rows: Mapping[int, Measured],
        listed: Sequence[int],
        *,
        save: bool,
    ) -> Fault:
        nodes, theirs = base.nodes, self._archive.nodes
        index, link = parting.source or (parting.node, parting.counterpart)
        stored = nodes[index].operation if nodes[index].operation.is_stored else None
        is_weight = stored is not None and stored.shape not in ((), (1,))
        if stored:  # Blame the operation that reads it.
            readers = (n for n in parting.steps if n in listed and _reads(nodes, n, index))
            blamed = next(readers, parting.node)
        else:
            blamed = index
        arrays = self._runner.run(
            "saving the operation",
            {},
            known={},
            keep=[index, blamed, *nodes[blamed].parents, *(() if is_weight else parting.steps)],
            until=lambda _, node: node.index >= parting.node,
        ).arrays
        their_link = link if blamed == index else parting.counterpart
        has_counterpart = blamed in (index, parting.node)
        expected = (
            self._archive.value(their_link, arrays[blamed].shape) if has_counterpart else None
        )
        kind = Kind.WEIGHT if is_weight else Kind.OPERATION
        broken = (n for n in parting.steps if n in listed and _has_infinity(arrays.get(n)))
        here = rows[parting.node].inherited
        if self._floor > metrics.SINGLE and not is_weight and (first := next(broken, None)):
            if first != blamed or (here and here.infinities):
                blamed, expected, kind = first, expected if first == blamed else None, Kind.OVERFLOW
        row = rows[blamed]
        if expected is not None and (stored or row.own is None):
            row = replace(row, own=metrics.difference(expected, arrays[blamed]))
        fault = Fault(
            kind=kind,
            blamed=row,
            position=sum(n < blamed for n in listed),
            symptom=rows[parting.node] if blamed != parting.node else None,
            counterpart=None if expected is None else theirs[their_link.index].operation,
            candidate_steps=_computing(nodes, parting.steps),
            reference_steps=_computing(theirs, parting.reference_steps),
        )
        if expected is not None:
            peak = metrics.peak(expected)
            fits = peak <= LARGEST.get(row.operation.dtype, peak)
            scale = metrics.scale_between(expected, arrays[blamed], self._runner.limit)
            fault = replace(fault, peak=peak, scale=scale, kind=kind if fits else Kind.OVERFLOW)
        if stored and is_weight:
            right, actual = self._archive.value(link, arrays[index].shape), arrays[index]
            is_square = actual.ndim == 2 and actual.shape[0] == actual.shape[1]
            fault = replace(
                fault,
                tensor=stored.node,
                tensor_difference=metrics.difference(right, actual),
                is_transposed=is_square
                and metrics.difference(right.T, actual).error <= self._limit,
            )
        if not save:
            return fault
        operands = (arrays[p] for p in nodes[blamed].parents if p in arrays)
        tensors = {f"input.{n}": array for n, array in enumerate(operands)}
        tensors |= {"candidate": arrays[blamed]} | (
            {} if expected is None else {"reference": expected}
        )
        return replace(fault, saved=save_operation(self._job.out, row.operation, tensors))


def _reads(nodes: Sequence[Node], index: int, source: int) -> bool:
    parents = nodes[index].parents
    return source in parents or any(nodes[p].is_view and _reads(nodes, p, source) for p in parents)


def _has_infinity(array: metrics.Array | None) -> bool:
    return array is not None and metrics.is_float(array) and bool((array == float("inf")).any())


def _computing(nodes: Sequence[Node], indices: Sequence[int]) -> tuple[Operation, ...]:
    chosen = (nodes[index] for index in indices)
    return tuple(n.operation for n in chosen if not (n.is_view or n.operation.is_stored))
