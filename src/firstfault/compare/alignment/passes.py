"""Runs of the candidate against the archive, with or without tensors of the reference put in."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace

from firstfault.compare.alignment import windows
from firstfault.compare.alignment.archive import Archive, Link
from firstfault.compare.alignment.program import Enough, Node, Observer, Program, Result
from firstfault.compare.alignment.windows import Window
from firstfault.compare.metrics import Array, is_float
from firstfault.observations.divergence import Difference

_MOST_PADDING = 64
_MOST_CHECKED = 4  # In full, of the slices whose sample agrees.


@dataclass
class Pass:
    nodes: list[Node] = field(default_factory=list)
    links: dict[int, Link] = field(default_factory=dict)  # Of the nodes that agree.
    alike: dict[int, list[Link]] = field(default_factory=dict)  # With all that they agree with.
    differences: dict[int, Difference] = field(default_factory=dict)
    matched: set[int] = field(default_factory=set)  # Of the reference.
    replaced: list[int] = field(default_factory=list)
    arrays: dict[int, Array] = field(default_factory=dict)
    result: Result | None = None
    fed: set[int] = field(default_factory=set)  # The nodes that depend on an input.
    places: dict[int, list[Window]] = field(default_factory=dict)  # In which each one's data lies.
    paddings: list[int] = field(default_factory=list)  # Before the tokens of a prompt.
    reached: dict[int, Window] = field(default_factory=dict)  # The last slice of each tensor.


@dataclass(frozen=True)
class Runner:
    program: Program
    archive: Archive
    limit: float  # Two tensors agree if they differ by no more.
    progress: Callable[[str], None]
    by_slices: bool = False  # Whether a tensor also agrees with one that it holds or lies in.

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
            if node.is_input or not done.fed.isdisjoint(node.parents):
                done.fed.add(node.index)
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
        if link and archive.fits(link, array):
            done.differences[index] = archive.difference(link, array)
            if index not in patches:
                return None
            done.links[index], done.alike[index] = link, [link]
            while earlier := done.alike[index][-1].earlier:
                done.alike[index].append(earlier)
            done.matched.update(other.index for other in done.alike[index])
            if done.differences[index].error <= self.limit and not link.clears:
                return None
            done.replaced.append(index)
            return archive.put_in(link, array)
        if known is not None or (node.operation.is_stored and not node.is_input):
            return None
        links, found = archive.matches(array, self.limit)
        # What no input feeds, such as a table of positions, agrees in some slice right or wrong.
        if found is None and self.by_slices and index in done.fed:
            links, found = self._slices(done, node, array)
        if found is None:
            return None
        done.links[index], done.alike[index], done.differences[index] = links[0], links, found
        done.matched.update(link.index for link in links)
        is_followed = follow_reference and found.nmse and not node.is_view
        return archive.put_in(links[0], array) if is_followed else None

    def _slices(self, done: Pass, node: Node, array: Array) -> tuple[list[Link], Difference | None]:
        def is_next(link: Link) -> bool:
            """A token that occurs twice lies in two slices, of which decoding has got to one."""
            last = done.reached.get(link.index)
            return last is not None and windows.following(last, array.shape) == link.window

        # A result that equals another token's is wrong. Integers may name the next token.
        places = [w for p in node.parents for w in done.places.get(p, ())]
        done.places[node.index] = list(dict.fromkeys(places)) if is_float(array) else []
        frame = windows.frame_of(done.places[node.index])
        links = self.archive.slices(array, self.limit)
        if not links and is_float(array):
            links = self.archive.overlaps(array, self.limit, done.paddings)
        elif not links and array.ndim == 2 and array.dtype.kind == "i" and not done.paddings:
            links = self.archive.overlaps(array, self.limit, range(1, _MOST_PADDING))
            done.paddings = [link.window.shifts[1] for link in links[:1] if link.window]
        links = [link for link in links if windows.fits(link.window, frame)]
        # So is one that equals its operand, as after a rotation by 0, if the reference's does not.
        is_new = not node.is_view or done.links.keys().isdisjoint(node.parents)
        if is_new and (expression := node.operation.expression) in self.archive.written:
            links = [
                k for k in links if self.archive.nodes[k.index].operation.expression == expression
            ]
        following = [link for link in links if is_next(link)]
        settled = {link.index for link in following}
        links = [*following, *(link for link in links if link.index not in settled)]
        for n, link in enumerate(links[:_MOST_CHECKED]):
            if (found := self.archive.difference(link, array)).error <= self.limit:
                done.reached |= {k.index: k.window for k in reversed(links[n:]) if k.window}
                done.places[node.index] = [
                    k.window for k in links[n:] if k.window and is_float(array)
                ]
                return links[n:], found
        return [], None


@dataclass(frozen=True)
class _Mended:
    runner: Runner
    patches: Mapping[int, Link]

    def run(self, observer: Observer) -> Result:
        def observe(node: Node, array: Array) -> Array | None:
            link = self.patches.get(node.index)
            mended = self.runner.archive.put_in(link, array) if link else None
            replacement = observer(node, array if mended is None else mended)
            return mended if replacement is None else replacement

        return self.runner.program.run(observe)

    def excerpt(self, indices: Sequence[int]) -> None:
        """It would hold the reference's tensors."""


def with_patches(runner: Runner, patches: Mapping[int, Link]) -> Runner:
    """For the candidate as it would be without the faults that were found so far."""
    return replace(runner, program=_Mended(runner, dict(patches)))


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
