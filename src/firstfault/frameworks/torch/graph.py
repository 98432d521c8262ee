"""Walk autograd's graph."""

from __future__ import annotations

from typing import Any

from torch import Tensor


def leaves_under(roots: list[Tensor]) -> list[Tensor]:
    pending: list[Any] = [root.grad_fn for root in roots if root.grad_fn is not None]
    seen, leaves = set(pending), [root for root in roots if root.grad_fn is None]
    while pending:
        node = pending.pop()
        if isinstance(leaf := getattr(node, "variable", None), Tensor):
            leaves.append(leaf)
        fresh = {following for following, _ in node.next_functions if following is not None} - seen
        seen |= fresh
        pending += fresh
    return leaves
