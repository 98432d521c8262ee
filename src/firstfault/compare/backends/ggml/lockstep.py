"""One ggml program on two backends, node by node.

Three copies run in step: the reference on the CPU, the candidate, and a second candidate whose
every result is replaced with the reference's, so that its errors are each node's own. Only one
node's tensors are held at a time.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field, replace
from pathlib import Path

from firstfault.compare import metrics
from firstfault.compare.backends.ggml import library
from firstfault.compare.backends.ggml.child import AFTER, BEFORE, END, Child, Tensor
from firstfault.compare.job import Job
from firstfault.compare.saving import save_operation
from firstfault.errors import UsageError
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

CPU = "CPU"
_GRAPHS = 4  # For whisper.cpp: convolution, encoder, cross-attention and the first tokens.
_FLOAT32_PRECISION = 10
_PRECISION_SLOTS = {"MUL_MAT": 0, "FLASH_ATTN_EXT": 3}  # Among a node's parameters.
# The CPU itself computes these through float16, whatever the types of their tensors.
_THROUGH_FLOAT16 = ("MUL_MAT", "FLASH_ATTN", "GELU", "GEGLU", "CONV")
_CHECKED = frozenset(["operation", "nonfinite", "overwrite", "output", "placement"])

Stop = tuple[int, str, list[Tensor]]  # The graph, the event, and the node in each copy.


@dataclass
class _Findings:
    rows: list[Measured] = field(default_factory=list)
    abnormal: list[int] = field(default_factory=list)
    strays: list[Operation] = field(default_factory=list)
    overwrite: Fault | None = None
    saved: str | None = None


class Lockstep:
    def __init__(self, command: Sequence[str], shim: Path, device: str | None, job: Job) -> None:
        self._command, self._shim, self._device, self._job = command, shim, device, job
        self._gaps: list[str] = []

    def comparison(self) -> Comparison:
        with ExitStack() as stack:
            devices = (CPU, self._device, self._device)
            children = [stack.enter_context(Child(self._command, self._shim, d)) for d in devices]
            found, ends = self._measured(*children)
            self._check_placement(found.rows, children[1].devices)
            self._job.progress("letting both runs finish")
            texts = children[0].finish(), children[1].finish()
            versions = {"ggml": children[0].library.version}
        name = max(ends, key=lambda end: ends[end].error)
        output = OutputChange(
            name=name, difference=ends[name], transcripts=texts if any(texts) else None
        )
        floor, tolerance = max(row.floor for row in found.rows), self._job.tolerance
        limit = metrics.own_limit(floor) if tolerance is None else tolerance
        gaps, faults = tuple(self._gaps), [found.overwrite] if found.overwrite else []
        if found.abnormal and output.difference.error > limit:
            faults.append(self._fault(found, output.difference))
        elif output.difference.error > limit and (
            tolerance is not None or not output.difference.is_finite
        ):
            faults.append(Fault(kind=Kind.OUTPUT))
        return Comparison(
            output=output,
            limit=limit,
            operations=tuple(found.rows),
            faults=tuple(faults),
            strays=tuple(found.strays),
            versions=versions,
            gaps=gaps,
            checked=_CHECKED,
        )

    def _stops(self, children: Sequence[Child]) -> Iterator[Stop]:
        """For as long as all copies compute the same graph on the same tokens."""
        graph = 0
        for stops in zip(*(child.stops() for child in children), strict=False):
            event, nodes = stops[0][0], [tensor for _, tensor in stops if tensor]
            if len({(e, t and (t.op, t.shape, t.strides, t.type)) for e, t in stops}) > 1:
                self._gaps.append(f"from graph {graph} on, the two backends run different graphs")
                return
            if event == BEFORE and len(set(map(_token_hashes, children, nodes))) > 1:
                self._gaps.append(f"from graph {graph} on, the two runs have different tokens")
                return
            if event == END or not nodes[0].is_view:
                yield graph, event, nodes
            if (graph := graph + (event == END)) == _GRAPHS:
                self._gaps.append(f"any graph after the first {_GRAPHS}")
                return

    def _measured(
        self, reference: Child, candidate: Child, guided: Child
    ) -> tuple[_Findings, dict[str, Difference]]:
        found = _Findings()
        ends: dict[str, Difference] = {}
        operands: list[Tensor] = []
        hashes: dict[Tensor, bytes] = {}
        inputs: dict[str, metrics.Array] = {}
        for graph, event, nodes in self._stops([reference, candidate, guided]):
            if event == END:
                last = found.rows[-1] if found.rows else None
                ends |= {f"graph {graph}": last.inherited} if last and last.inherited else {}
                continue
            ours, theirs, alone = nodes
            if not found.rows:
                self._check_device(candidate.devices)
            if event == BEFORE:
                self._job.progress(f"graph {graph}, node {len(found.rows) + 1:,}: {ours.op}")
                operands = list(map(guided.describe, alone.sources))
                apart = [t for t in operands if not t.overlaps(alone)]
                hashes = {t: guided.hash(t) for t in apart if t.op != "NONE" or t.is_input}
                # A node may reuse its operand's memory, so that one cannot be read afterwards.
                is_wanted = self._job.out and not found.abnormal
                reused = [(n, t) for n, t in enumerate(operands) if is_wanted and t not in apart]
                inputs = {f"input.{n}": guided.array(t) for n, t in reused}
                continue
            raw = reference.read(ours)
            expected, got = reference.array(ours, raw), guided.array(alone)
            own = metrics.difference(expected, got)
            inherited = metrics.difference(expected, candidate.array(theirs))
            row = Measured(theirs.operation(graph), own, inherited, _floor(alone, operands))
            changed = next((t for t, known in hashes.items() if guided.hash(t) != known), None)
            if changed and not found.overwrite:
                name, position = f"`{changed.name}`", len(found.rows)
                found.overwrite = Fault(
                    kind=Kind.OVERWRITE, blamed=row, position=position, tensor=name
                )
            if not ours.backend.startswith(CPU):
                found.strays.append(ours.operation(graph))
            tolerance = self._job.tolerance
            if own.error > (metrics.own_limit(row.floor) if tolerance is None else tolerance):
                if self._job.out and not found.abnormal:
                    rest = {
                        f"input.{n}": t
                        for n, t in enumerate(operands)
                        if f"input.{n}" not in inputs
                    }
                    inputs |= {name: guided.array(t) for name, t in rest.items()}
                    tensors = {**inputs, "reference": expected, "candidate": got}
                    found.saved = save_operation(self._job.out, row.operation, tensors)
                found.abnormal.append(len(found.rows))
            found.rows.append(row)
            if own.error:
                guided.write(alone, raw)
        if not ends:
            raise UsageError(f"no whole graph could be compared: {'; '.join(self._gaps)}")
        return found, ends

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

    def _fault(self, found: _Findings, before: Difference) -> Fault:
        row = found.rows[found.abnormal[0]]
        assert row.own
        fault = Fault(
            kind=Kind.OPERATION if row.own.is_finite else Kind.NONFINITE,
            blamed=row,
            position=found.abnormal[0],
            count=len(found.abnormal),
            saved=found.saved,
        )
        names = {found.rows[n].operation.name for n in found.abnormal}
        if names <= _PRECISION_SLOTS.keys():
            proof = self._proof(found, before, names)
            if proof.cured:
                return replace(fault, proof=proof)
        return replace(fault, proof=self._proof(found, before, set()))

    def _proof(self, found: _Findings, before: Difference, widened: set[str]) -> Proof:
        """Nodes of the `widened` kinds sum in float32. With none, suspects get the CPU's result."""
        suspects, position = [], 0
        last, after = Difference(), Difference()
        with (
            Child(self._command, self._shim, CPU) as reference,
            Child(self._command, self._shim, self._device) as candidate,
        ):
            for graph, event, nodes in self._stops([reference, candidate]):
                if event == END:
                    after = max(after, last, key=lambda difference: difference.error)
                    continue
                ours, theirs = nodes
                is_widened = theirs.op in widened and not theirs.backend.startswith(CPU)
                if event == BEFORE and is_widened:
                    candidate.widen(theirs)
                if event != AFTER:
                    continue
                self._job.progress(f"proving it: graph {graph}, node {position + 1:,}")
                raw = reference.read(ours)
                is_replaced = not widened and position in found.abnormal
                if is_replaced:
                    candidate.write(theirs, raw)
                last = metrics.difference(reference.array(ours, raw), candidate.array(theirs))
                is_set = (
                    is_widened
                    and theirs.parameters[_PRECISION_SLOTS[theirs.op]] == _FLOAT32_PRECISION
                )
                if is_set or (is_replaced and not last.error):
                    suspects.append(theirs.operation(graph))
                position += 1
        return Proof(
            remedy="summed in float32" if widened else "taken from the reference",
            suspects=tuple(suspects),
            after=after,
            calls_changed=len(suspects),
            cured=bool(suspects) and after.error < before.error / 3,
        )


def _token_hashes(child: Child, node: Tensor) -> tuple[bytes, ...]:
    if node.op != "GET_ROWS":
        return ()
    indices = child.describe(node.sources[1])
    return (child.hash(indices),) if indices.op == "NONE" else ()


def _floor(node: Tensor, operands: Sequence[Tensor]) -> float:
    floor = max(library.roundoff(tensor.type_name) for tensor in (node, *operands))
    return max(floor, metrics.HALF) if node.op.startswith(_THROUGH_FLOAT16) else floor
