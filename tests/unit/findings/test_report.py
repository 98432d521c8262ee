import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from firstfault.errors import UsageError
from firstfault.findings import Finding, Fix, Location, Related, Severity
from firstfault.findings.report import Outcome, Report, read_report, write_report

REPORT = Report(command="run", outcome=Outcome(status=0))
locations = st.builds(Location, st.text(), st.integers(1), st.none() | st.text())
findings = st.builds(
    Finding,
    rule=st.text(),
    severity=st.sampled_from(Severity),
    title=st.text(),
    cause=st.text(),
    step=st.none() | st.integers(0),
    location=st.none() | locations,
    related=st.lists(st.builds(Related, locations, st.text()), max_size=2).map(tuple),
    fix=st.none() | st.builds(Fix, st.text(), st.none() | st.booleans()),
    evidence=st.dictionaries(st.text(), st.lists(st.floats(), max_size=2), max_size=2),
)


@given(findings)
def test_finding_survives_strict_json(finding):
    stored = json.dumps(finding.to_json(), allow_nan=False)

    assert Finding.from_json(json.loads(stored)).to_json() == finding.to_json()


def test_second_report_in_one_folder_gets_another_name(tmp_path):
    names = [write_report(REPORT, tmp_path).name for _ in range(2)]

    assert names == ["report.json", "report-2.json"]


def test_failed_write_leaves_nothing(tmp_path):
    broken = Report(command="run", outcome=Outcome(status=0), environment={"last": object()})

    with pytest.raises(TypeError):
        write_report(broken, tmp_path)

    assert list(tmp_path.iterdir()) == []


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_report_that_an_editor_saved_again_opens(tmp_path, encoding):
    path = write_report(REPORT, tmp_path)
    path.write_text(path.read_text(), encoding=encoding, newline="\r\n")

    assert read_report(path) == REPORT


@pytest.mark.parametrize(
    ("text", "complaint"),
    [
        ("", "cut short"),
        ("[]", "not a firstfault report"),
        ('{"schema": 2}', "upgrade"),
        ('{"schema": 1, "outcome": 3}', "`outcome` is of type int"),
    ],
)
def test_bad_report_names_its_problem(tmp_path, text, complaint):
    (tmp_path / "report.json").write_text(text)

    with pytest.raises(UsageError, match=complaint):
        read_report(tmp_path)
