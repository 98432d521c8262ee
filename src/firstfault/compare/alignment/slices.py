"""Find the first operation that breaks the pairing of a tensor with a slice of another."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import islice

from firstfault.compare import metrics
from firstfault.compare.alignment import windows
from firstfault.compare.alignment.archive import Archive, Link
from firstfault.compare.alignment.locating import Locator, Parting, computed
from firstfault.compare.alignment.passes import Pass, fed_by_input
from firstfault.compare.alignment.program import Node
from firstfault.compare.alignment.slice_evidence import leak
from firstfault.rules.flow import astray

_FIRST = 6  # The nodes after the last agreement by which the kind of comparison is told.
_MOST_NODES = 32
_MOST_RELATIVES = 64  # To search among, before or after a node.
_MOST_TRIALS = 120
_TRIALS_PER_NODE = 4
_MOST_SOURCES = 10  # To try, at each step back.
_LOOK_AHEAD = 120


def has_other_shapes(base: Pass, archive: Archive) -> bool:
    """Whether the candidate's tensors are of shapes that the reference does not have."""

    def sizes(node: Node) -> tuple[int, ...]:
        return tuple(sorted(n for n in node.operation.shape if n != 1))

    def share(indices: Sequence[int]) -> float:
        nodes = [base.nodes[n] for n in computed(base.nodes, indices)]
        return sum(sizes(node) not in known for node in nodes) / max(1, len(nodes))

    assert base.result
    known = set(map(sizes, archive.nodes))
    lost = computed(base.nodes, astray(base.nodes, base.result.ends, base.links.__contains__))
    return share(lost[:_FIRST]) >= 1 / 2 or share(range(len(base.nodes))) > 1 / 3


class SliceLocator(Locator):
    """A tensor may agree in the wrong slice, as positions do that count the padding. So this goes
    by the slices in which the data lies, and steps back through operands that seem to agree.
    """

    _trials = 0

    def parting(self) -> Parting | None:
        base, theirs = self._base, self._archive.nodes
        assert base.result
        lost = set(astray(base.nodes, base.result.ends, base.links.__contains__))
        missing = computed(theirs, astray(theirs, self._reference.ends, base.matched.__contains__))
        # A batch agrees in one sample, and may still be wrong in another.
        wanted = {theirs[n].operation.expression for n in missing}
        halves = {
            n
            for n, links in base.alike.items()
            if base.nodes[n].operation.expression in wanted
            and all(link.window and link.window.has_rest for link in links)
        }
        options = (
            (index, links)
            for index in computed(base.nodes, sorted(lost | halves))
            if (links := self._counterparts(index, None if index in lost else set(missing)))
        )
        for index, links in islice(options, _MOST_NODES):
            for link in links[:_TRIALS_PER_NODE]:
                if self._trials > _MOST_TRIALS:
                    return None
                if found := self._parting_at(index, link):
                    return found
        return None

    def _parting_at(self, index: int, link: Link) -> Parting | None:
        return self._mended(index, link, self._source(index, link))

    def _mended(self, index: int, link: Link, source: tuple[int, Link] | None) -> Parting | None:
        base = self._base
        patches = [source or (index, link)]
        if source is None and link.window and link.window.has_rest:
            patches.append((index, replace(link, clears=True)))  # As a mask leaves it.
        for patch in patches:
            if self._mends(dict([patch]), index, link):
                steps = astray(base.nodes, [index], lambda n: n != index and n in base.links)
                their_steps = astray(
                    self._archive.nodes, [link.index], self._frontier_of(index).__contains__
                )
                counterpart = link if source else patch[1]
                return Parting(index, counterpart, steps, their_steps[-_MOST_RELATIVES:], source)
        return None

    def _frontier(self, index: int) -> list[Link]:
        """Of the nearest tensors before this one that hold data and agree; the latest first."""
        base, fed = self._base, fed_by_input(self._base.nodes)
        before = astray(base.nodes, [index], lambda n: n != index and n in base.links)
        parents = {p for n in before for p in base.nodes[n].parents if p in base.links and p in fed}
        # Ids and masks are read all along, and so say little about the place.
        floats = {p for p in parents if "float" in base.nodes[p].operation.dtype}
        ordered = sorted(floats or parents, reverse=True)
        return [link for parent in ordered for link in base.alike[parent]]

    def _frontier_of(self, index: int) -> set[int]:
        return {link.index for link in self._frontier(index)}

    def _counterparts(self, index: int, among: set[int] | None) -> list[Link]:
        base, archive, node = self._base, self._archive, self._base.nodes[index]
        frontier, theirs = self._frontier(index), archive.nodes
        starts = {link.index for link in frontier} or {n.index for n in theirs if n.is_input}
        others = computed(theirs, _descendants(theirs, starts))
        same = [n for n in others if theirs[n].operation.expression == node.operation.expression]
        if among is not None:
            near = (n for n in same if n in among)
            same = others = [n for n in near if not starts.isdisjoint(_operands_of(theirs, n))]
        taken = {link.window for link in base.alike.get(index, ())}
        links: list[Link] = []
        for other in (same or others)[:_MOST_RELATIVES]:
            before = set(_ancestors(theirs, other, starts.__contains__))
            frame = windows.frame_of(k.window for k in frontier if k.window and k.index in before)
            fitting = archive.within(frame, other, node.operation.shape)
            links += [link for link in fitting if link.window not in taken]
            if same and links:  # A later call of the same line has other operands.
                break
        if len(links) < 2 or same:
            return links
        array = self._arrays([index])[index]
        links = [k for k in links if metrics.is_float(archive.array(k.index)) == _is_float(node)]
        errors = {link: min(archive.difference(link, array).error, 1.0) for link in links}
        named = [k for k in links if theirs[k.index].operation.name == node.operation.name]
        nearest = sorted(links, key=errors.__getitem__)
        return list(dict.fromkeys([*named[:1], *nearest[:1], *links[:1], *nearest]))

    def _source(self, index: int, link: Link) -> tuple[int, Link] | None:
        """The earliest tensor that is enough to put right."""
        source, step = None, (index, link)
        while options := list(islice(self._earlier(*step, link), _MOST_SOURCES)):
            for option in options:
                self._trials += 1
                if self._restores(*option, index, link):
                    source = step = option
                    break
            else:
                break
        return source

    def _earlier(self, index: int, link: Link, goal: Link) -> Iterator[tuple[int, Link]]:
        base, archive, theirs = self._base, self._archive, self._archive.nodes
        around = windows.frame_of(k.window for k in self._frontier(index) if k.window)
        frame = {**around, **windows.frame_of(filter(None, [link.window, goal.window]))}
        fed = fed_by_input(base.nodes)

        def is_in_place(n: int) -> bool:
            fits = (windows.fits(k.window, frame) for k in base.alike.get(n, ()))
            return n in fed and _is_float(base.nodes[n]) and any(fits)

        ours = _ancestors(base.nodes, index, is_in_place)
        ends = {k.index for n in ours if is_in_place(n) for k in base.alike[n]}
        others = _ancestors(theirs, link.index, ends.__contains__)
        operands = _operands_of(base.nodes, index), _operands_of(theirs, link.index)

        def rank(n: int, other: int) -> int | None:
            one, two = base.nodes[n], theirs[other]
            if (
                _is_float(one) != _is_float(two)
                or one.operation.is_stored != two.operation.is_stored
            ):
                return 3 if one.is_input and not _is_float(two) else None
            if one.operation.expression == two.operation.expression:
                return 0
            if one.operation.expression in archive.written:
                return None
            if n in operands[0] and other in operands[1]:
                return 1
            return 2 if "int" in one.operation.dtype and "int" in two.operation.dtype else None

        pairs = sorted(
            (place, n, other)
            for n in ours
            for other in others
            if not is_in_place(n) and (place := rank(n, other)) is not None
        )
        arrays = self._arrays([n for _, n, _ in pairs]) if pairs else {}
        for _, n, other in pairs:
            links = list(archive.within(frame, other, arrays[n].shape))
            if all(archive.difference(k, arrays[n]).error > self._runner.limit for k in links):
                yield from ((n, k) for k in links[:2])

    def _mends(self, patch: Mapping[int, Link], index: int, link: Link) -> bool:
        """Whether something that is computed from this node agrees now, and did not before."""
        base, after, healed = self._base, {index}, False
        later = set(_descendants(self._archive.nodes, {link.index}))
        later = {n for n in later if link.index not in self._copies_of(n)}

        def until(done: Pass, node: Node) -> bool:
            nonlocal healed
            if node.index > index and not after.isdisjoint(node.parents):
                after.add(node.index)
                now, before = ({k.index for k in p.alike.get(node.index, ())} for p in (done, base))
                healed = not node.is_view and not later.isdisjoint(now - before)
            return healed or node.index > index + _LOOK_AHEAD

        self._trials += 1
        done = self._trial(patch, index, until)
        if healed or done is None or done.result is None:
            return healed
        change = metrics.output_change(self._reference.outputs, done.result.outputs, exact=True)
        return change.difference.error <= self._runner.limit


class LeakLocator(SliceLocator):
    """Rotary positions that count the padding stop the pairing, and do no harm. This looks past
    them, for an operation that is seen to read the padding.
    """

    def _parting_at(self, index: int, link: Link) -> Parting | None:
        array = self._arrays([index])[index]
        is_leak = leak(index, link, array, self._runner, self._base)[0]
        return self._mended(index, link, None) if is_leak else None


def later_steps(nodes: Sequence[Node], index: int, link: Link) -> dict[int, Link]:
    """This node, and the calls that do its job in the later steps of decoding."""
    found, window, first = {index: link}, link.window, nodes[index]
    for node in nodes[index + 1 :]:
        is_same = node.operation.expression == first.operation.expression
        if window and is_same and node.operation.module == first.operation.module:
            window = windows.following(window, node.operation.shape)
            found |= {node.index: replace(link, window=window)} if window else {}
    return found


def _is_float(node: Node) -> bool:
    return "float" in node.operation.dtype


def _descendants(nodes: Sequence[Node], starts: Iterable[int]) -> list[int]:
    reached, found = set(starts), []
    for node in nodes[min(reached, default=0) :]:
        if not reached.isdisjoint(node.parents):
            reached.add(node.index)
            found.append(node.index)
    return found


def _ancestors(nodes: Sequence[Node], index: int, is_last: Callable[[int], bool]) -> list[int]:
    """The nearest, in the order in which they are made."""
    found = list(nodes[index].parents)
    for n in found:
        if len(found) < _MOST_RELATIVES and not is_last(n):
            found += [parent for parent in nodes[n].parents if parent not in found]
    return sorted(found)


def _operands_of(nodes: Sequence[Node], index: int) -> set[int]:
    """With what they are views of."""
    return set(_ancestors(nodes, index, lambda n: not nodes[n].is_view))
