"""A learning-rate schedule that does not do what it was set up to."""

from __future__ import annotations

from firstfault.findings import Finding
from firstfault.observations.ineffective import (
    MisdirectedSchedule,
    MultipliedRate,
    ScheduleRun,
    UnattachedSchedule,
    UnreadRate,
)
from firstfault.rules import words
from firstfault.rules.words import number

_RULE = "ineffective/schedule"
_LONG_RUN = 50  # Updates, where no loader shows epochs.
_STUCK_IN_WARM_UP = 256  # Updates, likewise; a choice, well past `_LONG_RUN`.
_MANY_EPOCHS = 3  # Two are over, so a step at the end of each would have been seen.
_SEVERAL = 4  # Updates for each step: beyond a small accumulation, and no more than a short epoch.
_TWICE, _MORE_THAN_ONCE = 1.9, 1.5  # Ratios of 2 and above 1, with room for a partial epoch.
_SMALL_FACTOR, _RATE_LIKE = 0.05, 0.005  # Just below the factors that are meant: 0.1 and 0.01.
_TWO_SWINGS = 4  # A cosine goes down and up again in twice its T_max.
_FAR_BEYOND = 8  # Times the last milestone; a choice, as a run may go on after it.
_NEUTRAL_RATE = 0.5  # With a rate of 1, the factors are meant as the rates.
_EVERY_EPOCH = "Call `scheduler.step()` once per epoch, or give the schedule its length in updates."

Reason = tuple[str, str, str]


def judge_schedule(run: ScheduleRun) -> Finding | None:
    reason = _never_stepped(run) if not run.steps else _too_rarely(run) or _too_often(run)
    if reason is None:
        return None
    title, why, fix = reason
    return words.warning(
        _RULE,
        title,
        words.sentences(
            f"The {run.kind} scheduler was stepped {words.count(run.steps, 'time')} in "
            f"{words.count(run.updates, 'update')}.",
            why,
        ),
        fix,
        (run.created_at, "the schedule is set up here"),
        (run.stepped_at, "it is stepped here"),
        (run.update_at, "the update is made here"),
        op=run.kind,
        step=run.updates,
        evidence={
            "steps": run.steps,
            "updates": run.updates,
            "horizon": run.horizon,
            "rate": run.rate,
            "highest_rate": run.highest,
        },
    )


def judge_misdirected(seen: MisdirectedSchedule) -> Finding:
    driven = (
        "which another schedule of this kind drives too"
        if seen.doubled
        else "which made no update in that time"
    )
    return words.warning(
        _RULE,
        "the learning-rate schedule drives another optimizer",
        f"The {seen.kind} scheduler was stepped {seen.steps} times for the optimizer "
        f"built{words.line(seen.driven_at)}, {driven}. "
        f"The one built{words.line(seen.working_at)} has no scheduler, and made {seen.updates:,} "
        f"updates at a constant learning rate of {number(seen.rate)}.",
        "Build a scheduler from each optimizer that steps, and again whenever the optimizer is "
        "replaced.",
        (seen.created_at, "the schedule is set up here"),
        (seen.working_at, "this optimizer makes the updates"),
        (seen.driven_at, "this is the one that it drives"),
        op=seen.kind,
        step=seen.updates,
    )


def judge_unread_rate(seen: UnreadRate) -> Finding:
    return words.warning(
        _RULE,
        "a learning rate is set where the optimizer does not read it",
        f"`{seen.place}` is {number(seen.value)}, but the optimizer has used a learning rate of "
        f"{number(seen.rate)} since its first update, so that value is ignored.",
        seen.dialect.set_rate,
        (seen.set_at, "the rate is set here"),
        (seen.created_at, "this optimizer keeps its rate"),
        step=seen.step,
    )


def judge_unattached(seen: UnattachedSchedule) -> Finding:
    return words.warning(
        _RULE,
        "the learning-rate schedule drives no optimizer",
        f"The {seen.kind} scheduler was stepped {words.count(seen.steps, 'time')}, and its rate is "
        f"now {number(seen.scheduled)}. The optimizer built{words.line(seen.working_at)} was given "
        f"a number, and made {seen.updates:,} updates at a constant learning rate of "
        f"{number(seen.rate)}.",
        "Pass the scheduler itself, and not its value: `learning_rate=scheduler`.",
        (seen.working_at, "this optimizer keeps its rate"),
        (seen.created_at, "the schedule is set up here"),
        (seen.stepped_at, "it is stepped here"),
        op=seen.kind,
        step=seen.updates,
    )


def judge_multiplied(seen: MultipliedRate) -> Finding | None:
    """A factor is often small on purpose, so it must look like a rate as well."""
    factor, base = seen.factor, seen.base
    is_round = float(f"{factor:.2g}") == factor
    is_like_rate = seen.largest_factor <= _SMALL_FACTOR or factor <= min(_RATE_LIKE, 10 * base)
    if not (factor > 0 and is_round and is_like_rate and 0 < base < _NEUTRAL_RATE):
        return None
    return words.warning(
        _RULE,
        f"a group's `learning_rate` is a factor, so it trains at a rate of {number(factor * base)}",
        f"Parameter group {seen.group} sets `learning_rate` to {number(factor)}. That multiplies "
        f"the optimizer's learning rate of {number(base)}, and does not replace it.",
        f'For a rate of {number(factor)}, give the group `"learning_rate": '
        f"{number(factor / base)}`.",
        (seen.set_at, "this is a factor"),
        (seen.created_at, "the groups are given here"),
        step=seen.step,
        evidence={"factor": factor, "base": base},
    )


def _never_stepped(run: ScheduleRun) -> Reason | None:
    epochs = max(run.epochs, default=0)
    is_long = epochs >= 2 if run.epochs else run.updates >= _LONG_RUN
    is_held_back = run.rate < run.target / 2
    # A decay may be meant to start late; a warm-up cannot be.
    is_late = epochs >= _MANY_EPOCHS if run.epochs else run.updates >= _STUCK_IN_WARM_UP
    is_overdue = is_held_back and is_late
    is_due = is_long or ((is_held_back or run.per_batch) and run.updates >= _LONG_RUN)
    if run.rate_changed or not run.updates or not (is_overdue or (run.finished and is_due)):
        return None
    target = (
        f", where its warm-up starts; the target is {number(run.target)}" if is_held_back else ""
    )
    return (
        "the learning-rate schedule is never stepped",
        f"The learning rate stayed at {number(run.rate)}{target}.",
        "Call `scheduler.step()` after `optimizer.step()`, or at the end of each epoch.",
    )


def _is_about(horizon: int, count: int, epochs: int) -> bool:
    return abs(horizon - count) <= max(epochs, count // 10)


def _too_rarely(run: ScheduleRun) -> Reason | None:
    horizon, warm_up, epochs = run.horizon, run.warm_up, max(run.epochs, default=0)
    reached = (
        f"The learning rate never passed {number(run.highest)}, {run.highest / run.target:.0%} of "
        "its target."
        if run.highest < 0.9 * run.target
        else f"The learning rate ended at {number(run.rate)}."
    )
    if run.updates >= _SEVERAL * run.steps:
        every_update = (
            "Call `scheduler.step()` after every `optimizer.step()`; "
            f"{run.dialect.step_per_update}."
        )
        title = "a learning-rate schedule written in updates is stepped " + (
            "once per epoch"
            if any(abs(run.steps - n) <= 1 for n in run.epochs)
            else "too rarely, as if once per epoch"
        )
        if run.per_batch:
            return (
                title,
                f"It was given `steps_per_epoch`, and runs for {horizon} steps.",
                every_update,
            )
        if (
            run.finished
            and horizon
            and any(_is_about(horizon, n, epochs) for n in (run.updates, run.batches))
        ):
            return (
                title,
                f"It runs for {horizon:,} steps, about one for each batch of this run. {reached}",
                every_update,
            )
        if run.finished and warm_up and _SEVERAL * run.steps <= warm_up <= run.updates:
            return title, f"Its warm-up alone takes {warm_up:,} steps. {reached}", every_update
    elif (
        run.finished
        and horizon
        and run.batches >= 2 * run.steps - epochs > 0
        and _is_about(horizon, run.batches, epochs)
        and horizon > _MORE_THAN_ONCE * run.steps
    ):
        return (
            "the learning-rate schedule counts batches, but is stepped once per update",
            f"It runs for {horizon:,} steps, about one for each of the {run.batches:,} backward "
            f"passes, so it got through {run.steps / horizon:.0%} of its course. {reached}",
            "Divide its length and its warm-up by the number of batches that are accumulated.",
        )
    return None


def _too_often(run: ScheduleRun) -> Reason | None:
    if run.steps < run.updates - 1 or not run.highest:
        return None
    horizon, epochs, since = run.horizon, max(run.epochs, default=0), run.collapsed_since
    title = "the learning-rate schedule is stepped too often, and runs out early"
    fix = (
        "Call `scheduler.step()` only when the optimizer steps."
        if run.steps > _MORE_THAN_ONCE * run.updates
        else _EVERY_EPOCH
    )
    is_blind_plateau = run.kind == run.dialect.plateau_schedule and not run.epochs
    if (
        since is not None
        and not is_blind_plateau
        and run.updates >= max((3 if run.rate else _TWICE) * since, since + 20)
    ):
        return (
            title,
            f"The learning rate fell from {number(run.highest)} to below a ten-thousandth of that "
            f"by update {since}, and is now {number(run.rate)}.",
            fix,
        )
    if (
        horizon
        and run.steps >= _TWICE * run.updates
        and run.finished
        and _is_about(horizon, run.updates, epochs)
    ):
        return (
            title,
            f"It runs for {horizon:,} steps, one for each update, but is stepped for each batch.",
            fix,
        )
    if (
        horizon
        and run.finished
        and horizon in run.epochs - {1}
        and run.steps >= 2 * horizon
        and horizon != run.batches_per_epoch
    ):
        return (
            title,
            f"It runs for {horizon} steps, one for each epoch of this run, but is stepped for "
            "each batch.",
            fix,
        )
    per_epoch = (run.batches_per_epoch or 0) * run.updates / max(1, run.batches)
    if run.decays and run.tenth_since is not None:
        is_in_first_epoch = epochs >= _MANY_EPOCHS and run.tenth_since <= per_epoch
        if is_in_first_epoch or (
            run.finished and horizon and run.updates >= max(_FAR_BEYOND * horizon, _LONG_RUN)
        ):
            when = "within the first epoch" if is_in_first_epoch else f"by update {run.tenth_since}"
            return (
                title,
                f"The learning rate fell from {number(run.highest)} to a tenth {when}, and is now "
                f"{number(run.rate)}.",
                fix,
            )
    is_cosine = run.kind == run.dialect.cosine_schedule
    is_cycle = per_epoch and horizon and horizon % round(max(1, per_epoch)) == 0
    if is_cosine and horizon and run.steps >= _TWO_SWINGS * horizon and not is_cycle:
        why = (
            f"Its T_max is {horizon}, so the learning rate has swung down and up again "
            f"{run.steps // (2 * horizon)} times."
        )
        return "the learning-rate schedule is stepped too often, and oscillates", why, fix
    return None
