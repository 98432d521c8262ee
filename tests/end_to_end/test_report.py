"""What a run leaves behind, and showing it again."""

import importlib.metadata
import platform
import sys

import pytest
from support.harness import PROGRAMS, firstfault, place, warm_python, warm_watch, watch

FINDING_FIELDS = {
    *("id", "rule", "severity", "title", "cause", "op", "module", "step", "ranks", "count"),
    *("location", "related", "fix", "reproduced", "capsule", "evidence"),
}


def test_clean_run_ends_with_one_line_and_describes_its_environment(tmp_path):
    run = watch(tmp_path, PROGRAMS / "forward/fixed.py")

    assert run.stderr.count("\n") == 1
    release = importlib.metadata.version("torch")
    assert f"no fault found. Watched 12 updates and 12 model calls (torch {release}" in run.stderr
    environment = run.report["environment"]
    assert environment["python"] == platform.python_version()
    assert environment["command"][-1] == "train.py"
    assert {"torch", "numpy"} <= set(environment["libraries"])
    assert environment["devices"][0]["type"] == "cpu"


def test_stored_report_shows_the_same_finding_without_the_source(tmp_path):
    run = warm_watch(tmp_path, PROGRAMS / "backward/faulty.py")
    (tmp_path / "train.py").unlink()

    again = firstfault(tmp_path, "report", "out")

    assert set(run.finding) >= FINDING_FIELDS
    assert (run.finding["op"], run.finding["reproduced"]) == ("acos", True)
    assert run.finding["fix"]["verified"] is True
    assert again.stdout.rpartition("Report:")[0] == run.stderr.rpartition("Report:")[0]


def test_id_is_stable_across_runs_and_folders(tmp_path):
    runs = [watch(tmp_path / name, "import os; os.abort()") for name in ("here", "there")]

    assert runs[0].finding["id"] == runs[1].finding["id"]


def test_report_holds_no_secret(tmp_path):
    place(tmp_path, "import os; password = 'in-the-source'; os.abort()")
    arguments = ["--hub-token", "on-the-command-line", "--url=https://me:in-a-url@example.org"]
    variables = {"WANDB_API_KEY": "in-a-variable", "OTHER": "not-allowed", "PYTHONHASHSEED": "5"}

    run = firstfault(tmp_path, "run", "--out", "out", "train.py", *arguments, **variables)

    stored = (tmp_path / "out/report.json").read_text()
    for secret in (
        "in-the-source",
        "on-the-command-line",
        "in-a-url",
        "in-a-variable",
        "not-allowed",
    ):
        assert secret not in stored
    assert run.report["environment"]["variables"]["PYTHONHASHSEED"] == "5"
    assert "os.abort()" in run.finding["location"]["source"]


def test_no_secret_reaches_what_is_meant_for_sharing(tmp_path):
    program = """
        import sys, torch
        model = torch.nn.Linear(2, 1)
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        cfg = {"api_key": "SECRET1-on-the-line"}; loss = torch.sqrt(model(torch.zeros(2)).sum() * 0)
        loss.backward()
        optimizer.step()
        raise ConnectionError(f"refused for {sys.argv[1:]} with SECRET2aaaaaaaa")
    """
    arguments = [
        *("--wandbKey", "SECRET3", "--password", "-SECRET4aaaaaaaa", "--lr", "0.003"),
        *("--data", "https://account.invalid/train.bin?sv=2022&sig=SECRET5"),
        *("--notify", "https://hooks.invalid/services/T0/B0/SECRET6aaaaaaaa"),
        *("--header", "X-Api-Key: SECRET7", "--opts", "WANDB.API_KEY", "SECRET8"),
    ]
    options = ["--out", "out", "--on-fault", "continue", "--python", warm_python(1)]

    run = firstfault(place(tmp_path, program), "run", *options, "train.py", *arguments)

    firstfault(tmp_path, "replay", "--out", "out/again", "out/capsule")
    files = [path for path in (tmp_path / "out").rglob("*") if path.is_file()]
    assert {"capsule", "again"} <= {path.parent.name for path in files}
    assert [path for path in files if b"SECRET" in path.read_bytes()] == []
    for form in ("json", "html", "markdown", "sarif"):
        shown = firstfault(tmp_path, "report", "out", "--format", form).stdout
        assert "SECRET" not in shown and "refused for" in shown and "0.003" in shown
    at = run.finding["location"]
    assert at["source"][at["column"] : at["end_column"]].startswith("torch.sqrt(model(")


@pytest.mark.parametrize("command", [["doctor"], ["compare", "--candidate", "BLAS"]])
def test_other_commands_hide_the_secrets_of_theirs(tmp_path, command):
    words = ["false", "--password", "swordfish", "SECRET1aaaaaaaa", "--threads", "4"]

    run = firstfault(tmp_path, *command, "--out", "out", "--", *words)

    stored = str(run.report)
    assert "swordfish" not in stored and "SECRET" not in stored and "--threads" in stored
    assert "no fault found" not in run.stderr  # The command failed.


def test_script_from_windows_gets_the_same_finding_in_the_c_locale(tmp_path):
    script = (
        'import torch; w = torch.nn.Parameter(torch.zeros(2)); é = "é"; loss = w.sqrt().sum()\n'
        "loss.backward()\n"
        "torch.optim.SGD([w], lr=0.1).step()\n"
    )
    on_windows = script.rstrip("\n").replace("\n", "\r\n").encode("utf-8-sig")
    findings = []
    for name, raw, locale in [
        ("clean", script.encode(), {}),
        ("mes données (2)", on_windows, {"LC_ALL": "C"}),
    ]:
        (folder := tmp_path / name).mkdir()
        (folder / "train.py").write_bytes(raw)
        python = ["--python", warm_python(1)]
        run = firstfault(folder, "run", "--out", "out", *python, "train.py", **locale)
        findings.append({key: run.finding[key] for key in ("location", "related", "cause", "fix")})

    place = findings[1]["location"]
    assert findings[1] == findings[0] and findings[1]["fix"]["edits"]
    if sys.version_info >= (3, 11):
        assert place["source"][place["column"] : place["end_column"]] == "w.sqrt()"
