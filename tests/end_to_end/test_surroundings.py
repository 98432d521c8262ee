"""Things go wrong around firstfault, and the program's result survives."""

import json
import os
import subprocess
import time
from contextlib import suppress
from pathlib import Path

import pytest
from harness import FIRSTFAULT, PROGRAMS, STOPPED, environment, place, warm_plain, warm_watch

HEALTHY = (PROGRAMS / "forward/fixed.py").read_text()
FAULTY = (PROGRAMS / "forward/faulty.py").read_text()


def launch(folder, program, *options, **streams):
    command = [*FIRSTFAULT, "run", *options, "train.py"]
    settings = {"cwd": place(folder, program), "env": environment(TMPDIR=str(folder))}
    return subprocess.Popen(command, text=True, start_new_session=True, **settings, **streams)


def members_of(session):
    found = []
    for stat in Path("/proc").glob("[0-9]*/stat"):
        with suppress(OSError):
            state, _, _, its_session = stat.read_text().rpartition(")")[2].split()[:4]
            found += [stat.parent.name] * (int(its_session) == session and state != "Z")
    return found


def test_program_outlives_a_killed_launcher_and_leaves_no_process(tmp_path):
    waits = "print('ready', flush=True); input()\n"
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with launch(tmp_path, waits + HEALTHY, "--out", "out", **pipes) as launcher:
        launcher.stdout.readline()
        launcher.kill()
        launcher.wait()
        print(file=launcher.stdin, flush=True)
        printed = launcher.stdout.read()

    assert printed == warm_plain(tmp_path / "plain", HEALTHY).stdout
    assert not (tmp_path / "out/report.json").exists()
    deadline = time.monotonic() + 30
    while members_of(launcher.pid) and time.monotonic() < deadline:
        time.sleep(0.1)
    assert members_of(launcher.pid) == []


@pytest.mark.parametrize("how", ["closed", "broken pipe"])
def test_finding_reaches_the_report_without_stderr(tmp_path, how):
    reader, writer = os.pipe()
    os.close(reader)
    streams = {"preexec_fn": lambda: os.close(2)} if how == "closed" else {"stderr": writer}

    status = launch(tmp_path, FAULTY, "--out", "out", stdout=subprocess.DEVNULL, **streams).wait()

    os.close(writer)
    report = json.loads((tmp_path / "out/report.json").read_text())
    assert (status, report["findings"][0]["rule"]) == (STOPPED, "nonfinite/forward")


def test_two_runs_in_one_folder_both_keep_their_report(tmp_path):
    waits = "print('ready', flush=True); input()"
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    runs = []
    for _ in range(2):
        runs.append(launch(tmp_path, waits, "--out", "out", **pipes))
        runs[-1].stdout.readline()

    for run in runs:
        run.communicate("\n")

    reports = [json.loads(path.read_text()) for path in (tmp_path / "out").glob("report*.json")]
    assert [report["outcome"]["status"] for report in reports] == [0, 0]


def test_program_goes_on_when_nothing_more_can_be_written(tmp_path):
    full = "import resource; resource.setrlimit(resource.RLIMIT_FSIZE, (0, 0))\n"

    run = warm_watch(tmp_path, full + HEALTHY)

    assert (run.status, run.alarms) == (0, [])
    assert run.stdout == warm_plain(tmp_path, HEALTHY).stdout
