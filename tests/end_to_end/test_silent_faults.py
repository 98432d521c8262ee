"""Programs mark each statement that should be blamed with `# expect: words of the finding`."""

import ast

import pytest
from support.harness import PROGRAMS, text_of, warm_plain, warm_watch

from firstfault.findings.catalogue import RULES

MARK = "# expect: "
RULE_OF_FOLDER = {rule.partition("/")[2]: rule for rule in RULES if "difference" not in rule}
FAULTY = sorted(
    f"{path.parent.name}/{path.stem}"
    for path in PROGRAMS.glob("*/*.py")
    if MARK in path.read_text()
)


def expectations(source):
    """The lines of each marked statement, and its words."""
    statements = [node for node in ast.walk(ast.parse(source)) if isinstance(node, ast.stmt)]
    spans = [range(node.lineno, node.end_lineno + 1) for node in statements]
    return [
        (min((span for span in spans if number in span), key=len), line.partition(MARK)[2])
        for number, line in enumerate(source.splitlines(), 1)
        if MARK in line
    ]


def assert_found(run, name):
    assert run.report["environment"]["internal_error"] is None
    assert run.status == 0, run.stderr
    unexpected, missed = list(run.alarms), []
    for lines, words in expectations((PROGRAMS / f"{name}.py").read_text()):
        found = [f for f in unexpected if f["location"]["line"] in lines and words in text_of(f)]
        if found:
            unexpected.remove(found[0])
        else:
            missed.append((lines, words))
    assert not missed and not unexpected, f"missed: {missed}\n{run.stderr}"
    assert {(f["rule"], f["severity"]) for f in run.alarms} == {
        (RULE_OF_FOLDER[name.partition("/")[0]], "warning")
    }


@pytest.mark.parametrize("name", FAULTY)
def test_each_fault_gets_one_warning_at_its_line(tmp_path, name):
    assert_found(warm_watch(tmp_path, PROGRAMS / f"{name}.py"), name)


@pytest.mark.parametrize(
    "name", ["label-in-input/variants", "batch-axis/variants", "train-mode/faulty"]
)
def test_experiments_without_a_fork_find_the_same_and_leave_no_trace(tmp_path, name):
    program = (PROGRAMS / f"{name}.py").read_text() + "\nprint(torch.rand(3))"

    run = warm_watch(tmp_path, program, "--like-cuda")

    assert_found(run, name)
    assert run.stdout == warm_plain(tmp_path, program).stdout


def test_honest_perplexity_stands_beside_the_leaked_one(tmp_path):
    evidence = warm_watch(tmp_path, PROGRAMS / "label-in-input/faulty.py").finding["evidence"]

    # The 18 tokens are equally likely, so nothing honest can do much better than ln 18 = 2.9.
    assert evidence["loss"] < 1.5 < 2.7 < evidence["honest_loss"]
