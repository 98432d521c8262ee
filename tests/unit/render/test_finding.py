from dataclasses import replace
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from firstfault.findings import Location
from firstfault.findings.report import read_report
from firstfault.render.finding import finding_lines
from firstfault.render.terminal import Terminal

HERE = Path(__file__).parent
FINDING = read_report(HERE.parents[1] / "formats/report-1.json").findings[0]


def shown(finding, width):
    return ["".join(text for text, _ in line) for line in finding_lines(finding, width)]


@pytest.mark.parametrize("width", [60, 100])
def test_finding_reads_as_expected(width):
    expected = (HERE / "expected" / f"finding-{width}.txt").read_text()

    assert shown(FINDING, width) == expected.splitlines()


@given(length=st.integers(1, 400), start=st.integers(0, 399))
def test_marker_stays_under_its_expression_in_a_long_line(length, start):
    start %= length
    source = "a" * start + "X" + "b" * (length - start - 1)
    finding = replace(FINDING, location=Location("f.py", 7, source, start, start + 1), related=())

    code, marker = shown(finding, 80)[2:4]

    assert len(code) <= 80
    assert code[marker.index("^")] == "X"


@pytest.mark.parametrize(("name", "cells"), [("损失", 4), ("e\u0301", 1), ("é", 1)])
def test_marker_counts_the_cells_of_a_terminal(name, cells):
    source = f"{name} = X"
    place = Location("f.py", 7, source, len(source) - 1, len(source))

    marker = shown(replace(FINDING, location=place, related=()), 80)[3]

    assert marker.index("^") == len("7 | ") + cells + len(" = ")


@pytest.mark.parametrize("colour", ["", "1"])
def test_users_text_is_neither_markup_nor_escape_codes(capsys, monkeypatch, colour):
    monkeypatch.setenv("FORCE_COLOR", colour)

    Terminal(stderr=False).show_finding(replace(FINDING, title="[word, context] [/bold] \x1b[2J"))

    assert "[word, context] [/bold] \\x1b[2J" in capsys.readouterr().out
