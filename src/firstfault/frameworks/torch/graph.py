"""Look at autograd's graph, sparingly.

PyTorch frees a graph in a loop, but from 2.13 on it recurses at each node that Python has ever
seen. Some 27,000 of those in a row overflow the stack when the program drops its tensor.
"""

from __future__ import annotations

import ctypes
import heapq
from collections import Counter
from collections.abc import Iterable
from typing import TYPE_CHECKING, Any

from torch import Tensor

from firstfault.frameworks.torch import private

if TYPE_CHECKING:
    from firstfault.frameworks.torch.tape import Call

_LONGEST_CHAIN = 8192
_MOST_READS_IN_VAIN = 64
_UNREAD = (-1, 0)


def leaves_under(roots: list[Tensor]) -> list[Tensor] | None:
    """Of the program's own graph. None if it is too deep to walk."""
    leaves, depth = _walk(roots, _LONGEST_CHAIN)
    return leaves if depth <= _LONGEST_CHAIN else None


def leaves_under_replayed(roots: list[Tensor]) -> list[Tensor]:
    """A replay sees every node, so a deep graph is never freed. Backward frees its tensors."""
    leaves, depth = _walk(roots, None)
    if depth > _LONGEST_CHAIN:
        ctypes.pythonapi.Py_IncRef(ctypes.py_object([root.grad_fn for root in roots]))
    return leaves


def _walk(roots: list[Tensor], limit: int | None) -> tuple[list[Tensor], int]:
    """Newest first, so that each node is met with the length of the longest path to it."""
    leaves, deepest = [root for root in roots if root.grad_fn is None], 0
    depths: dict[Any, int] = {root.grad_fn: 1 for root in roots if root.grad_fn is not None}
    pending = sorted((-private.sequence_number(node), id(node), node) for node in depths)
    while pending and (limit is None or deepest <= limit):
        node = heapq.heappop(pending)[2]
        if isinstance(leaf := getattr(node, "variable", None), Tensor):
            leaves.append(leaf)
        depth = depths[node]
        deepest = max(deepest, depth)
        for following, _ in node.next_functions:
            if following is not None and (known := depths.get(following, 0)) <= depth:
                depths[following] = depth + 1
                if not known:
                    entry = (-private.sequence_number(following), id(following), following)
                    heapq.heappush(pending, entry)
    return leaves, deepest


class Makers:
    """Finds the node behind a tensor that no taped call returned, but a module may have made.

    Where none did, as with a running total of losses, it soon stops looking.
    """

    def __init__(self) -> None:
        self._in_vain: Counter[object] = Counter()

    def node_of(
        self, tensor: Tensor, taker: Call | None, steps: Iterable[list[Call]]
    ) -> tuple[int, int] | None:
        """Its sequence number and output, if autograd made it. `steps` are newest first."""
        place = taker and (taker.site, len(taker.inputs))
        try:
            if tensor.is_leaf:
                return None
            if self._in_vain[place] >= _MOST_READS_IN_VAIN:
                return _UNREAD
            number = private.sequence_number(tensor.grad_fn)
        except RuntimeError:  # A view that was made under no_grad and then changed.
            return None
        calls = (call for step in steps for call in reversed(step))
        if not any(call.first_node <= number < call.end_node for call in calls):
            self._in_vain[place] += 1
        return number, tensor.output_nr
