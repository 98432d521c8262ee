"""Things go wrong around firstfault, and the program's result survives."""

import json
import os
import resource
import signal
import subprocess
import time
from contextlib import suppress
from pathlib import Path

import pytest
from support.harness import (
    FIRSTFAULT,
    PROGRAMS,
    STOPPED,
    TIME_LIMIT_S,
    environment,
    firstfault,
    place,
    warm_plain,
    warm_python,
    warm_watch,
)

from firstfault.storage.capsule_folder import read_capsule

HEALTHY = (PROGRAMS / "forward/fixed.py").read_text()
FAULTY = (PROGRAMS / "forward/faulty.py").read_text()
STOPPING = ("--out", "out", "--on-fault", "stop")

SAVES_WHEN_ASKED_TO_END = """
    import signal, sys, torch
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(3))
    model = torch.nn.Linear(2, 1)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    batches = torch.utils.data.DataLoader(torch.randn(10**5, 2), num_workers=1)
    try:
        for step, x in enumerate(batches):
            optimizer.zero_grad()
            model(x).square().mean().backward()
            optimizer.step()
            if step == 20:
                print("ready", flush=True)
    except KeyboardInterrupt:
        sys.exit(4)
    finally:
        print("saved", model.weight.isfinite().all().item())
"""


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


def left_behind(session):
    deadline = time.monotonic() + TIME_LIMIT_S
    while members_of(session) and time.monotonic() < deadline:
        time.sleep(0.1)
    return members_of(session)


def test_killing_the_launcher_ends_the_program_and_leaves_nothing(tmp_path):
    waits = "import os; print('ready', flush=True); input(); open('went on', 'w')"
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with launch(tmp_path, waits, "--out", "out", **pipes) as launcher:
        launcher.stdout.readline()
        launcher.kill()

        assert left_behind(launcher.pid) == []
    assert {path.name for path in tmp_path.iterdir()} == {"out", "train.py"}


def test_findings_can_be_read_during_the_run_after_a_kill_and_after_a_requeue(tmp_path):
    def shown(*options):
        return firstfault(tmp_path, "report", "out", *options).stdout

    options = ["--out", "out", "--on-fault", "continue"]
    pipes = {"stdin": subprocess.PIPE, "stderr": subprocess.PIPE, "stdout": subprocess.DEVNULL}
    with launch(tmp_path, FAULTY + "input()", *options, **pipes) as launcher:
        assert any(line.startswith("error[nonfinite/forward]") for line in launcher.stderr)
        assert "1 error so far. The run has not ended." in shown()
        os.killpg(launcher.pid, signal.SIGKILL)

    report = json.loads(shown("--format", "json"))
    assert [report["outcome"][key] for key in ("state", "status", "complete")] == [
        "cut-off",
        None,
        False,
    ]
    assert "passed" not in {check["state"] for check in report["checks"]}
    assert "error[nonfinite/forward]" in shown()
    for form in ("text", "html", "markdown", "sarif"):
        assert "cut off before its end" in shown("--format", form)
    assert read_capsule(tmp_path / "out/capsule").finding.id == report["findings"][0]["id"]
    assert list(tmp_path.glob("firstfault-*"))

    assert launch(tmp_path, "pass", "--out", "out").wait() == 0

    assert "nonfinite" not in shown()
    assert "out/attempt-1/capsule" in firstfault(tmp_path, "report", "out/attempt-1").stdout
    assert (tmp_path / "out/attempt-1/capsule/capsule.json").exists()
    assert not list(tmp_path.glob("firstfault-*")) + list(tmp_path.glob("out/.*"))


@pytest.mark.parametrize("how", ["closed", "broken pipe"])
def test_finding_reaches_the_report_without_stderr(tmp_path, how):
    reader, writer = os.pipe()
    os.close(reader)
    streams = {"preexec_fn": lambda: os.close(2)} if how == "closed" else {"stderr": writer}

    status = launch(tmp_path, FAULTY, *STOPPING, stdout=subprocess.DEVNULL, **streams).wait()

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


@pytest.mark.parametrize(
    ("mishap", "gap"),
    [
        ("resource.setrlimit(resource.RLIMIT_FSIZE, (0, 0))", "could not be written to"),
        ("shutil.rmtree(settings['events'])", "were deleted"),
    ],
)
def test_stop_is_explained_where_the_launcher_cannot_hear_of_it(tmp_path, mishap, gap):
    imports = "import json, os, resource, shutil, torch._dynamo\n"
    settings = "settings = json.loads(os.environ['FIRSTFAULT_RUN'])\n"
    pipes = {"stdin": subprocess.PIPE, "stderr": subprocess.PIPE, "stdout": subprocess.DEVNULL}
    with launch(
        tmp_path,
        f"{imports}{settings}{mishap}\n{FAULTY}",
        *STOPPING,
        "--python",
        warm_python(),
        **pipes,
    ) as run:
        run.wait()
        said = run.communicate("\n")[1]

    assert "firstfault: error[nonfinite/forward] at train.py:" in said
    assert "Stopped before the update" in said and "no fault found" not in said
    report = json.loads((tmp_path / "out/report.json").read_text())
    assert run.returncode and not report["outcome"]["complete"]
    assert gap in report["watched"]["gaps"][0]
    assert "passed" not in {c["state"] for c in report["checks"] if "nonfinite" in c["rule"]}


@pytest.mark.parametrize(
    ("number", "send", "status"), [(signal.SIGINT, os.killpg, 4), (signal.SIGTERM, os.kill, 3)]
)
def test_interrupted_training_ends_in_its_own_way(tmp_path, number, send, status):
    streams = {"stdout": subprocess.PIPE}
    with launch(tmp_path, SAVES_WHEN_ASKED_TO_END, "--out", "out", **streams) as launcher:
        launcher.stdout.readline()
        send(launcher.pid, number)
        printed = launcher.stdout.read()

    report = json.loads((tmp_path / "out/report.json").read_text())
    assert (printed, launcher.returncode) == ("saved True\n", status)
    assert (report["outcome"]["status"], report["findings"]) == (status, [])
    assert left_behind(launcher.pid) == []


def test_full_disk_leaves_no_half_report_and_says_so(tmp_path):
    def fill():
        resource.setrlimit(resource.RLIMIT_FSIZE, (300, 300))

    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    launcher = launch(tmp_path, "print('done')", "--out", "out", preexec_fn=fill, **pipes)
    printed, said = launcher.communicate()

    assert (printed, launcher.returncode) == ("done\n", 0), said
    assert list((tmp_path / "out").glob("report*")) == []
    assert "could not be written" in said and "Traceback" not in said
