"""--on-fault, decided by the core for an adapter with no optimizer or update in place."""

import math
import tempfile
from math import inf, nan

import pytest
from hypothesis import given
from hypothesis import strategies as st
from support.fake_adapter import Array, Training

from firstfault import FaultError
from firstfault.findings import Severity
from firstfault.training.adapter import Outcome
from firstfault.training.diagnosis import Repair, Symptom
from firstfault.watched import events


def deeds(training):
    return [(event.action, event.step) for event in training.told(events.Intervened)]


def test_healthy_updates_are_summarised_and_nothing_is_said(tmp_path):
    training = Training(tmp_path)

    for loss in (3.0, 2.0, 1.0):
        training.step(0.25, loss=loss)
    training.core.finish()

    past = [(s.step, s.loss, s.gradient_norm) for s in training.history.summaries]
    assert past == [(0, 3.0, 0.25), (1, 2.0, 0.25), (2, 1.0, 0.25)]
    assert (training.findings, training.diagnosed, training.run.updates) == ([], [], 3)


def test_continue_saves_the_clean_weight_and_lets_one_finding_stand_for_the_ruin(tmp_path):
    training = Training(tmp_path)

    for gradient in (0.5, nan, nan, nan):
        training.step(gradient)
    training.core.finish()

    [finding] = training.findings
    assert (finding.step, finding.severity, finding.saved) == (1, Severity.ERROR, "saved")
    assert "went ahead" in finding.aftermath
    assert (training.saved, training.diagnosed) == ([0.5], [Symptom.GRADIENTS])
    assert math.isnan(training.weight.value)


def test_ruin_follows_weights_that_each_update_replaces(tmp_path):
    training = Training(tmp_path)

    for _ in range(5):
        training.step(nan)
        assert training.history.ruined


def test_training_on_with_finite_weights_makes_the_finding_a_note(tmp_path):
    training = Training(tmp_path)
    training.step(nan)

    ruined, training.weight = training.weight, Array(1.0)
    training.step()

    [finding] = training.findings
    assert (finding.severity, math.isnan(ruined.value)) == (Severity.NOTE, True)
    assert "trained on with finite weights from step 1" in finding.aftermath


def test_stop_raises_before_the_update_and_the_program_may_go_on(tmp_path):
    training = Training(tmp_path, "stop")

    with pytest.raises(FaultError, match="it changed no weight"):
        training.step(inf)
    assert (training.weight.value, training.run.reporter.stopped) == (1.0, True)
    training.step(0.5)

    assert (training.weight.value, training.history.step) == (0.5, 2)
    assert (training.outcomes, training.run.reporter.stopped) == ([Outcome.STOPPED], False)


@pytest.mark.parametrize(
    ("backs_up", "says", "saved"),
    [(True, "the weights were put back", [1.0]), (False, "already spoiled", [])],
)
def test_stop_after_bad_arithmetic_saves_only_a_clean_weight(tmp_path, backs_up, says, saved):
    training = Training(tmp_path, "stop")

    with pytest.raises(FaultError, match=says):
        training.step(writes=nan, backs_up=backs_up)

    assert (training.saved, training.history.ruined) == (saved, not backs_up)
    assert training.findings[0].rule == "nonfinite/optimizer"


def test_skip_drops_the_update_and_counts_the_finding(tmp_path):
    training = Training(tmp_path, "skip")

    for gradient in (nan, 0.5, nan):
        training.step(gradient)
    training.core.finish()

    assert (training.weight.value, deeds(training)) == (0.5, [("skip", 0), ("skip", 2)])
    assert training.told(events.Counted)[-1].total == 2


def test_skip_gives_up_when_faults_keep_coming(tmp_path):
    training = Training(tmp_path, "skip")
    for _ in range(4):
        training.step(nan)

    with pytest.raises(FaultError, match="Faults keep coming: 5 in 5 updates"):
        training.step(nan)


def test_skip_stops_where_no_copy_was_kept(tmp_path):
    with pytest.raises(FaultError, match="No copy of the weights was kept"):
        Training(tmp_path, "skip").step(writes=nan)


@pytest.mark.parametrize(
    ("repair", "weight", "says"),
    [
        (
            Repair("clamp it", True, False, 0.25),
            0.75,
            "redid the step with a remedy, which stays on",
        ),
        (Repair("clamp it", True, False, nan), 1.0, "dropped the update, and put a remedy on"),
        (None, 1.0, "there is no proved remedy"),
    ],
)
def test_repair_redoes_the_step_only_with_a_fix_that_works(tmp_path, repair, weight, says):
    training = Training(tmp_path, "repair", repair)

    training.step(nan)

    [deed] = training.told(events.Intervened)
    assert (training.weight.value, says in deed.text) == (weight, True)


def test_update_that_may_clean_its_gradients_is_judged_by_the_weights(tmp_path):
    training = Training(tmp_path, "skip")

    training.step(nan, trusted=False, writes=0.5)
    assert training.findings == []
    training.step(nan, trusted=False)

    assert (training.weight.value, deeds(training)) == (0.5, [("skip", 1)])


@given(st.lists(st.sampled_from([0.125, 0.125, nan, inf]), max_size=30))
def test_skip_leaves_the_weight_of_the_finite_updates_alone(gradients):
    with tempfile.TemporaryDirectory() as folder:
        training, made = Training(folder, "skip"), 0
        try:
            for gradient in gradients:
                training.step(gradient)
                made += math.isfinite(gradient)
        except FaultError as error:
            assert "Faults keep coming" in str(error)

    assert training.weight.value == 1 - 0.125 * made
