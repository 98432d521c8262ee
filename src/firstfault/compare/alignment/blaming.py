"""Turn a place where two programs part into a fault, with the tensors that show it."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path

from firstfault.compare import metrics
from firstfault.compare.alignment.ablation import ignored, surplus
from firstfault.compare.alignment.archive import Archive, Link
from firstfault.compare.alignment.locating import Parting
from firstfault.compare.alignment.passes import Pass, Runner
from firstfault.compare.alignment.program import Node, Program
from firstfault.compare.alignment.slice_evidence import slice_at
from firstfault.compare.metrics import Array
from firstfault.compare.saving import save_capsule
from firstfault.observations.divergence import Fault, Kind, Measured, Operation
from firstfault.rules.flow import astray
from firstfault.rules.words import LARGEST


def is_listed(node: Node) -> bool:
    return not (node.is_view or node.operation.is_stored)


def fault_at(
    parting: Parting,
    runner: Runner,
    base: Pass,
    rows: Mapping[int, Measured],
    out: Path | None,
    reference: Program | None = None,
) -> Fault:
    """With `reference`, both sides are run again to find a step that only one of them has.

    The fault's `position` is the index of its node.
    """
    nodes, archive = base.nodes, runner.archive
    source, source_link = parting.source or (parting.node, parting.counterpart)
    is_weight = nodes[source].operation.is_stored and not nodes[source].is_input
    stored = nodes[source].operation if is_weight and not source_link.window else None
    steps, their_steps = parting.steps, parting.reference_steps
    if parting.source and is_listed(nodes[source]):
        steps = astray(nodes, [source], base.links.__contains__)
        their_steps = astray(archive.nodes, [source_link.index], base.matched.__contains__)
    computing = [n for n in steps if is_listed(nodes[n])]
    wanted = [source, parting.node, *computing]
    arrays = runner.run(
        "saving the operation",
        {},
        known={},
        keep=[*wanted, *(p for n in wanted for p in nodes[n].parents)],
        until=lambda _, node: node.index >= parting.node,
    ).arrays

    readers = (n for n in computing if _reads(nodes, n, source))
    overflows = (n for n in computing if _is_infinite_in_float16(nodes[n], arrays[n]))
    overflow = None if stored else next(overflows, None)
    blamed = next(readers, parting.node) if stored else source if overflow is None else overflow
    link = {parting.node: parting.counterpart, source: source_link}.get(blamed)
    fault = Fault(
        kind=Kind.OPERATION if overflow is None else Kind.OVERFLOW,
        blamed=rows[blamed],
        position=blamed,
        symptom=rows[parting.node] if blamed != parting.node else None,
        candidate_steps=_operations(nodes, steps),
        reference_steps=_operations(archive.nodes, their_steps),
        missing=_operations(archive.nodes, parting.missing),
    )
    if link:
        fault = replace(fault, counterpart=archive.nodes[link.index].operation)
        fault = _with_result(fault, *archive.paired(link, arrays[blamed]), runner.limit)
        if runner.by_slices:
            fault = replace(fault, sliced=slice_at(blamed, link, arrays, runner, base))
        is_open = fault.kind is Kind.OPERATION and not (
            stored or fault.missing or (fault.sliced and fault.sliced.is_explained)
        )
        if reference and is_open and blamed in steps:
            both = (reference, their_steps), (runner.program, steps)
            fault = _with_surplus(fault, runner, nodes, link, arrays[blamed], *both)
    if stored and (skipped := _skipped(archive, source_link, arrays[source], runner.limit)):
        fault = replace(fault, missing=skipped, tensor=stored.node)
    elif stored and arrays[source].size > 1:  # A scalar reads better as the operation's constant.
        right, actual = archive.value(source_link, arrays[source].shape), arrays[source]
        fault = replace(
            fault,
            kind=Kind.WEIGHT,
            tensor=stored.node,
            tensor_difference=metrics.difference(right, actual),
            is_transposed=metrics.is_transposed(right, actual),
        )
    if out is None:
        return fault
    # The capsule ends at a tensor that the reference has too.
    last, link = (blamed, link) if link else (parting.node, parting.counterpart)
    results = archive.put_in(replace(link, clears=False), arrays[last]), arrays[last]
    since = astray(nodes, [last], lambda n: n != last and n in base.links)
    try:
        excerpt = runner.program.excerpt(since)
    except Exception:  # The finding matters more, and the tensors can still be kept.
        excerpt = None
    operands = [arrays[p] for p in nodes[last].parents]
    return replace(fault, capsule=save_capsule(out, results, excerpt, operands))


def _skipped(archive: Archive, link: Link, weight: Array, limit: float) -> tuple[Operation, ...]:
    """The steps, such as `1 + w`, by which the reference makes `link` from this very weight."""
    nodes = archive.nodes
    steps = astray(nodes, [link.index], lambda _: False)
    if any(nodes[n].is_input for n in steps):
        return ()
    stored = (archive.array(n) for n in steps if nodes[n].operation.is_stored)
    is_shared = any(
        other.shape == weight.shape and metrics.difference(other, weight).error <= limit
        for other in stored
    )
    return _operations(nodes, steps) if is_shared else ()


def _with_surplus(
    fault: Fault,
    runner: Runner,
    nodes: Sequence[Node],
    link: Link,
    got: Array,
    theirs: tuple[Program, Sequence[int]],
    ours: tuple[Program, Sequence[int]],
) -> Fault:
    archive = runner.archive

    def agrees(array: Array, whole: Array | None = None) -> bool:
        runner.progress("leaving steps out")
        return metrics.difference(*archive.paired(link, array, whole)).error <= runner.limit

    if lacked := surplus(theirs[0], archive.nodes, theirs[1], lambda whole: agrees(got, whole)):
        return replace(fault, lacked=_operations(archive.nodes, lacked))
    unused = ignored(theirs[0], archive.nodes, theirs[1], lambda whole: agrees(got, whole))
    if unused is not None:
        readers = [n for n in theirs[1] if _reads(archive.nodes, n, unused)]
        name = archive.nodes[unused].operation.node
        return replace(fault, lacked=_operations(archive.nodes, readers), tensor=name)
    return replace(fault, extra=_operations(nodes, surplus(ours[0], nodes, ours[1], agrees)))


def _with_result(fault: Fault, expected: Array, got: Array, limit: float) -> Fault:
    row, peak = fault.blamed, metrics.peak(expected)
    assert row
    return replace(
        fault,
        kind=fault.kind if peak <= LARGEST.get(row.operation.dtype, peak) else Kind.OVERFLOW,
        blamed=row if row.own else replace(row, own=metrics.difference(expected, got)),
        peak=peak,
        scale=metrics.scale_between(expected, got, limit),
    )


def _reads(nodes: Sequence[Node], index: int, source: int) -> bool:
    parents = nodes[index].parents
    return source in parents or any(nodes[p].is_view and _reads(nodes, p, source) for p in parents)


def _is_infinite_in_float16(node: Node, array: Array) -> bool:
    """Minus infinity may be a mask."""
    return node.operation.dtype == "float16" and bool((array == float("inf")).any())


def _operations(nodes: Sequence[Node], indices: Sequence[int]) -> tuple[Operation, ...]:
    return tuple(nodes[index].operation for index in indices if is_listed(nodes[index]))
