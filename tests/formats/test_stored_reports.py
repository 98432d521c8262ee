"""Reports of every released format open whole. The files here never change."""

import json
from pathlib import Path

import pytest

from firstfault.findings.report import SCHEMA, read_report


def contains(whole, part):
    if isinstance(part, dict):
        return all(key in whole and contains(whole[key], value) for key, value in part.items())
    if isinstance(part, list):
        return len(whole) == len(part) and all(map(contains, whole, part))
    return whole == part


@pytest.mark.parametrize("schema", range(1, SCHEMA + 1))
@pytest.mark.parametrize("name", ["report-{}.json", "run-{}/report.json"])
def test_report_loses_nothing(schema, name):
    path = Path(__file__).parent / name.format(schema)
    stored = json.loads(path.read_text())

    assert stored.pop("schema") == schema
    assert contains(read_report(path).to_json(), stored)
