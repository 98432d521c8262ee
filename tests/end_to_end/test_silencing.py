"""Living with warnings: failing a CI job on them, and silencing them."""

import pytest
from support.harness import PROGRAMS, STOPPED, firstfault, place, warm_watch

BROADCASTS = """
    import torch
    model = torch.nn.Linear(4, 1)
    loss = (
        model(torch.randn(8, 4)) - torch.randn(8)
    ).square().mean()  {comment}
    loss.backward()
    print("finished")
"""


def state_of(run, rule):
    return next((c["state"], c["reason"]) for c in run.report["checks"] if c["rule"] == rule)


def test_warning_stops_nothing_and_fails_the_job_when_the_project_asks(tmp_path):
    (tmp_path / "pyproject.toml").write_text('[tool.firstfault]\nfail-on = "warning"')

    run = warm_watch(tmp_path / "below", BROADCASTS.format(comment="# firstfault: ignore[leak]"))

    assert (run.finding["rule"], run.stdout, run.status) == ("misuse/broadcast", "finished\n", 1)
    assert state_of(run, "ineffective/clipping") == ("skipped", "no clipping was seen")


@pytest.mark.parametrize(
    ("options", "comment", "table"),
    [
        (["--ignore", "leak,misuse/broadcast"], "", ""),
        ([], "# firstfault: ignore[misuse/broadcast]", ""),
        ([], "", 'ignore = ["misuse"]'),
    ],
    ids=["flag", "comment", "pyproject"],
)
def test_silenced_finding_is_not_shown_and_not_called_passed(tmp_path, options, comment, table):
    (tmp_path / "pyproject.toml").write_text(f"[tool.firstfault]\n{table}")

    run = warm_watch(tmp_path, BROADCASTS.format(comment=comment), "--fail-on", "warning", *options)

    assert (run.status, run.report["findings"], run.stderr.count("\n")) == (0, [], 1)
    assert state_of(run, "misuse/broadcast") == ("skipped", "ignored")


def test_finding_that_stops_the_program_is_always_shown(tmp_path):
    run = warm_watch(
        tmp_path, PROGRAMS / "forward/faulty.py", "--ignore", "nonfinite", "--on-fault", "stop"
    )

    assert (run.status, run.finding["rule"]) == (STOPPED, "nonfinite/forward")


@pytest.mark.parametrize(
    ("options", "comment", "table", "complaint"),
    [
        (
            ["--ignore", "misuse/brodcast"],
            "",
            "",
            "--ignore: there is no rule misuse/brodcast; did you mean misuse/broadcast?",
        ),
        (
            [],
            "# firstfault: ignore[clipping]",
            "",
            "train.py:1: there is no rule clipping; did you mean ineffective/clipping?",
        ),
        ([], "# firstfault: ignore", "", "write the comment as"),
        ([], "", 'ignore = ["leek"]', "did you mean leak?"),
        ([], "", 'ignores = ["leak"]', "there is no key ignores; did you mean ignore?"),
        ([], "", 'fail_on = "warning"', "did you mean fail-on?"),
        ([], "", 'ignore = "leak"', "must be a list"),
        ([], "", "ignore = [", "cannot read"),
    ],
)
def test_misspelling_is_refused_before_the_run(tmp_path, options, comment, table, complaint):
    (tmp_path / "pyproject.toml").write_text(f"[tool.firstfault]\n{table}")

    run = firstfault(place(tmp_path, f"print('ran')  {comment}"), "run", *options, "train.py")

    assert (run.status, run.stdout, run.stderr.count("\n")) == (2, "", 1)
    assert complaint in run.stderr


def test_text_that_only_looks_like_the_comment_is_left_alone(tmp_path):
    assert warm_watch(tmp_path, "print('# firstfault: ignore[nothing]')").status == 0
