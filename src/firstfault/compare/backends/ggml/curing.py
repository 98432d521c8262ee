"""Run a ggml program again with some nodes changed, and find the fewest that cure it."""

from __future__ import annotations

import time
from collections.abc import Callable, Collection, Hashable, Iterator, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field, replace

from firstfault.compare import metrics
from firstfault.compare.backends.ggml.child import AFTER, BEFORE, END, Child, Tensor
from firstfault.compare.job import Job, smallest
from firstfault.observations.divergence import Difference, Measured, Operation, Proof

CPU = "CPU"
_FLOAT32_PRECISION = 10
_PRECISION_SLOTS = {"MUL_MAT": 0, "FLASH_ATTN_EXT": 3}  # Among a node's parameters.
_CURE = 3  # A change must divide the error by this.
_SEARCH_S, _SEARCH_RUNS = 60, 3  # The search for fewer nodes gets the longer of the two.

Start = Callable[[bool], Child]  # Starts the candidate, or with False the program on the CPU.


@dataclass
class Record:
    """What the first runs showed. A position counts the nodes that compute, through all graphs."""

    rows: list[Measured] = field(default_factory=list)
    graphs: list[int] = field(default_factory=list)  # Of each row.
    abnormal: list[int] = field(default_factory=list)
    widenable: list[int] = field(default_factory=list)
    # By the position of a graph's last node: the reference's result, and the candidate's.
    ends: dict[int, tuple[metrics.Array, metrics.Array]] = field(default_factory=dict)
    # By position and operand: tokens and random numbers, which every rerun is given.
    inputs: dict[tuple[int, int], bytes] = field(default_factory=dict)


def can_widen(node: Tensor) -> bool:
    return node.op in _PRECISION_SLOTS and not node.backend.startswith(CPU) and not _is_wide(node)


def _is_wide(node: Tensor) -> bool:
    return node.parameters[_PRECISION_SLOTS[node.op]] == _FLOAT32_PRECISION


def computing_stops(child: Child) -> Iterator[tuple[str, Tensor | None]]:
    return (stop for stop in child.stops() if stop[1] is None or not stop[1].is_view)


class Reruns:
    def __init__(self, start: Start, record: Record, job: Job) -> None:
        self._start, self._record, self._job = start, record, job
        self._count, self._longest_s = 0, 0.0

    def spread(self) -> Difference:
        """How far a second run of the candidate is from its first."""
        ends, _ = self._run((), widen=True)
        return self._worst(ends, side=1)

    def proof(self, before: Difference, limit: float) -> Proof:
        record = self._record
        kinds = {record.rows[n].operation.name for n in record.abnormal}
        if set(record.abnormal) <= set(record.widenable):
            # Those whose own error passed may still add up to too much.
            chosen = [n for n in record.widenable if record.rows[n].operation.name in kinds]
            if (proof := self._trial(chosen, before, widen=True)).cured:
                return self._fewest(chosen, proof, before, limit, widen=True)
        proof = self._trial(record.abnormal, before, widen=False)
        if not proof.cured:
            return proof
        return self._fewest(record.abnormal, proof, before, limit, widen=False)

    def _fewest(
        self, chosen: list[int], best: Proof, before: Difference, limit: float, *, widen: bool
    ) -> Proof:
        """By kind of node, by abnormal or not, by graph, and then node by node."""
        record, target = self._record, max(2 * best.after.error, limit)
        deadline = time.monotonic() + max(_SEARCH_S, _SEARCH_RUNS * self._longest_s)
        failed: list[set[int]] = []
        is_out_of_time = False

        def cures(groups: list[list[int]]) -> bool:
            nonlocal best, is_out_of_time
            positions = {n for group in groups for n in group}
            if any(positions <= known for known in failed):
                return False
            if time.monotonic() + self._longest_s > deadline:
                is_out_of_time = True
                return False
            proof = self._trial(positions, before, widen=widen)
            if proof.cured and proof.after.error <= target:
                best = proof
                return True
            failed.append(positions)
            return False

        keys: list[Callable[[int], Hashable]] = [
            lambda n: record.rows[n].operation.name,
            set(record.abnormal).__contains__,
            record.graphs.__getitem__,
            lambda n: n,
        ]
        for key in keys:
            groups: dict[Hashable, list[int]] = {}
            for position in chosen:
                groups.setdefault(key(position), []).append(position)
            harmless_first = sorted(groups.values(), key=self._largest_own_error)
            chosen = sorted(n for group in smallest(harmless_first, cures) for n in group)
        return replace(best, is_out_of_time=is_out_of_time)

    def _largest_own_error(self, positions: Sequence[int]) -> float:
        return max(own.error for n in positions if (own := self._record.rows[n].own))

    def _trial(self, chosen: Collection[int], before: Difference, *, widen: bool) -> Proof:
        ends, changed = self._run(set(chosen), widen=widen)
        after = self._worst(ends, side=0)
        return Proof(
            remedy="summed in float32" if widen else "on the CPU",
            suspects=tuple(changed),
            after=after,
            calls_changed=len(changed),
            cured=bool(changed) and after.error < before.error / _CURE,
        )

    def _worst(self, ends: dict[int, metrics.Array], side: int) -> Difference:
        known = self._record.ends
        found = (metrics.difference(known[n][side], array) for n, array in ends.items())
        never = Difference(problem="is never computed")
        return max(found, key=lambda difference: difference.error, default=never)

    def _run(
        self, chosen: Collection[int], *, widen: bool
    ) -> tuple[dict[int, metrics.Array], list[Operation]]:
        """Unless they are widened, a copy on the CPU computes the chosen nodes. It takes the
        candidate's operands, since the reference's would hide every fault before them too.
        """
        record, began = self._record, time.monotonic()
        ends: dict[int, metrics.Array] = {}
        changed: list[Operation] = []
        position, self._count = 0, self._count + 1
        with ExitStack() as stack:
            sides = [True] if widen else [True, False]
            children = [stack.enter_context(self._start(side)) for side in sides]
            candidate, cpu = children[0], children[-1]
            for stops in zip(*map(computing_stops, children), strict=False):
                (event, node), twin = stops[0], stops[-1][1]
                if event == END or node is None or twin is None:
                    continue
                if not _is_like(node, twin, record.rows[position].operation):
                    break
                if event == BEFORE:
                    self._job.progress(f"rerun {self._count}, node {position + 1:,}")
                    self._feed(position, children, [node, twin])
                    if position in chosen and widen:
                        candidate.widen(node)
                    elif position in chosen:
                        _copy_operands(candidate, node, cpu, twin)
                if event != AFTER:
                    continue
                if position in chosen and not widen:
                    candidate.write(node, cpu.read(twin))
                    is_changed = candidate.hash(node) == cpu.hash(twin)
                else:  # A graph that is used again keeps what was set in it.
                    is_changed = widen and position in record.widenable and _is_wide(node)
                changed += [record.rows[position].operation] * is_changed
                if position in record.ends:
                    ends[position] = candidate.array(node, raw := candidate.read(node))
                    if cpu is not candidate:  # So that it goes on as the candidate does.
                        cpu.write(twin, raw)
                if (position := position + 1) > max(record.ends):
                    break
        self._longest_s = max(self._longest_s, time.monotonic() - began)
        return ends, changed

    def _feed(self, position: int, children: Sequence[Child], nodes: Sequence[Tensor]) -> None:
        for child, node in zip(children, nodes, strict=False):
            for n, address in enumerate(node.sources):
                raw = self._record.inputs.get((position, n))
                if raw and (operand := child.describe(address)).size == len(raw):
                    child.write(operand, raw)


def _is_like(node: Tensor, twin: Tensor, first: Operation) -> bool:
    operations = node.operation(0), twin.operation(0), first
    return len({(operation.name, operation.shape) for operation in operations}) == 1


def _copy_operands(source: Child, node: Tensor, target: Child, twin: Tensor) -> None:
    for ours, theirs in zip(node.sources, twin.sources, strict=True):
        given, wanted = source.describe(ours), target.describe(theirs)
        if not wanted.is_weight and given.size == wanted.size:
            target.write(wanted, source.read(given))
