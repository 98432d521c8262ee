"""Take a fingerprint of every update, trace those of the plan, and stop where the launcher says."""

from __future__ import annotations

import math
import os
import sys
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from firstfault.frameworks.torch.base import checksums, settings, structure, values
from firstfault.frameworks.torch.diffing.modules import Modules
from firstfault.frameworks.torch.diffing.operations import Operations
from firstfault.storage.fingerprints import Row, facts_line
from firstfault.training.diffing import plan as plans
from firstfault.training.diffing.log import Log
from firstfault.training.diffing.statements import Statements
from firstfault.training.fingerprints import host_random
from firstfault.watched import provenance
from firstfault.watched.checksums import in_any_order
from firstfault.watched.identity import IdentityMap
from firstfault.watched.settings import Settings


@dataclass
class _Optimizer:
    number: int
    step: int = 0
    settings: Any = None


class Updates:
    def __init__(
        self,
        run: Settings,
        plan: plans.Plan,
        log: Log,
        statements: Statements,
        operations: Operations,
        modules: Modules,
    ) -> None:
        self._run, self._traced, self._log = run, set(plan.traced), log
        self._statements, self._operations, self._modules = statements, operations, modules
        self.is_traced = False
        self.schedulers: IdentityMap[dict[str, Any]] = IdentityMap()  # With their last steps.
        self.order: int | None = None  # Of the indices of the last batch.
        self._optimizers: IdentityMap[_Optimizer] = IdentityMap()
        self._numbers = self._count = self._passes = self._limit = 0
        self._losses: list[Tensor] = []
        self._start: int | None = None
        self._operands: list[list[int]] = []
        self._by_hand: list[Tensor] = []
        self._hand_row: tuple[int | None, ...] = ()

    def before_backward(self, roots: list[Tensor]) -> list[tuple[Tensor, list[int]]]:
        """Returns the leaves with what their gradients will be made of, if this is traced."""
        self.close_by_hand()
        self._passes += 1
        self._losses += [root.detach() for root in roots if root.numel() == 1]
        is_by_hand = not len(self._optimizers) and not any(
            isinstance(made, torch.optim.Optimizer) for made, _ in self._modules.made.items()
        )
        leaves = _leaves(roots) if is_by_hand or self._operations.is_on else []
        self._by_hand = leaves if is_by_hand else []
        if not self._operations.is_on:
            return []
        known = self._operations.tensors.known
        losses = [*map(known, roots)]
        has_old = [p.grad is not None and bool(p.grad.to_dense().any()) for p in leaves]
        return [
            (leaf, losses + ([known(leaf.grad)] if has and leaf.grad is not None else []))
            for leaf, has in zip(leaves, has_old, strict=True)
        ]

    def after_backward(self, leaves: list[tuple[Tensor, list[int]]], losses: int) -> None:
        origin = self._modules.here() if leaves else None
        for leaf, operands in leaves:
            if leaf.grad is not None:
                self._operations.note(
                    "backward",
                    operands,
                    [leaf.grad],
                    origin=origin,
                    weight=self._operations.tensors.known(leaf),
                    subject=self._modules.name_of(leaf),
                    adds=len(operands) > losses,
                )
        if self._by_hand:
            gradients = _sum(structure.gradients_of(self._by_hand))
            self._hand_row = (_sum(self._by_hand), gradients)

    def close_by_hand(self) -> None:
        """Nothing marks such an update but that the weights have changed by the next pass."""
        weights, self._by_hand = self._by_hand, []
        if weights and self._hand_row and (now := _sum(weights)) != self._hand_row[0]:
            row = Row(0, self._count, weights=now, held=now, gradients=self._hand_row[1])
            row.start = None if self._count else self._hand_row[0]
            row.settings = settings.of_training(None, ())
            if self._operations.is_on:
                known, name = self._operations.tensors.known, self._modules.name_of
                held = [{"after": known(p), "name": name(p), "has_grad": True} for p in weights]
                self._log.write("update", count=self._count, weights=held)
            self._end(row, weights)

    def before_step(self, optimizer: Any) -> None:
        """Once its gradients are there."""
        parameters, self._by_hand = structure.parameters_of(optimizer), []
        if self._optimizers.get(optimizer) is None:
            self._optimizers.put(optimizer, _Optimizer(self._numbers))
            self._numbers, self._start = self._numbers + 1, _sum(parameters)
        if self._operations.is_on:
            known = self._operations.tensors.known
            self._operands = [
                [*map(known, [p] if p.grad is None else [p, p.grad, *_state_of(optimizer, p)])]
                for p in parameters
            ]

    def skipped(self, optimizer: Any) -> None:
        """By a GradScaler. It counts as an attempt, as under `run`."""
        self.before_step(optimizer)
        self.after_step(optimizer, is_opaque=True)

    def after_step(self, optimizer: Any, *, is_opaque: bool) -> None:
        state, parameters = self._optimizers.get(optimizer), structure.parameters_of(optimizer)
        if state is None:
            return
        numbers = checksums.Checksums(parameters).numbers()
        graded = [n for n, p in zip(numbers, parameters, strict=True) if p.grad is not None]
        row = Row(state.number, state.step, start=self._start, weights=in_any_order(graded))
        row.held, row.gradients = in_any_order(numbers), _sum(structure.gradients_of(parameters))
        own = [one for one, _ in self.schedulers.items() if _drives(one, optimizer)]
        if (now := settings.of_training(optimizer, own)) != state.settings:
            row.settings = state.settings = now
        if self._operations.is_on and len(self._operands) == len(parameters):
            self._trace_step(optimizer, own, is_opaque)
        state.step, self._start, self._operands = state.step + 1, None, []
        self._end(row, parameters)

    def _trace_step(self, optimizer: Any, schedulers: list[Any], is_opaque: bool) -> None:
        operations, modules, held = self._operations, self._modules, []
        groups = [
            (settings.of_group(optimizer, group), parameter)
            for group in optimizer.param_groups
            for parameter in group["params"]
        ]
        origin = modules.here()
        for (constants, p), operands in zip(groups, self._operands, strict=True):
            name, has_grad = modules.name_of(p), len(operands) > 1
            if has_grad and is_opaque:
                changed = [p, *_state_of(optimizer, p)]
                more = {"origin": origin, "constants": constants, "subject": name}
                operations.note("step", operands, changed, **more)
            after = operations.tensors.known(p)
            held.append({"before": operands[0], "after": after, "name": name})
            held[-1] |= {"has_grad": has_grad, "requires_grad": p.requires_grad}
        self._log.write(
            "update",
            count=self._count,
            weights=held,
            origin=origin,
            made=modules.made.get(optimizer),
            defaults=settings.defaults_of(type(optimizer)),
            schedulers=[
                {"made": modules.made.get(one), "stepped": self.schedulers.get(one)}
                for one in schedulers
            ],
        )

    def _end(self, row: Row, parameters: list[Tensor]) -> None:
        if not self._count:
            self._log.append(plans.ROWS, facts_line(_facts(parameters)))
        row.random = {**checksums.of_default_generators(), **host_random()}
        row.passes, row.order = self._passes, self.order
        row.loss = math.fsum(values.read(self._losses)) if self._losses else None
        self._losses, self._count = [], self._count + 1
        self._log.append(plans.ROWS, row.line())
        self.begin()

    def begin(self) -> None:
        """The next update."""
        if self.is_traced:
            if self._count in self._traced:
                self._log.write("begin", count=self._count)
                self._statements.start()
                self._operations.start()
            else:
                self._statements.stop()
                self._operations.stop()
        if self._count and self._count >= self._limit:
            self._limit = plans.wait_for_turn(self._run.events, self._run.launcher, self._count)


def _facts(parameters: list[Tensor]) -> dict[str, Any]:
    is_joined = torch.distributed.is_available() and torch.distributed.is_initialized()
    return {
        "rank": torch.distributed.get_rank() if is_joined else int(os.environ.get("RANK", 0)),
        "ranks": torch.distributed.get_world_size() if is_joined else 1,
        "pid": os.getpid(),
        "python": sys.version.split()[0],
        "seed": torch.initial_seed(),
        "device": parameters[0].device.type if parameters else None,
        "dtypes": sorted({values.dtype_name(parameter.dtype) for parameter in parameters}),
        "packages": provenance.packages(),
        "sources": provenance.sources(),
    }


def _sum(tensors: list[Tensor]) -> int:
    return in_any_order(checksums.Checksums(tensors).numbers())


def _state_of(optimizer: Any, parameter: Tensor) -> list[Tensor]:
    state = optimizer.state.get(parameter) or {}
    return [t for t in values.tensors_in(dict(sorted(state.items()))) if t.dim()]


def _drives(scheduler: Any, optimizer: Any) -> bool:
    """A wrapper shares the groups of the optimizer inside it."""
    groups = getattr(vars(scheduler).get("optimizer"), "param_groups", None)
    return bool(groups and groups[0] is optimizer.param_groups[0])


def _leaves(roots: list[Tensor]) -> list[Tensor]:
    pending, seen, found = [root.grad_fn for root in roots], set[Any](), []
    while pending:
        if (node := pending.pop()) is not None and node not in seen:
            seen.add(node)
            pending += [following for following, _ in node.next_functions]
            found += [node.variable] if hasattr(node, "variable") else []
    return found
