"""Runs of the candidate against the archive, with or without tensors of the reference put in."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field

from firstfault.compare.alignment.archive import Archive, Link
from firstfault.compare.alignment.program import Enough, Node, Program, Result
from firstfault.compare.metrics import Array
from firstfault.observations.divergence import Difference


@dataclass
class Pass:
    nodes: list[Node] = field(default_factory=list)
    links: dict[int, Link] = field(default_factory=dict)  # Of the nodes that agree.
    differences: dict[int, Difference] = field(default_factory=dict)
    matched: set[int] = field(default_factory=set)  # Of the reference.
    replaced: list[int] = field(default_factory=list)
    arrays: dict[int, Array] = field(default_factory=dict)
    result: Result | None = None


@dataclass(frozen=True)
class Runner:
    program: Program
    archive: Archive
    limit: float  # Two tensors agree if they differ by no more.
    progress: Callable[[str], None]

    def run(
        self,
        purpose: str,
        patches: Mapping[int, Link],
        *,
        known: Mapping[int, Link] | None = None,
        follow_reference: bool = False,
        keep: Iterable[int] = (),
        first: int = 0,
        until: Callable[[Pass, Node], bool] | None = None,
    ) -> Pass:
        """`known` are counterparts to measure against; otherwise each is looked up by value."""
        done, kept = Pass(), set(keep)

        def observe(node: Node, array: Array) -> Array | None:
            done.nodes.append(node)
            self.progress(f"{purpose}, operation {node.index + 1:,}")
            if node.index in kept:
                done.arrays[node.index] = array.copy()
            replacement = None
            if node.index >= first or node.index in patches:
                replacement = self._measure(done, node, array, patches, known, follow_reference)
            if until and until(done, node):
                raise Enough
            return replacement

        with suppress(Enough):
            done.result = self.program.run(observe)
        return done

    def _measure(
        self,
        done: Pass,
        node: Node,
        array: Array,
        patches: Mapping[int, Link],
        known: Mapping[int, Link] | None,
        follow_reference: bool,
    ) -> Array | None:
        index, archive = node.index, self.archive
        link = patches.get(index) or (known or {}).get(index)
        if link and archive.array(link.index).size == array.size:
            done.differences[index] = archive.difference(link, array)
            if index not in patches:
                return None
            done.links[index] = link
            done.matched.add(link.index)
            if done.differences[index].error <= self.limit:
                return None
            done.replaced.append(index)
            return archive.value(link, array.shape)
        if known is not None or (node.operation.is_stored and not node.is_input):
            return None
        links, found = archive.matches(array, self.limit)
        if found is None:
            return None
        done.links[index], done.differences[index] = links[0], found
        done.matched.update(link.index for link in links)
        is_followed = follow_reference and found.nmse and not node.is_view
        return archive.value(links[0], array.shape) if is_followed else None


def fed_by_input(nodes: Sequence[Node]) -> set[int]:
    found: set[int] = set()
    for node in nodes:
        if node.is_input or not found.isdisjoint(node.parents):
            found.add(node.index)
    return found


def siblings(nodes: Sequence[Node], index: int) -> list[int]:
    """This node, and those that do its job in the later layers."""
    seen: Counter[object] = Counter()
    keys = []
    for node in nodes:
        operation = node.operation
        path = (operation.node if operation.is_stored else operation.module) or ""
        place = (operation.name, operation.location, operation.shape)
        seen[path, place] += 1
        turn = seen[path, place] if path or operation.location else 0  # A bare graph has no layers.
        keys.append((re.sub(r"\d+", "*", path, count=1), place, turn))
    return [n for n in range(index, len(nodes)) if keys[n] == keys[index]]
