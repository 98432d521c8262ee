"""A healthy program computes the same bits with firstfault as without, and raises no alarm."""

import re

import pytest
from support.harness import PROGRAMS, assert_left_alone, warm_watch, watch

ORDER_OF_IMPORTS_MATTERS = re.compile(r"compile|Trainer|lightning|accelerate|num_workers|spawn")

HEALTHY = sorted(
    str(path.relative_to(PROGRAMS).with_suffix(""))
    for pattern in ("healthy/*.py", "*/fixed.py", "*/lookalike.py")
    for path in PROGRAMS.glob(pattern)
)


@pytest.mark.parametrize("name", HEALTHY)
def test_healthy_program_is_left_alone(tmp_path, name):
    program, threads = PROGRAMS / f"{name}.py", 2 if name.startswith("healthy/") else 1
    starts_afresh = threads > 1 and ORDER_OF_IMPORTS_MATTERS.search(program.read_text())
    way = watch if starts_afresh else warm_watch
    assert_left_alone(tmp_path, program, watch=way, threads=threads)


@pytest.mark.parametrize("option", ["--like-cuda", "--deep"])
@pytest.mark.parametrize(
    "name", ["every_kind_of_lookup", "masked_attention_log_zero", "grad_scaler_overflow"]
)
def test_other_ways_of_watching_leave_it_alone_too(tmp_path, name, option):
    assert_left_alone(tmp_path, PROGRAMS / f"healthy/{name}.py", option)
