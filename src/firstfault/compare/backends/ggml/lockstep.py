"""One ggml program on two backends, node by node.

Three copies run in step: the reference on the CPU, the candidate, and a second candidate whose
every result is replaced with the reference's, so that its errors are each node's own. Only one
node's tensors are held at a time.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from pathlib import Path

from firstfault.compare import metrics
from firstfault.compare.backends.ggml import library
from firstfault.compare.backends.ggml.child import BEFORE, END, Child, Tensor
from firstfault.compare.backends.ggml.curing import CPU, Record, Reruns, can_widen, computing_stops
from firstfault.compare.backends.ggml.excerpt import excerpt_of
from firstfault.compare.job import Job
from firstfault.compare.outputs_only import above_noise
from firstfault.compare.saving import save_capsule
from firstfault.errors import UsageError
from firstfault.observations.divergence import (
    Comparison,
    Fault,
    Kind,
    Measured,
    Operation,
    OutputChange,
    Variation,
)

_GRAPHS = 16  # For whisper.cpp: three for the encoder, and then one for each token.
# The CPU itself computes these through float16, whatever the types of their tensors.
_THROUGH_FLOAT16 = ("MUL_MAT", "FLASH_ATTN", "GELU", "GEGLU", "CONV")
_CHECKED = frozenset(
    ["operation", "nonfinite", "overwrite", "output", "placement", "nondeterministic"]
)


class Lockstep:
    def __init__(self, command: Sequence[str], shim: Path, device: str | None, job: Job) -> None:
        self._command, self._shim, self._device, self._job = command, shim, device, job
        self._record, self._graph = Record(), 0
        self._reason = "the two runs go on for different lengths"  # Why later graphs are left out.
        self._strays: list[Operation] = []
        self._overwrite: Fault | None = None
        self._variation: Variation | None = None
        self._capsule: str | None = None

    def comparison(self) -> Comparison:
        record, tolerance = self._record, self._job.tolerance
        with ExitStack() as stack:
            children = [stack.enter_context(self._start(side)) for side in (False, True, True)]
            self._measure(*children)
            self._check_placement(record.rows, children[1].devices)
            self._job.progress("letting both runs finish")
            texts = children[0].finish(), children[1].finish()
        ends = {record.graphs[n]: metrics.difference(*pair) for n, pair in record.ends.items()}
        worst = max(ends, key=lambda graph: ends[graph].error)
        before, variation = ends[worst], self._variation
        is_steady = variation is None and (texts[0] == texts[1] or texts[0] == self._text_again())
        has_text = any(texts) and is_steady
        output = OutputChange(
            name=f"graph {worst}", difference=before, transcripts=texts if has_text else None
        )
        floor = max(row.floor for row in record.rows)
        limit = metrics.own_limit(floor) if tolerance is None else tolerance
        reruns = Reruns(self._start, record, self._job)
        if before.error > limit and limit < (spread := reruns.spread()).error < math.inf:
            variation = Variation(side="candidate", difference=spread, is_program=True)
            limit = above_noise(limit, variation)
        faults = [self._overwrite] if self._overwrite else []
        if record.abnormal and before.error > limit:
            row = record.rows[record.abnormal[0]]
            fault = Fault(
                kind=Kind.OPERATION if row.own and row.own.is_finite else Kind.NONFINITE,
                blamed=row,
                position=record.abnormal[0],
                count=len(record.abnormal),
                proof=reruns.proof(before, limit),
                capsule=self._capsule,
            )
            faults.append(fault)
        elif before.error > limit and (tolerance is not None or not before.is_finite):
            faults.append(Fault(kind=Kind.OUTPUT))
        total, gaps = children[0].graphs, []
        if total > self._graph:
            gaps.append(f"the last {total - self._graph:,} of {total:,} graphs ({self._reason})")
        if any(texts) and not is_steady:
            gaps.append("what the program prints, which changes from run to run")
        return Comparison(
            output=output,
            limit=limit,
            operations=tuple(record.rows),
            faults=tuple(faults),
            variation=variation,
            strays=tuple(self._strays),
            versions={"ggml": children[0].library.version},
            gaps=tuple(gaps),
            checked=_CHECKED,
        )

    def _start(self, is_candidate: bool) -> Child:
        return Child(self._command, self._shim, self._device if is_candidate else CPU)

    def _text_again(self) -> str:
        """A program may print its timings."""
        with self._start(False) as reference:
            return reference.finish()

    def _stops(self, children: Sequence[Child]) -> Iterator[tuple[str, list[Tensor]]]:
        """The node in each copy, for as long as all compute the same graph on the same tokens."""
        for stops in zip(*map(computing_stops, children), strict=False):
            event, nodes = stops[0][0], [tensor for _, tensor in stops if tensor]
            if len({(e, t and (t.op, t.shape, t.strides, t.type)) for e, t in stops}) > 1:
                self._reason = "the two runs build different graphs from there on"
                return
            if event == BEFORE and not self._share_inputs(children, nodes):
                self._reason = "the two runs have different tokens from there on"
                return
            yield event, nodes
            self._graph += event == END
            if self._graph == (self._job.graphs or _GRAPHS):
                self._reason = "--graphs takes more"
                return

    def _share_inputs(self, children: Sequence[Child], nodes: Sequence[Tensor]) -> bool:
        """False if the candidate has come to other tokens by its own error.

        The guided copy has had the reference's results, so only chance gives it other inputs.
        """
        reference = children[0]
        for n, addresses in enumerate(zip(*(node.sources for node in nodes), strict=True)):
            first = reference.describe(addresses[0])
            if first.op != "NONE" or not (first.is_input or (nodes[0].op, n) == ("GET_ROWS", 1)):
                continue
            given = [child.describe(a) for child, a in zip(children, addresses, strict=True)]
            if len({tensor.size for tensor in given}) > 1:
                return False
            raw, theirs, guided = (c.read(t) for c, t in zip(children, given, strict=True))
            arrays = reference.array(first, raw), reference.array(first, guided)
            if raw != guided and not self._variation and (d := metrics.difference(*arrays)).error:
                name = f"the input `{first.name}` of graph {self._graph}"
                self._variation = Variation(
                    side="program", difference=d, given=name, is_program=True
                )
            is_tokens = not metrics.is_float(arrays[0])
            if is_tokens and raw != theirs and not self._variation:
                return False
            if is_tokens or raw != guided:
                self._record.inputs[len(self._record.rows), n] = raw
                for child, tensor in zip(children[1:], given[1:], strict=True):
                    child.write(tensor, raw)
        return True

    def _measure(self, reference: Child, candidate: Child, guided: Child) -> None:
        record, tolerance = self._record, self._job.tolerance
        operands: list[Tensor] = []
        hashes: dict[Tensor, bytes] = {}
        reused: dict[Tensor, bytes] = {}
        last = None
        for event, nodes in self._stops([reference, candidate, guided]):
            position = len(record.rows)
            if event == END:
                record.ends |= {position - 1: last} if last else {}
                continue
            ours, theirs, alone = nodes
            is_wanted = self._job.out and not record.abnormal
            if event == BEFORE:
                if not position:
                    self._check_device(candidate.devices)
                self._job.progress(f"graph {self._graph}, node {position + 1:,}: {ours.op}")
                operands = list(map(guided.describe, alone.sources))
                apart = [t for t in operands if not t.overlaps(alone)]
                hashes = {t: guided.hash(t) for t in apart if not t.is_weight}
                # A node may reuse its operand's memory, so that one cannot be read afterwards.
                reused = {t: guided.read(t) for t in operands if is_wanted and t not in apart}
                continue
            raw = reference.read(ours)
            expected, got = reference.array(ours, raw), guided.array(alone)
            own, last = metrics.difference(expected, got), (expected, candidate.array(theirs))
            operation = theirs.operation(self._graph)
            row = Measured(operation, own, metrics.difference(*last), _floor(alone, operands))
            changed = next((t for t, known in hashes.items() if guided.hash(t) != known), None)
            if changed and not self._overwrite:
                self._overwrite = Fault(
                    kind=Kind.OVERWRITE, blamed=row, position=position, tensor=f"`{changed.name}`"
                )
            if not ours.backend.startswith(CPU):
                self._strays.append(ours.operation(self._graph))
            if own.error > (metrics.own_limit(row.floor) if tolerance is None else tolerance):
                if is_wanted:
                    given = [(t, reused.get(t) or guided.read(t)) for t in operands]
                    self._capsule = save_capsule(
                        self._job.out,
                        (expected, got),
                        excerpt_of(guided, alone, given),
                        (guided.array(*pair) for pair in given),
                    )
                record.abnormal.append(position)
            record.widenable += [position] * can_widen(theirs)
            record.rows.append(row)
            record.graphs.append(self._graph)
            if own.error:
                guided.write(alone, raw)
        if not record.ends:
            raise UsageError(f"no whole graph could be compared: {self._reason}")

    def _check_device(self, devices: Sequence[str]) -> None:
        wanted = (self._device or "").lower()
        if not any(device.lower().startswith(wanted) for device in devices):
            raise UsageError(
                f"this ggml has no backend {self._device}; it has {', '.join(devices)}. "
                "Use a build of ggml that has it"
            )

    def _check_placement(self, rows: Sequence[Measured], devices: Sequence[str]) -> None:
        wanted = (self._device or "").lower()
        if not any(row.operation.ran_on.lower().startswith(wanted) for row in rows):
            raise UsageError(
                f"no node ran on {self._device}, though it is among {', '.join(devices)}; "
                "does an option of the command switch it off?"
            )


def _floor(node: Tensor, operands: Sequence[Tensor]) -> float:
    floor = max(library.roundoff(tensor.type_name) for tensor in (node, *operands))
    return max(floor, metrics.HALF) if node.op.startswith(_THROUGH_FLOAT16) else floor
