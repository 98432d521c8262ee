"""The program's result survives a fault in the launcher."""

import sys

import pytest
from support.harness import execute, place

SABOTAGE = """
import pathlib, sys
from firstfault.cli import main
from firstfault.launch import collector, reporting

def fails_once(*args, **kwargs):
    {victim} = original
    pathlib.Path("failed").touch()
    1 / 0

original, {victim} = {victim}, fails_once
sys.exit(main(["run", "--out", "out", *sys.argv[1:], "train.py"]))
"""
WAITS = "import os, time\nwhile not os.path.exists('failed'): time.sleep(0.01)\n"


@pytest.mark.parametrize(
    ("victim", "before", "has_report"),
    [
        ("collector.Collector.__init__", WAITS, False),
        ("collector.Collector.poll", WAITS, True),
        ("reporting.assemble", "", False),
    ],
    ids=["start", "middle", "end"],
)
def test_program_keeps_its_status_and_the_failure_is_told(tmp_path, victim, before, has_report):
    place(tmp_path, before + "print('done'); raise SystemExit(7)")

    run = execute([sys.executable, "-c", SABOTAGE.format(victim=victim)], tmp_path)

    assert (run.status, run.stdout) == (7, "done\n")
    assert "ZeroDivisionError" in run.stderr
    assert (tmp_path / "out/report.json").exists() == has_report


def test_run_that_the_launcher_lost_fails_the_gate(tmp_path):
    sabotage = SABOTAGE.format(victim="collector.Collector.__init__")

    run = execute([sys.executable, "-c", sabotage, "--fail-on", "error"], place(tmp_path, WAITS))

    assert run.status == 1
