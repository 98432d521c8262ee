"""Markdown, SARIF and JSON, in which users' text stays text."""

import json
import os
from dataclasses import replace

import jsonschema
import pytest
from hypothesis import given
from hypothesis import strategies as st
from markdown_it import MarkdownIt
from support.harness import ROOT, firstfault
from support.workshop import require

from firstfault.findings import Location
from firstfault.findings.report import Outcome, read_report
from firstfault.render.html import Run, html
from firstfault.render.markdown import markdown
from firstfault.render.sarif import sarif

STORED = ROOT / "tests/formats/report-1.json"
REPORT = read_report(STORED)
MARKUP = [
    "```",
    "````",
    "\n",
    "\r",
    "~~~",
    "</details>",
    "<img src=x>",
    "[a](b)",
    "# ",
    "@all",
    " ",
]


def with_text(text):
    finding = replace(REPORT.findings[0], title=text, cause=text, location=Location(text, 1, text))
    return replace(REPORT, findings=(finding,), environment={"command": [text], text: "x"})


def structure(report):
    tokens = MarkdownIt().parse(markdown(report))
    return [(token.type, None if token.type == "fence" else token.content) for token in tokens]


@given(st.lists(st.sampled_from(MARKUP), min_size=1).map("".join))
def test_no_text_changes_the_structure_of_the_markdown(text):
    assert structure(with_text(text)) == structure(with_text("plain"))


def test_markdown_has_the_finding_and_the_versions(tmp_path):
    printed = firstfault(tmp_path, "report", STORED, "--format", "markdown").stdout

    assert "gradient explodes" in printed and "libraries: torch 2.13.0+cpu" in printed


def test_sarif_has_the_rule_and_the_span(tmp_path):
    log = json.loads(firstfault(tmp_path, "report", "--format", "sarif", STORED).stdout)

    ((result,),) = (run["results"] for run in log["runs"])
    assert (log["version"], result["ruleId"], result["level"]) == (
        "2.1.0",
        "nonfinite/backward",
        "error",
    )
    assert result["locations"][0]["physicalLocation"] == {
        "artifactLocation": {"uri": "examples/translate.py"},
        "region": {"startLine": 25, "startColumn": 21, "endColumn": 46},
    }


@pytest.mark.parametrize(
    ("evidence", "environment", "uri"),
    [
        ({"file": "lib/a.jar!/linux/liba.so"}, {"examined": {"paths": ["lib"]}}, "lib/a.jar"),
        ({"file": "the program"}, {"examined": {"paths": ["my env"]}}, "my%20env"),
        ({}, {"comparison": {"subject": "a.onnx", "candidate": "b.onnx"}}, "b.onnx"),
        ({}, {"comparison": {"subject": "model.py:build", "candidate": "float16"}}, "model.py"),
        ({}, {"command": ["torchrun", "--log=a.py", "train.py"]}, "train.py"),
        ({}, {"command": None, "executable": "/env/bin/python"}, "file:///env/bin/python"),
        ({"file": 3}, {"comparison": [], "command": 3}, "report.json"),
    ],
)
def test_sarif_result_without_a_line_points_at_the_nearest_file(evidence, environment, uri):
    finding = replace(REPORT.findings[0], location=None, related=(), evidence=evidence)

    log = sarif([replace(REPORT, findings=(finding,), environment=environment)])

    (place,) = log["runs"][0]["results"][0]["locations"]
    assert place["physicalLocation"]["artifactLocation"]["uri"] == uri


def test_sarif_makes_no_link_or_placeholder_of_users_text():
    result = sarif([with_text("/a b/f[0](1){0}#.py")])["runs"][0]["results"][0]

    assert result["message"]["text"].startswith("/a b/f[0] (1){{0}}#.py")
    uri = result["locations"][0]["physicalLocation"]["artifactLocation"]["uri"]
    assert uri == "file:///a%20b/f%5B0%5D%281%29%7B0%7D%23.py"


@pytest.mark.parametrize("name", ["é.py", "é.py".encode().decode("ascii", "surrogateescape")])
def test_sarif_names_a_file_alike_in_any_locale(name):
    (place,) = sarif([with_text(name)])["runs"][0]["results"][0]["locations"]

    assert place["physicalLocation"]["artifactLocation"]["uri"] == "%C3%A9.py"


def test_sarif_validates_against_the_schema():
    require(path := os.environ.get("FIRSTFAULT_TEST_SARIF_SCHEMA"), "the SARIF schema")
    with open(path, "rb") as file:
        schema = json.load(file)
    log = sarif([REPORT, read_report(STORED.parent / "run-1"), with_text("/a b/é{0}")])

    jsonschema.validate(log, schema)
    with pytest.raises(jsonschema.ValidationError):
        jsonschema.validate({**log, "version": "2"}, schema)


def test_json_is_the_report(tmp_path):
    printed = firstfault(tmp_path, "report", STORED, "--format", "json").stdout

    assert json.loads(printed) == REPORT.to_json()


def test_replay_that_ran_nothing_is_not_said_to_have_reproduced():
    report = replace(REPORT, command="replay", outcome=Outcome(status=1), findings=())

    assert "nothing was run again" in markdown(report) and "reproduced" not in markdown(report)


def every_form(report):
    return [html([Run(STORED.parent, report)]), markdown(report), json.dumps(sarif([report]))]


@pytest.mark.parametrize(
    ("outcome", "said"),
    [
        (Outcome(status=0, complete=True), "no fault found"),
        (Outcome(status=0), "Watched"),
        (Outcome(status=3, complete=True), "ended with status 3"),
        (Outcome(status=143, signal="SIGTERM", complete=True), "ended with SIGTERM"),
        (Outcome(status=None, state="running"), "has not ended"),
        (Outcome(status=None, state="cut-off"), "was cut off"),
        (Outcome(status=1, failed_gate=True), "fails --fail-on"),
        (Outcome(status=1, complete=True, exception={"type": "E", "message": "lost"}), "E: lost"),
        (Outcome(status=0, complete=True, exception={"type": "E", "ended": "thread"}), "threads"),
    ],
)
def test_only_a_run_that_was_watched_to_a_good_end_is_called_clean(outcome, said):
    for text in every_form(replace(REPORT, outcome=outcome, findings=())):
        assert said in text
        assert ("no fault found" in text) == (said == "no fault found")


def test_secret_in_a_report_of_an_earlier_version_is_not_shown(tmp_path):
    stored = REPORT.to_json()
    stored["environment"]["command"] += ["--passphrase", "swordfish"]
    (tmp_path / "report.json").write_text(json.dumps(stored))

    assert (
        "--passphrase <hidden>" in firstfault(tmp_path, "report", ".", "--format=markdown").stdout
    )
