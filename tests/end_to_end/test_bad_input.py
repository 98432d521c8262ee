"""Bad input gets one clear line; what we cannot watch still runs."""

import re
import subprocess
import sys

import pytest
from support.harness import (
    FIRSTFAULT,
    PROGRAMS,
    firstfault,
    place,
    warm_plain,
    warm_watch,
    watch,
)

LEAVES_A_MARK = "open('ran', 'w').close()"


@pytest.mark.parametrize(
    ("arguments", "complaint"),
    [
        (["run", "missing.py"], "no such script: missing.py"),
        (["run"], "nothing to run"),
        (["run", "-m"], "nothing to run"),
        (["run", "--", "no-such-command"], "no-such-command was not found"),
        (["run", "--", "train.py"], "leave out `--`"),
        (["run", "--out", "train.py", "train.py"], "it is a file"),
        (["run", "--out", "train.py/below", "train.py"], "cannot write to train.py/below"),
        (["run", "--python", "nowhere", "train.py"], "no such interpreter"),
        (["run", "--deep-from", "soon", "train.py"], "'soon' is not a step"),
        (["run", "--fail-on", "note", "train.py"], "invalid choice"),
        (["report", "."], "cannot read report.json"),
        (["report", "train.py"], "is not JSON"),
        (["explain", "nonfinite/backwards"], "did you mean nonfinite/backward?"),
    ],
)
def test_mistake_gets_one_line_and_nothing_runs(tmp_path, arguments, complaint):
    run = firstfault(place(tmp_path, LEAVES_A_MARK), *arguments)

    assert (run.status, run.stdout, run.stderr.count("\n")) == (2, "", 1)
    assert complaint in run.stderr
    assert [path.name for path in tmp_path.iterdir()] == ["train.py"]


def test_report_is_never_overwritten(tmp_path):
    first = watch(tmp_path, "pass").report

    second = watch(tmp_path, LEAVES_A_MARK)

    assert (second.status, second.report) == (2, first)
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize(
    "ending",
    [
        "sys.exit(1)",
        "signal.signal(15, lambda *_: sys.exit()); os.killpg(0, 15); time.sleep(250)",
    ],
    ids=["failed", "preempted"],
)
def test_job_that_did_not_finish_may_use_its_folder_again(tmp_path, ending):
    place(tmp_path, f"import os, signal, sys, time; {ending}")
    command = [*FIRSTFAULT, "run", "--out", "out", "train.py"]
    subprocess.run(command, cwd=tmp_path, start_new_session=True, capture_output=True)
    first = (tmp_path / "out/report.json").read_text()
    (tmp_path / "out/last-clean").mkdir()
    (tmp_path / "out/metrics.csv").write_text("the program's own")

    second = watch(tmp_path, LEAVES_A_MARK)

    assert (second.status, (tmp_path / "out/attempt-1/report.json").read_text()) == (0, first)
    kept = {path.name for path in (tmp_path / "out").iterdir()}
    assert kept == {"attempt-1", "last-clean", "metrics.csv", "report.json"}


def test_each_run_gets_a_new_folder_by_default(tmp_path):
    first = firstfault(place(tmp_path, "pass"), "run", "train.py")
    (tmp_path / ".firstfault/run-1/weights").write_bytes(bytes(3 * 2**20))

    second = firstfault(tmp_path, "run", "train.py")

    reports = sorted(tmp_path.glob(".firstfault/*/report.json"))
    assert [report.parent.name for report in reports] == ["run-1", "run-2"]
    assert "earlier run" not in first.stderr
    assert re.search(r"\.firstfault holds 3(\.0\d)? MiB of 1 earlier run\.", second.stderr)


def test_report_is_written_although_the_program_deleted_its_folder(tmp_path):
    assert watch(tmp_path, "import shutil; shutil.rmtree('out')").report["outcome"]["status"] == 0


def test_program_without_a_framework_is_watched_for_crashes(tmp_path):
    run = watch(tmp_path, "print('hello')")

    assert (run.status, run.stdout, run.stderr.count("\n")) == (0, "hello\n", 1)
    assert "Watched for crashes only: the program did not import PyTorch" in run.stderr
    passed = {c["rule"].partition("/")[0] for c in run.report["checks"] if c["state"] == "passed"}
    assert passed == {"crash"}


def test_unsupported_framework_still_runs(tmp_path):
    (tmp_path / "torch.py").write_text("__version__ = '1.4.0'")

    run = watch(tmp_path, "import torch; print(torch.__version__)", "--fail-on", "error")

    assert (run.status, run.stdout) == (1, "1.4.0\n")
    assert "torch 1.4.0 is not supported" in run.stderr
    assert not run.report["outcome"]["complete"]


def test_interpreter_that_ignores_our_hook_is_not_called_clean(tmp_path):
    run = firstfault(tmp_path, "run", "--out", "out", "--", sys.executable, "-I", "-c", "pass")

    assert "Nothing was watched" in run.stderr
    assert not run.report["outcome"]["complete"]
    assert {check["state"] for check in run.report["checks"]} == {"skipped"}


@pytest.mark.parametrize(
    "victim", ["tape.Tape.capture", "updates.UpdateGuard._after", "measuring.Measurer.ask"]
)
def test_program_goes_on_when_our_code_fails(tmp_path, victim):
    healthy = (PROGRAMS / "forward/fixed.py").read_text()
    sabotage = (
        "import torch\nfrom firstfault.frameworks.torch.guard import measuring, updates\n"
        "from firstfault.frameworks.torch.record import tape\n"
        f"{victim} = lambda *args: 1 / 0\n"
    )

    run = warm_watch(tmp_path, sabotage + healthy, "--fail-on", "error")

    assert run.report["outcome"]["failed_gate"]  # So its own status was 0.
    assert (run.status, run.stdout) == (1, warm_plain(tmp_path, healthy).stdout)
    assert run.stderr.count("ended the watching") == 1
    assert not run.report["outcome"]["complete"]
    assert "ZeroDivisionError" in run.report["environment"]["internal_error"]


def test_check_that_fails_is_switched_off_and_the_others_go_on(tmp_path):
    sabotage = (
        "import torch\nfrom firstfault.frameworks.torch.audit import losses\n"
        "losses.Broadcasts.on_trace = lambda *args: 1 / 0\n"
    )

    run = warm_watch(tmp_path, sabotage + (PROGRAMS / "clipping/faulty.py").read_text())

    assert (run.status, [f["rule"] for f in run.alarms]) == (0, ["ineffective/clipping"])
    assert "Not watched: misuse/broadcast, as firstfault failed" in run.stderr
    assert {"rule": "misuse/broadcast", "state": "passed", "reason": None} not in run.report[
        "checks"
    ]
