"""The same programs, with their tensors on a GPU."""

import pytest
from support.harness import PROGRAMS, plain, watch

pytestmark = pytest.mark.cuda
ON_CUDA = "import torch; torch.set_default_device('cuda')\n"


@pytest.mark.parametrize("rule", ["forward", "backward", "parameter", "optimizer", "explosion"])
def test_fault_is_found_on_the_device(tmp_path, rule):
    run = watch(tmp_path, ON_CUDA + (PROGRAMS / rule / "faulty.py").read_text())

    assert (run.finding["rule"], run.status) == (f"nonfinite/{rule}", 0)
    assert "cuda" in [device["type"] for device in run.report["environment"]["devices"]]


@pytest.mark.parametrize("rule", ["forward", "backward", "label", "out-of-range"])
def test_healthy_program_keeps_its_bits_on_the_device(tmp_path, rule):
    program = ON_CUDA + (PROGRAMS / rule / "fixed.py").read_text()

    run = watch(tmp_path, program)

    assert (run.status, run.alarms, run.stdout) == (0, [], plain(tmp_path, program).stdout)
