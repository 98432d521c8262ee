"""Find the operation after which two programs never agree again."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from itertools import islice

from firstfault.compare import metrics
from firstfault.compare.alignment.archive import Link
from firstfault.compare.alignment.passes import Pass, Runner, fed_by_input
from firstfault.compare.alignment.program import Node, Result
from firstfault.compare.metrics import Array
from firstfault.rules.flow import astray

_MOST_NODES = 48  # To try, on either side.
_MOST_TRIALS = 60
_TRIALS_PER_NODE = 3
_MOST_LEFT_OUT = 8
_LOOK_AHEAD = 120
_SCRAMBLED = 0.2  # An operand that is arranged wrongly puts the result off by more.
_FARTHER = 3
_UNRELATED = 0.7  # Beyond this error, nearness says nothing.


@dataclass(frozen=True)
class Parting:
    """With the reference's tensor in place of `node`'s, the two programs agree again."""

    node: int
    counterpart: Link
    steps: Sequence[int]  # The candidate's nodes since the last that agreed.
    reference_steps: Sequence[int]
    source: tuple[int, Link] | None  # An earlier node or a weight that is enough to put right.
    missing: Sequence[int] = ()  # The reference's nodes that the candidate has no step for.


class Locator:
    def __init__(self, runner: Runner, reference: Result, patches: Mapping[int, Link], base: Pass):
        self._runner, self._archive, self._reference = runner, runner.archive, reference
        self._patches, self._base = patches, base

    def parting(self) -> Parting | None:
        base, theirs = self._base, self._archive.nodes
        assert base.result
        lost = astray(base.nodes, base.result.ends, base.links.__contains__)
        missing = astray(theirs, self._reference.ends, base.matched.__contains__)
        if not lost and (last := self._ends_early(missing)):
            return last
        nodes = computed(base.nodes, lost)[:_MOST_NODES]
        others = computed(theirs, missing)[:_MOST_NODES]
        arrays, trials = self._arrays(nodes), 0
        for index in nodes:
            # The candidate may have a step too many, and then the counterpart is an operand's.
            operands = [base.links[p].index for p in base.nodes[index].parents if p in base.links]
            for link in self._ranked(arrays[index], [*others, *operands])[:_TRIALS_PER_NODE]:
                if (trials := trials + 1) > _MOST_TRIALS:
                    return None
                if self._heals(index, link, set(missing)):
                    return self._narrowed(*self._descended(index, link, lost, missing))
        return None

    def _ends_early(self, missing: Sequence[int]) -> Parting | None:
        """The candidate's output is an inner tensor of the reference, which goes on from there."""
        base = self._base
        assert base.result
        for end in base.result.ends:
            for other in self._following(base.links[end].index, missing):
                links = self._archive.links(other, base.nodes[end].operation.shape)
                if other in self._reference.ends and (link := next(links, None)):
                    steps = astray(self._archive.nodes, [other], base.matched.__contains__)
                    if self._heals(end, link, set()):
                        return Parting(end, link, (), steps, None, steps)
        return None

    def _left_out(
        self, index: int, link: Link, steps: Sequence[int], their_steps: Sequence[int]
    ) -> list[int]:
        """The reference's steps whose result, put in for an operand that agrees, mends it."""
        base, theirs = self._base, self._archive.nodes
        between = computed(theirs, [n for n in their_steps if n != link.index])
        options = (
            (operand, other)
            for operand in _with_operands(base.nodes, steps)
            if operand in base.links and operand not in steps
            for their in self._following(base.links[operand].index, between)
            for other in islice(self._archive.links(their, base.nodes[operand].operation.shape), 2)
        )
        for operand, other in islice(options, _MOST_LEFT_OUT):
            if self._restores(operand, other, index, link):
                left_out = astray(theirs, [other.index], base.matched.__contains__)
                # A wrong norm leaves alone what is normalised already, and is not missing for that.
                is_norm = any("norm" in base.nodes[n].operation.name.lower() for n in steps)
                sizes = {math.prod(theirs[n].operation.shape) for n in computed(theirs, left_out)}
                return [] if is_norm and len(sizes) > 1 else left_out
        return []

    def _following(self, start: int, among: Sequence[int]) -> list[int]:
        """Those that the reference computes from this tensor, or from one that it is a view of."""
        theirs = self._archive.nodes
        reached = {start, *self._copies_of(start)}
        for node in theirs[min(reached) : max(among, default=0) + 1]:
            if not reached.isdisjoint(node.parents):
                reached.add(node.index)
        return [n for n in among if n in reached and n != start]

    def _arrays(self, indices: Sequence[int]) -> dict[int, Array]:
        last = max(indices, default=0)
        return self._runner.run(
            "collecting suspects",
            self._patches,
            known={},
            keep=indices,
            until=lambda _, node: node.index >= last,
        ).arrays

    def _ranked(self, array: Array, others: Sequence[int]) -> list[Link]:
        scored = []
        for place, other in enumerate(dict.fromkeys(others)):
            links = list(self._archive.links(other, array.shape))
            errors = [min(self._archive.estimate(link, array), _UNRELATED) for link in links]
            if links and metrics.is_float(self._archive.array(other)) == metrics.is_float(array):
                scored.append((min(errors), place, links[errors.index(min(errors))]))
        ranked = [link for *_, link in sorted(scored, key=lambda entry: entry[:2])]
        # The earliest is the likeliest, even where a residual makes a later one look nearer.
        return list(dict.fromkeys([*ranked[:1], *(link for *_, link in scored[:1]), *ranked]))

    def _heals(self, index: int, link: Link, missing: set[int]) -> bool:
        descendants = {index}

        def agrees_again(done: Pass, node: Node) -> bool:
            if node.index <= index or descendants.isdisjoint(node.parents):
                return False
            descendants.add(node.index)
            found = done.links.get(node.index)
            if found is None or node.is_view or found.index not in missing:
                return False
            # A cast or a dropout that is off hands the substitute on, and proves nothing.
            return found.index != link.index and link.index not in self._copies_of(found.index)

        healed = False

        def until(done: Pass, node: Node) -> bool:
            nonlocal healed
            healed = agrees_again(done, node)
            return healed or node.index > index + _LOOK_AHEAD

        done = self._trial({index: link}, index, until)
        if healed or done is None or done.result is None:
            return healed
        change = metrics.output_change(self._reference.outputs, done.result.outputs, exact=True)
        return change.difference.error <= self._runner.limit

    def _copies_of(self, index: int) -> set[int]:
        """The reference's tensors from which this one is only rearranged."""
        node = self._archive.nodes[index]
        return (
            {n for p in node.parents for n in (p, *self._copies_of(p))} if node.is_view else set()
        )

    def _trial(
        self, patch: Mapping[int, Link], first: int, until: Callable[[Pass, Node], bool]
    ) -> Pass | None:
        try:
            patches = {**self._patches, **patch}
            return self._runner.run("trying a suspect", patches, first=first, until=until)
        except Exception:  # A wrong guess can be a wrong shape or index further on.
            return None

    def _descended(
        self, index: int, link: Link, lost: Sequence[int], missing: Sequence[int]
    ) -> tuple[int, Link]:
        """Step back on both sides, for as long as one operand alone accounts for the difference."""
        nodes, theirs = self._base.nodes, self._archive.nodes
        ours, others = set(computed(nodes, lost)), set(computed(theirs, missing))
        for _ in range(_MOST_NODES):
            options = (
                (operand, other)
                for operand in _operands(nodes, index) & ours
                for their in _operands(theirs, link.index) & others
                for other in self._archive.links(their, nodes[operand].operation.shape)
            )
            step = next((pair for pair in options if self._restores(*pair, index, link)), None)
            if step is None:
                break
            index, link = step
        return index, link

    def _narrowed(self, index: int, link: Link) -> Parting:
        base, theirs = self._base, self._archive.nodes
        steps = astray(base.nodes, [index], base.links.__contains__)
        their_steps = astray(theirs, [link.index], base.matched.__contains__)
        if missing := self._left_out(index, link, steps, their_steps):
            return Parting(index, link, steps, their_steps, None, missing)
        ours = [n for n in _with_operands(base.nodes, steps) if n != index]
        others = [n for n in _with_operands(theirs, their_steps) if n != link.index]
        # A result that agrees is innocent. A view of it may still be arranged wrongly.
        ours = [n for n in ours if n not in base.links or base.nodes[n].is_view]
        ours = [n for n in ours if not base.nodes[n].is_input][-_MOST_NODES:]
        arrays, trials, source = self._arrays([*ours, index]), 0, None
        if self._archive.estimate(link, arrays[index]) < _SCRAMBLED:
            ours = [n for n in ours if n not in base.links]
        for earlier in sorted(ours, key=lambda n: n in base.links):
            for other in self._replacements(arrays[earlier], others):
                if source or (trials := trials + 1) > _MOST_TRIALS:
                    break
                if self._restores(earlier, other, index, link):
                    source = earlier, other
        return Parting(index, link, steps, their_steps, source)

    def _replacements(self, array: Array, others: Sequence[int]) -> list[Link]:
        archive = self._archive
        scored = [
            (min(archive.estimate(link, array), _UNRELATED), link)
            for other in others
            for link in archive.links(other, array.shape)
            if metrics.is_float(archive.array(other)) == metrics.is_float(array)
        ]
        differing = (
            (error, link)
            for error, link in sorted(scored, key=lambda pair: pair[0])
            if archive.difference(link, array).error > self._runner.limit
        )
        nearest = list(islice(differing, _TRIALS_PER_NODE + 1))
        # Each trial is a run, so beside a plain counterpart the far ones are left out.
        bound = _FARTHER * nearest[0][0] if nearest and nearest[0][0] < _SCRAMBLED else math.inf
        return [link for error, link in nearest if error <= bound]

    def _restores(self, earlier: int, other: Link, index: int, link: Link) -> bool:
        try:
            done = self._runner.run(
                "tracing it back",
                {**self._patches, earlier: other},
                known={index: link},
                until=lambda _, node: node.index >= index,
            )
        except Exception:
            return False
        found = done.differences.get(index)
        return (found.error if found else math.inf) <= self._runner.limit


def computed(nodes: Sequence[Node], indices: Sequence[int]) -> list[int]:
    """Those that hold activations."""
    fed = fed_by_input(nodes)
    return [n for n in indices if n in fed and not nodes[n].is_view and not nodes[n].is_input]


def _operands(nodes: Sequence[Node], index: int) -> set[int]:
    """Seen through views."""
    parents = nodes[index].parents
    return {n for p in parents for n in (_operands(nodes, p) if nodes[p].is_view else (p,))}


def _with_operands(nodes: Sequence[Node], indices: Sequence[int]) -> list[int]:
    return sorted({*indices, *(parent for n in indices for parent in nodes[n].parents)})
