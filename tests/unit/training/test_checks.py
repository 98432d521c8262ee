"""The core's checks for silent faults, fed by a framework of plain numbers."""

from types import SimpleNamespace

import pytest
from hypothesis import given
from hypothesis import strategies as st
from support.fake_adapter import Training

from firstfault.findings import Severity
from firstfault.observations.common import Maker
from firstfault.observations.dialect import TORCH
from firstfault.observations.ineffective import Break, Cut, Neglect
from firstfault.rules.ineffective.parameters import neglect_of
from firstfault.training.audits import Audits, Framework, Step
from firstfault.training.checks.gradients import StaleSums, UnreachedParameters
from firstfault.training.checks.schedules import Schedules, shape_of
from firstfault.training.history import Attempt, History
from firstfault.watched import events, sites
from firstfault.watched.identity import IdentityMap

WEIGHT = object()


class Thing:
    def __init__(self, rate=0.1):
        self.rate = rate


class Loop:
    """One check, told of every update."""

    def __init__(self, folder, kind):
        self.training, self.optimizers = Training(folder), IdentityMap()
        framework = Framework(
            TORCH, self.optimizers, lambda _: [WEIGHT], lambda one: one.rate, lambda _: ("w",)
        )
        self.run = self.training.run
        self.audit = Audits(self.run, framework)
        self.check, self.optimizer = kind(self.audit), self.new_optimizer()

    def new_optimizer(self):
        optimizer = Thing()
        self.optimizers.put(optimizer, History("fake", sites.here(), len(self.optimizers)))
        return optimizer

    def update(self, optimizer=None, norm=1.0, passes=1):
        optimizer = optimizer or self.optimizer
        update = Attempt(self.optimizers.get(optimizer), sites.here())
        for _ in range(passes):
            self.run.count_backward()
        self.run.begin_update(update)
        self.run.summarise(update, 1.0, norm).rate = optimizer.rate
        norms = {id(WEIGHT): norm} if norm else {}
        step = Step(update, optimizer, [WEIGHT], norms, [SimpleNamespace(site=sites.here())])
        self.check.before_update(step)
        self.run.advance(update.history)
        self.audit.schedule.advance(len(self.optimizers))
        return step

    def schedule(self, *, attached=True, **settings):
        scheduler = Thing()
        schedule = self.check.add(scheduler, 0.1, counts_steps=True, target=0.1, **settings)
        if attached:
            self.check.attach(schedule, self.optimizers.get(self.optimizer), 0.1)
            schedule.created_as, schedule.optimizer = 1, lambda own=self.optimizer: own
        return scheduler

    def titles(self):
        self.check.finish()
        self.run.reporter.finish()
        return [finding.title for finding in self.training.findings]


def decay(n):
    return 0.1 * (1 - n / 60)


@pytest.mark.parametrize(
    ("every", "passes", "resumed_at", "words"),
    [
        (1, 1, 0, None),
        (100, 1, 0, "never stepped"),
        (12, 1, 0, "too rarely"),
        (12, 1, 30, None),
        (1, 4, 0, "counts batches"),
    ],
)
def test_schedule_of_60_steps_over_60_batches(tmp_path, every, passes, resumed_at, words):
    loop = Loop(tmp_path, Schedules)
    scheduler = loop.schedule(horizon=60)

    for number in range(1, 60 // passes + 1):
        loop.update(passes=passes)
        if number % every == 0:
            loop.optimizer.rate = decay(number // every)
            loop.check.stepped(scheduler, loop.optimizer.rate, resumed_at + number // every, None)

    assert [words in title for title in loop.titles()] == ([True] if words else [])


def test_batches_of_another_optimizer_are_not_taken_for_accumulation(tmp_path):
    loop = Loop(tmp_path, Schedules)
    scheduler, other = loop.schedule(horizon=60), loop.new_optimizer()

    for number in range(1, 31):
        loop.update()
        loop.optimizer.rate = other.rate = decay(number)
        loop.check.stepped(scheduler, decay(number), number, None)
        loop.update(other)

    assert loop.titles() == []


@pytest.mark.parametrize("is_handed_over", [False, True])
@pytest.mark.parametrize(("attached", "words"), [(True, "another"), (False, "no")])
def test_schedule_beside_the_optimizer_that_works(tmp_path, attached, words, is_handed_over):
    loop = Loop(tmp_path, Schedules)
    scheduler, working = loop.schedule(attached=attached), loop.new_optimizer()

    for number in range(1, 13):
        loop.update(working)
        loop.check.stepped(scheduler, decay(number), number, None)
        working.rate = decay(number) if is_handed_over else 0.1

    title = f"the learning-rate schedule drives {words} optimizer"
    assert loop.titles() == ([] if is_handed_over else [title])


@given(st.integers(1, 50), st.integers(1, 500))
def test_shape_of_a_warm_up_and_a_decay(warm_up, rest):
    end = warm_up + rest

    assert shape_of(lambda n: min(n / warm_up, (end - n) / rest)) == (end, warm_up)


def test_function_that_fails_beyond_its_run_has_the_shape_seen_so_far():
    assert shape_of([0.1, 0.5, 1.0, 0.9, 0.8].__getitem__) == (None, 2)


def test_fork_that_gives_no_answer_is_said_to(tmp_path):
    loop = Loop(tmp_path, Schedules)

    assert loop.audit.in_fork("a function", lambda: 1 / 0) is None
    assert len(loop.training.told(events.NotChecked)) == 1


class Sums(StaleSums):
    def _may_have_been_set(self, step, stale):
        return False


@pytest.mark.parametrize(("kept", "found"), [(1.0, 1), (0.0, 0), (0.9, 0)])
def test_gradient_is_stale_only_if_it_is_neither_cleared_nor_decayed(tmp_path, kept, found):
    loop, norm = Loop(tmp_path, Sums), 0.0

    for _ in range(6):
        loop.check.before_pass(sites.here(), {id(WEIGHT): kept * norm})
        norm = kept * norm + 1
        loop.check.after_pass([id(WEIGHT)])
        loop.update(norm=norm)

    assert len(loop.titles()) == found


class Unreached(UnreachedParameters):
    def _needs_gradient(self, step, parameter):
        return True

    def _once_reached(self, optimizer):
        return ()


@pytest.mark.parametrize(
    ("cut", "updates", "reached_at", "at_once", "in_the_end"),
    [
        (Cut.LEFT_TORCH, 4, None, 1, 1),
        (Cut.DETACHED, 12, None, 0, 1),
        (Cut.DETACHED, 12, 10, 0, 0),
        (Cut.DETACHED, 5, None, 0, 0),
        (Cut.DETACHED, 1030, None, 1, 1),
    ],
)
def test_cut_that_may_be_a_phase_waits(tmp_path, cut, updates, reached_at, at_once, in_the_end):
    loop = Loop(tmp_path, Unreached)

    for number in range(updates):
        step = loop.update(norm=1.0 if number == reached_at else 0.0)
        if missing := loop.check.missing(step, [WEIGHT]):
            cause = Break(cut=cut, maker=Maker("op", step.location))
            loop.check.suspect(step, missing, trainable=1, cause=cause)

    assert len(loop.training.findings) == at_once
    assert len(loop.titles()) == in_the_end
    assert all(finding.severity is Severity.WARNING for finding in loop.training.findings)


def test_layer_made_after_an_idle_optimizer_is_blamed_on_its_creation():
    facts = {"optimizer_is_idle": True, "in_its_model": True, "unregistered": False}

    assert (
        neglect_of(optimizer_is_frozen=False, created_later=True, **facts) is Neglect.CREATED_LATER
    )
    assert neglect_of(optimizer_is_frozen=False, created_later=False, **facts) is Neglect.OTHER_PART
    assert neglect_of(optimizer_is_frozen=True, created_later=True, **facts) is Neglect.OWN_FROZEN
