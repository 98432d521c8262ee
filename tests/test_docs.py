"""The docs show what the product does today."""

import re
import shutil

import pytest
from support.harness import ROOT, firstfault, warm_python
from support.pages import assert_shows, examples

from firstfault.findings.catalogue import RULES

PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]


def without_numbers(text):
    """Their last digits, and with them the line breaks, depend on the CPU."""
    return re.sub(r"\d[\d.e+-]*", "N", text).split()


def test_readme_shows_the_finding_of_its_example(tmp_path):
    shown = re.search(r"```text\n(error\[.*?)```", (ROOT / "README.md").read_text(), re.DOTALL)[1]

    shutil.copytree(ROOT / "examples", tmp_path / "examples")

    run = firstfault(tmp_path, "run", "examples/translate.py")

    assert run.status == 0
    assert without_numbers(run.stderr.rpartition("firstfault: ")[0]) == without_numbers(shown)


@pytest.mark.parametrize(("thread", "block"), [("translator", 0), ("RoBERTa", 0), ("RoBERTa", 1)])
def test_threads_page_shows_what_its_commands_print(tmp_path, thread, block):
    commands, shown = examples(thread)[block]
    shutil.copytree(ROOT / "examples", tmp_path / "examples")
    python = ["--python", warm_python(1)] if thread == "RoBERTa" else []

    runs = [firstfault(tmp_path, "run", *python, *words[2:]) for words in commands]

    assert_shows(shown, "".join(run.stderr for run in runs))


def test_rules_page_is_the_catalogue(tmp_path):
    printed = firstfault(tmp_path, "explain", "--markdown").stdout

    assert printed == (ROOT / "docs/rules.md").read_text()


def test_explain_prints_one_rule_or_lists_a_family(tmp_path):
    rule = firstfault(tmp_path, "explain", "index/position").stdout
    family = firstfault(tmp_path, "explain", "crash").stdout

    assert "padding_idx + 1" in rule and "Fixed:" in rule
    assert [line.split()[0] for line in family.splitlines()] == [r for r in RULES if "crash/" in r]


def test_every_option_of_run_is_documented(tmp_path):
    options = set(re.findall(r"--[a-z][a-z-]+", firstfault(tmp_path, "run", "--help").stdout))

    documented = set(re.findall(r"--[a-z][a-z-]+", (ROOT / "docs/run.md").read_text()))
    assert options - documented <= {"--help"}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    targets = re.findall(r"\]\((?!https:)([^)#:]+)[^)]*\)", page.read_text())

    assert [target for target in targets if not (page.parent / target).exists()] == []
