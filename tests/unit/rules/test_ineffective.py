from hypothesis import given
from hypothesis import strategies as st

from firstfault.findings import Location, Severity
from firstfault.observations.common import Maker
from firstfault.observations.ineffective import (
    CheckpointLoad,
    ClipOrder,
    ClippedUpdate,
    ScheduleRun,
)
from firstfault.rules.ineffective.checkpoints import judge_load
from firstfault.rules.ineffective.clipping import judge_clipping
from firstfault.rules.ineffective.schedules import judge_schedule

CLIP, UPDATE = Location("train.py", 33), Location("train.py", 32)


def clipped(order, used, limit=1.0, **rest):
    places = {"clip_call": CLIP, "update_call": UPDATE}
    return judge_clipping(
        ClippedUpdate(
            step=0,
            function="clip",
            order=order,
            by_value=False,
            limit=limit,
            used=used,
            **places,
            **rest,
        )
    )


def schedule(*, epochs, batches, steps, horizon, finished=True):
    updates = epochs * batches
    return judge_schedule(
        ScheduleRun(
            kind="CosineAnnealingLR",
            steps=steps,
            updates=updates,
            batches=updates,
            epochs=frozenset([epochs]),
            batches_per_epoch=batches,
            finished=finished,
            horizon=horizon,
            rate=0.1,
            highest=0.1,
            target=0.1,
        )
    )


def load(**facts):
    return judge_load(
        CheckpointLoad(
            function="load", model="Net", location=None, parameters=20, entries=20, **facts
        )
    )


def test_late_clipping_points_at_the_call_and_gives_the_norm():
    finding = clipped(ClipOrder.AFTER_UPDATE, 29.7)

    assert (finding.location, finding.severity) == (CLIP, Severity.WARNING)
    assert "29.7" in finding.cause


@given(limit=st.floats(1e-6, 1e5), share=st.floats(0, 1.01), order=st.sampled_from(ClipOrder))
def test_update_within_its_limit_is_never_a_warning(limit, share, order):
    finding = clipped(order, limit * share, limit, rescaled=1.0)

    assert finding is None or finding.severity is Severity.NOTE


@given(epochs=st.integers(2, 300), batches=st.integers(1, 5000), finished=st.booleans())
def test_schedule_stepped_in_its_own_unit_is_healthy(epochs, batches, finished):
    for length in (epochs, epochs * batches):
        assert (
            schedule(
                epochs=epochs, batches=batches, steps=length, horizon=length, finished=finished
            )
            is None
        )


@given(epochs=st.integers(2, 300), batches=st.integers(4, 5000))
def test_schedule_in_updates_stepped_per_epoch_is_proved_only_by_the_end(epochs, batches):
    run = {"epochs": epochs, "batches": batches, "steps": epochs, "horizon": epochs * batches}

    assert schedule(**run, finished=False) is None
    assert "once per epoch" in schedule(**run).title


@given(loaded=st.integers(1, 20))
def test_partial_load_is_healthy(loaded):
    assert load(loaded=loaded, missing="head.weight", unexpected="old.weight") is None


def test_new_head_may_be_initialised_but_not_the_whole_model():
    head, whole = (
        load(loaded=20, matrices=10, reinitialised=n, overwritten_by=Maker("normal_", None))
        for n in (2, 10)
    )

    assert head is None
    assert "overwritten" in whole.title
