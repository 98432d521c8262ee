from hypothesis import given, settings
from hypothesis import strategies as st

from firstfault.training.audit_schedule import AuditSchedule


def audited(updates, change_every=None):
    schedule, due = AuditSchedule(), []
    for update in range(updates):
        if change_every and update % change_every == 0:
            schedule.changed(1, is_new_run=True)
        due += [update] * schedule.is_due
        schedule.advance(1)
    return due


def test_audits_come_first_and_then_ever_more_rarely():
    due = audited(100_000)

    assert due[:8] == list(range(8))
    assert 65_536 in due and len(due) < 80


@settings(max_examples=10)
@given(st.integers(1, 50))
def test_program_that_keeps_changing_is_still_audited_rarely(change_every):
    assert len(audited(100_000, change_every)) < 1500


def test_change_brings_an_audit():
    assert 5000 not in audited(5001)
    assert 5000 in audited(5001, change_every=5000)
