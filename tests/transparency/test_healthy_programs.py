"""A healthy program computes the same bits with firstfault as without, and raises no alarm."""

import pytest
from harness import PROGRAMS, assert_left_alone, warm_watch

HEALTHY = sorted(
    str(path.relative_to(PROGRAMS).with_suffix(""))
    for pattern in ("healthy/*.py", "*/fixed.py", "*/lookalike.py")
    for path in PROGRAMS.glob(pattern)
)


@pytest.mark.parametrize("name", HEALTHY)
def test_healthy_program_is_left_alone(tmp_path, name):
    way = {"threads": 2} if name.startswith("healthy/") else {"watch": warm_watch}
    assert_left_alone(tmp_path, PROGRAMS / f"{name}.py", **way)


@pytest.mark.parametrize("option", ["--like-cuda", "--deep"])
@pytest.mark.parametrize(
    "name", ["every_kind_of_lookup", "masked_attention_log_zero", "grad_scaler_overflow"]
)
def test_other_ways_of_watching_leave_it_alone_too(tmp_path, name, option):
    assert_left_alone(tmp_path, PROGRAMS / f"healthy/{name}.py", option, watch=warm_watch)
