"""--deep finds the faults that do not replay."""

import pytest
from support.harness import PROGRAMS, warm_watch

DOES_NOT_REPLAY = PROGRAMS / "unlocated/faulty.py"


@pytest.mark.parametrize("options", [["--deep"], ["--deep-from", "4"]], ids=" ".join)
def test_operation_is_found_as_it_runs(tmp_path, options):
    run = warm_watch(tmp_path, DOES_NOT_REPLAY, *options)

    finding = run.finding
    assert (finding["rule"], finding["op"], finding["step"]) == ("nonfinite/forward", "div", 5)
    assert "len(CALLS) - 6" in finding["location"]["source"]
    assert (finding["module"], run.status) == ("model", 0)


def test_backward_fault_is_mapped_to_its_forward_line(tmp_path):
    finding = warm_watch(tmp_path, PROGRAMS / "backward/faulty.py", "--deep").finding

    assert (finding["rule"], finding["reproduced"]) == ("nonfinite/backward", None)
    assert "torch.acos" in finding["location"]["source"]


def test_step_that_is_never_reached_is_said_to_be_unwatched(tmp_path):
    run = warm_watch(tmp_path, PROGRAMS / "unlocated/fixed.py", "--deep-from", "100")

    assert "step 100 of --deep-from was not reached" in run.stderr
