"""Every adapter passes every scenario."""

import re
import textwrap

import pytest
from contract.frameworks import FOREIGN_WORDS, PIECES
from contract.scenarios import SCENARIOS
from support.cures import with_edits
from support.harness import text_of, warm_plain, warm_watch


def cases():
    for framework in PIECES:
        for name, scenario in SCENARIOS.items():
            yield pytest.param(framework, scenario, id=f"{framework}: {name}")


def assert_is(finding, expected, framework):
    text = f"{text_of(finding)} {finding['aftermath']}"
    assert {name: finding[name] for name in expected.fields} == expected.fields
    assert [words for words in expected.says if words not in text] == [], text
    assert [words for words in expected.never if words in text] == []
    assert expected.at in finding["location"]["source"]
    assert expected.verified in (None, finding["fix"]["verified"])
    assert not re.search(FOREIGN_WORDS[framework], text)


def alone(folder, program):
    run = warm_plain(folder, program)
    return run.status, run.stdout


def assert_report(run, scenario, framework):
    report, findings = run.report, run.report["findings"]
    assert report["environment"]["internal_error"] is None
    assert (run.status, len(findings)) == (scenario.status, len(scenario.findings)), run.stderr
    for finding, expected in zip(findings, scenario.findings, strict=True):
        assert_is(finding, expected, framework)
    assert [(deed["action"], deed["step"]) for deed in report["interventions"]] == scenario.deeds
    assert scenario.tells in " ".join(run.stderr.split())
    assert scenario.prints in (None, run.stdout)
    assert scenario.clean_states in (None, len(list(run.folder.glob("out/last-clean*"))))
    assert scenario.saves in (None, sorted(path.name for path in run.folder.glob("saved/*")))


def assert_resumes(run, resuming, whole):
    if "LOAD" in resuming:
        lines = textwrap.dedent(run.finding["saved"].partition("\n")[2])
        resuming = resuming.replace("LOAD", lines)
    status, printed = alone(run.folder.parent, whole)
    assert (status, alone(run.folder, resuming)) == (0, (0, printed))


@pytest.mark.parametrize(("framework", "scenario"), list(cases()))
def test_scenario(tmp_path, framework, scenario):
    piece = PIECES[framework]
    program = piece + scenario.program
    policy = ["--on-fault", scenario.on_fault] if scenario.on_fault else []

    run = warm_watch(tmp_path / "watched", program, *policy, *scenario.options)

    assert_report(run, scenario, framework)
    if scenario.like or not policy:
        expected = alone(tmp_path, piece + (scenario.like or scenario.program))
        assert (run.status, run.stdout) == expected
        assert run.report["outcome"]["complete"]
    if any(found.verified for found in scenario.findings):
        status, printed = alone(tmp_path, with_edits(program, run.finding["fix"]["edits"]))
        assert status == 0 and not re.search("nan|inf", printed)
    if scenario.resumes:
        assert_resumes(run, *(piece + text for text in scenario.resumes))
    for number, text in enumerate(scenario.twins):
        twin = warm_watch(tmp_path / f"twin-{number}", piece + text)
        assert (twin.status, twin.alarms) == (0, []), twin.stderr
        assert [f["cause"] for f in twin.report["findings"] if "learning/" in f["rule"]] == []
        assert twin.report["outcome"]["complete"]
