"""Replicas that drift apart, and ranks that train on the same data."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import TypeVar

from firstfault.findings import Finding, Location
from firstfault.findings.ranks import named
from firstfault.observations.distributed import (
    Holding,
    Job,
    Replica,
    Row,
    Seen,
    Snapshot,
    unpack_norms,
    unpack_rows,
)
from firstfault.rules import words

DRIFT, SAME_DATA = "distributed/drift", "distributed/same-data"
_ROUNDING = 1e-5  # Two kinds of device may round a norm differently.
_PATIENCE = 1024  # Updates. Local SGD lets replicas part on purpose, and then averages them.
_FEWEST_STEPS = 3
_SHARED = (Holding.WRAPPED, Holding.SHARDED)

Copies = Mapping[int, Replica]  # By rank.
Place = tuple[Location | None, str]
Key = TypeVar("Key")


def checked(job: Job) -> set[str]:
    """The rules that had something to compare."""
    rules = set()
    for copies in _copies(job):
        holding = next(iter(copies.values())).holding
        steps = _common_steps(copies)
        if holding is Holding.WRAPPED and steps:
            rules.add(DRIFT)
        if holding in _SHARED and len(_with_inputs(copies)) >= _FEWEST_STEPS:
            rules.add(SAME_DATA)
    return rules


def judge_replicas(job: Job, *, ended: bool) -> list[Finding]:
    every = _copies(job)
    drifts = (_drift(copies, every, ended) for copies in every)
    found = [_same_data(every, job.under_lightning), next(filter(None, drifts), None)]
    return [finding for finding in found if finding]


def _copies(job: Job) -> list[Copies]:
    by_key: dict[str, dict[int, Replica]] = defaultdict(dict)
    for rank in sorted(job.ranks, key=lambda rank: rank.number):
        for replica in rank.replicas:
            if replica.snapshots:
                by_key[replica.key][rank.number] = replica
    return [copies for copies in by_key.values() if len(copies) > 1]


def _common_steps(copies: Copies) -> list[dict[int, Snapshot]]:
    by_step: dict[int, dict[int, Snapshot]] = defaultdict(dict)
    for rank, replica in copies.items():
        for snapshot in replica.snapshots:
            by_step[snapshot.step][rank] = snapshot
    return [by_step[step] for step in sorted(by_step) if len(by_step[step]) == len(copies)]


def _camps(values: Iterable[tuple[int, Key]]) -> list[list[int]]:
    """Ranks that agree, the most numerous first."""
    camps: dict[Key, list[int]] = defaultdict(list)
    for rank, value in values:
        camps[value].append(rank)
    return sorted(camps.values(), key=len, reverse=True)


def _gaps(one: str, other: str) -> list[float]:
    """How far each parameter's norms are apart, as a share; 0 within rounding."""
    pairs = zip(unpack_norms(one), unpack_norms(other), strict=False)
    shares = (abs(a - b) / max(a, b) if a != b and max(a, b) > 0 else 0.0 for a, b in pairs)
    return [share if _ROUNDING < share < math.inf else 0.0 for share in shares]


def _rows(replica: Replica) -> dict[int, Row]:
    return {row.step: row for snapshot in replica.snapshots for row in unpack_rows(snapshot.rows)}


@dataclass
class _Parting:
    """Two ranks, at the update from which their weights differ for good."""

    ranks: tuple[int, int]
    replicas: tuple[Replica, Replica]
    rows: tuple[Row, Row]
    after: int | None  # The last update known to leave them equal.
    has_skipped: bool  # Until now they had made their updates after the same backward passes.
    later: Seen  # On either, from then on.
    ever: Seen

    @property
    def from_start(self) -> bool:
        first = self.replicas[0].first_weights, self.replicas[1].first_weights
        return self.after is None and any(_gaps(*first))

    def place(self, name: str) -> Location | None:
        return next(filter(None, (getattr(r.places, name) for r in self.replicas)), None)

    def ranks_with(self, seen: Seen) -> list[int]:
        return [rank for rank, row in zip(self.ranks, self.rows, strict=True) if row.seen & seen]


def _parting(copies: Copies, ranks: tuple[int, int]) -> _Parting | None:
    replicas = copies[ranks[0]], copies[ranks[1]]
    one, other = map(_rows, replicas)
    steps = sorted(one.keys() & other.keys())
    after = max((step for step in steps if one[step].weights == other[step].weights), default=None)
    first = next((step for step in steps if after is None or step > after), None)
    if first is None:
        return None
    ever = later = Seen(0)
    for row in (*one.values(), *other.values()):
        ever |= row.seen
        later |= row.seen if row.step > first else 0
    if any(replica.synced_at_end for replica in replicas):
        later |= Seen.SYNCED_BY_HAND
    was_in_step = after is None or one[after].passes == other[after].passes
    has_skipped = was_in_step and one[first].passes != other[first].passes
    return _Parting(ranks, replicas, (one[first], other[first]), after, has_skipped, later, ever)


def _drift(copies: Copies, every: list[Copies], ended: bool) -> Finding | None:
    steps = _common_steps(copies)
    if not steps or next(iter(copies.values())).holding is Holding.SHARDED:
        return None
    final = {rank: replica.snapshots[-1] for rank, replica in copies.items()}
    if ended and final != steps[-1]:  # A rank that skipped an update ends on another number.
        steps.append(final)
    last = steps[-1]
    usual, *rest = _camps((rank, snapshot.weights) for rank, snapshot in last.items())
    odd = next((c for c in rest if any(_gaps(last[usual[0]].weights, last[c[0]].weights))), None)
    parting = odd and _parting(copies, (usual[0], odd[0]))
    if not parting:
        return None
    step, last_step = parting.rows[0].step, last[usual[0]].step
    is_synced = parting.rows[0].gradients == parting.rows[1].gradients
    is_lasting = ended or last_step - step >= (_FEWEST_STEPS if is_synced else _PATIENCE)
    if not is_lasting or not _is_unintended(parting, is_synced, every):
        return None
    one, other = parting.ranks
    since_then = (s for s in steps if s[one].step >= step)
    first = next((s for s in since_then if any(_gaps(s[one].weights, s[other].weights))), last)
    gaps, names = _gaps(first[one].weights, first[other].weights), copies[one].names
    apart = [name for name, gap in zip(names, gaps, strict=False) if gap]
    widest = max(_gaps(last[one].weights, last[other].weights))
    title, why, fix, places = _reason(parting, is_synced, apart)
    if parting.from_start:
        since = "from before the first update"
    elif parting.after in (None, step - 1):
        since = f"from step {step} on"
    else:
        since = f"from some step between {parting.after} and {step} on"
    cause = (
        f"Ranks {one} and {other} hold different weights {since}. At step {first[one].step}, "
        f"{len(apart)} of {len(names)} parameters differ, first `{apart[0]}`; at step {last_step}, "
        f"norms are up to {words.number(100 * widest)}% apart."
    )
    everyone = len(usual) == 1  # Then no rank is the odd one.
    return words.warning(
        DRIFT,
        f"replicas drift apart: {title}",
        words.sentences(cause, why),
        fix,
        *places,
        (parting.place("update"), "the update is made here"),
        step=step,
        ranks=tuple(copies) if everyone else tuple(sorted(r for camp in rest for r in camp)),
        evidence={"parameter": apart[0], "parameters": apart[:20]},
    )


def _is_unintended(parting: _Parting, is_synced: bool, every: list[Copies]) -> bool:
    replica = parting.replicas[0]
    if is_synced:  # Equal gradients prove that these are meant to be copies.
        return replica.holding is Holding.WRAPPED or bool(parting.ever & Seen.SYNCED_BY_HAND)
    if parting.later & Seen.SYNCED_BY_HAND:
        return False
    if replica.holding is Holding.WRAPPED:
        return True
    if parting.ever & Seen.EXCHANGED:  # Each rank may hold its own part of a layer.
        return False
    if replica.holding is not Holding.LOOSE:
        return True
    has_wrapper = any(next(iter(copies.values())).holding is Holding.WRAPPED for copies in every)
    return (has_wrapper or replica.splits_data) and not (parting.from_start or replica.recurs)


def _reason(
    parting: _Parting, is_synced: bool, apart: list[str]
) -> tuple[str, str, str, list[Place]]:
    at, (one, other), rows = parting.place, parting.ranks, parting.rows
    wrapper: Place = (at("wrapper"), "the wrapper is made here")
    call: Place = (at("call"), "the model is called here")
    backward: Place = (at("backward"), "backward is called here")
    optimizer: Place = (at("optimizer"), "the optimizer is set up here")
    holding = parting.replicas[0].holding
    # With unequal gradients, only weights that differed before the update show what a write did.
    writers = parting.ranks_with(Seen.WRITTEN)
    if writers and (is_synced or parting.from_start):
        return (
            f"weights are overwritten on {named(writers)}",
            "They are written after the replicas were made equal, and nothing makes them equal "
            "again.",
            "Load or initialise the weights before wrapping the model, or alike on every rank.",
            [(at("write"), "written here"), wrapper],
        )
    if is_synced and parting.from_start:
        return (
            "they start from different weights",
            "The gradients are equal, but the initial weights were not.",
            "Broadcast the parameters from rank 0 before training, or use one seed.",
            [(at("created"), "initialised here"), optimizer, wrapper],
        )
    if parting.has_skipped and holding is Holding.WRAPPED:
        return (
            "the ranks do not make the same updates",
            f"Rank {one} made this update after {rows[0].passes} backward passes, and rank {other} "
            f"after {rows[1].passes}, so one skipped a step that the other took.",
            "Decide on all ranks together whether to step: all-reduce the condition first.",
            [(at("update"), "not reached on every rank"), backward],
        )
    if rows[0].rate != rows[1].rate:
        return (
            "the ranks use different learning rates",
            f"At step {rows[0].step} the rate is {words.number(rows[0].rate)} on rank {one} and "
            f"{words.number(rows[1].rate)} on rank {other}.",
            "Step the scheduler on every rank, and feed it a metric that is all-reduced first.",
            [(at("schedule"), "the rate is changed here"), optimizer],
        )
    if is_synced:
        return (
            "equal gradients lead to different updates",
            "The gradients and the rate are equal. The optimizer's state and other settings, and "
            "writes through `.data`, were not compared.",
            "Load the optimizer's state, and apply any change to the weights, on every rank.",
            [(at("update"), "the replicas part here"), optimizer, wrapper],
        )
    if holding is not Holding.WRAPPED:
        has_wrapper = at("wrapper") is not None
        deed = "unfrozen" if at("unfrozen") else "added"
        late = f", as they were {deed} after it was made" if holding is Holding.ADDED else ""
        return (
            f"the gradient of {words.some(apart)} is never synchronised",
            f"No DistributedDataParallel wrapper covers these parameters{late}, and no all-reduce "
            "averages their gradients, so each rank trains its own copy.",
            "Wrap the model once these parameters are part of it and trainable."
            if has_wrapper
            else "Wrap the model in `DistributedDataParallel`, and call the wrapper.",
            [
                (at("unfrozen"), "unfrozen here"),
                (at("created"), "made here"),
                wrapper if has_wrapper else call,
                optimizer,
            ],
        )
    if parting.ranks_with(Seen.BYPASSED):
        return (
            "the forward pass bypasses DistributedDataParallel",
            "The model inside the wrapper is called directly, so the gradients are not averaged "
            "and each rank trains on its own.",
            "Call the wrapper in training. Keep `.module` for saving and evaluation.",
            [(at("bypass"), "this calls the unwrapped model"), wrapper, backward],
        )
    if parting.ranks_with(Seen.UNSYNCED):
        return (
            "an update follows a pass under `no_sync`",
            "The last forward pass before the update ran with synchronisation off, so no "
            "all-reduce averaged the gradients.",
            "Run the last forward and backward pass before each update outside `no_sync()`.",
            [
                (at("call"), "runs under `no_sync`"),
                (at("update"), "the update is made here"),
                backward,
            ],
        )
    if writers:
        return (
            "gradients are not averaged after a change to the wrapped model",
            f"The parameters were written to on {named(writers)} after the wrapper was made. The "
            "gradients that the optimizer then read differ, which averaged ones do not.",
            "Cast, move and load the model before wrapping it in `DistributedDataParallel`: a "
            "change of type or device takes the wrapper's hooks off the gradients.",
            [(at("write"), "written here"), wrapper, backward],
        )
    return (
        "the ranks update from different gradients",
        "The gradients differ when the optimizer reads them, so they were not averaged, or were "
        "changed on each rank after the all-reduce.",
        "Compute the whole loss through the wrapper, and change gradients alike on every rank.",
        [(at("update"), "the replicas part here"), backward, call],
    )


def _with_inputs(copies: Copies) -> list[dict[int, Snapshot]]:
    steps = _common_steps(copies)
    return [step for step in steps if all(s.inputs is not None for s in step.values())]


def _twins(copies: Copies, field: str) -> list[int]:
    """The largest set of ranks that had the same data at every step compared."""
    steps = _with_inputs(copies)
    seen = {rank: tuple(getattr(step[rank], field) for step in steps) for rank in copies}
    twins = _camps(seen.items())[0]
    series = seen[twins[0]]
    if len(steps) < _FEWEST_STEPS or len(twins) < 2 or None in series:
        return []
    one, other = ([step[rank] for step in steps] for rank in twins[:2])
    if all(a.loss is not None and a.loss == b.loss for a, b in zip(one, other, strict=True)):
        return twins
    # With other losses, only noise may tell the ranks apart, and not targets that we do not see.
    is_noisy = all(a.random != b.random for a, b in zip(one, other, strict=True))
    is_noisy = is_noisy and len({snapshot.random for snapshot in one}) > 1
    return twins if is_noisy and len(set(series)) >= _FEWEST_STEPS else []


def _is_data_parallel(copies: Copies) -> bool:
    first, steps = next(iter(copies.values())), _common_steps(copies)
    if first.holding in _SHARED:
        return True
    by_hand = sum(bool(row.seen & Seen.SYNCED_BY_HAND) for row in _rows(first).values())
    return by_hand >= _FEWEST_STEPS and all(
        len({snapshot.weights for snapshot in step.values()}) == 1 for step in steps
    )


def _same_data(every: list[Copies], under_lightning: bool) -> Finding | None:
    """All models must agree: a generator's noise is often seeded alike on every rank."""
    parallel = [c for c in every if _with_inputs(c) and _is_data_parallel(c)]
    verdicts = [(c, _twins(c, "inputs") or _twins(c, "batch")) for c in parallel]
    if not verdicts or not all(twins for _, twins in verdicts):
        return None
    copies, twins = verdicts[0]
    places, steps = copies[twins[0]].places, _with_inputs(copies)
    is_equal = all(step[twins[0]].loss == step[twins[1]].loss for step in steps)
    fix = "Draw each rank's data from its own seed or its own part of the data set."
    if places.loader:
        fix = (
            "Give each rank its own samples: pass a `DistributedSampler` to the loader, or slice "
            "your own sampler or iterable data set with `[rank::world_size]`."
        )
    if under_lightning:
        fix += (
            " Lightning adds a `DistributedSampler` itself, unless it is given "
            "`use_distributed_sampler=False` or the data set is iterable."
        )
    return words.warning(
        SAME_DATA,
        f"{named(twins)} train on the same data",
        f"Their batches were identical in all {len(steps)} steps that were compared"
        f"{', and so were their losses' if is_equal else ''}. The averaged gradient covers one "
        f"batch, and not {len(twins)}.",
        fix,
        (places.loader, "every rank gets the same batches from this"),
        (places.loop, "they are drawn here"),
        (places.call, "the model gets the same input here"),
        step=steps[0][twins[0]].step,
        ranks=tuple(twins),
    )
