from dataclasses import replace

from hypothesis import given
from hypothesis import strategies as st

from firstfault.findings import Edit, Finding, Fix, Location, Severity
from firstfault.observations.candidates import ClipError, Plan, Result, Trial
from firstfault.rules.proof import with_trials

FINDING = Finding(
    rule="nonfinite/backward",
    severity=Severity.ERROR,
    title="t",
    cause="c",
    step=4,
    location=Location("train.py", 9),
    fix=Fix("Some advice."),
)
EDITS = (Edit("train.py", 9, 9, "replace", ("    y = x",)),)
RESULTS = st.builds(
    Result,
    error=st.sampled_from([None, "RuntimeError"]),
    spoiled=st.sampled_from([None, "loss"]),
    gradient_norm=st.floats(0, 1e30),
)


def trial(summary="try it", result=None, **fields):
    result = result or Result(loss=1.0, gradient_norm=2.0)
    return Trial(candidate=ClipError(1), summary=summary, edits=EDITS, result=result, **fields)


def fix_after(*trials):
    return with_trials(FINDING, Plan(), trials).fix


def test_fix_is_untested_where_nothing_was_tried():
    assert fix_after() == Fix("Some advice.", None)


@given(st.lists(RESULTS, min_size=1))
def test_fix_is_verified_only_by_a_clean_replay_with_a_usable_gradient(results):
    fix = fix_after(*(trial(result=result, usual_norm=1.0) for result in results))

    cured = [result.is_clean and result.gradient_norm <= 1e4 for result in results]
    assert [attempt.cured for attempt in fix.tried] == cured
    assert fix.verified is any(cured) is bool(fix.edits) is ("Verified" in fix.text)


def test_cure_that_changes_healthy_values_least_is_chosen():
    fix = fix_after(trial("coarse", change=0.2), trial("fine", change=0.001))

    assert fix.text.startswith("Fine. Replace line 9 with:\n    y = x\nVerified: step 4")
    assert "change by 0.1%" in fix.text


def test_remedy_that_changes_what_the_model_learns_is_no_cure():
    fix = fix_after(trial(change=0.9))

    assert (fix.verified, fix.tried[0].result) == (False, "healthy values change by 90%")


def test_run_of_updates_must_lower_the_loss():
    rising = Result(first_loss=1.0, loss=9.0, updates=20)

    assert not fix_after(trial(result=rising, from_step=0)).verified
    assert fix_after(trial(result=replace(rising, loss=0.5), from_step=0)).verified
