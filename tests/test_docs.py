"""The docs show what the product does today."""

import re
import shlex
import shutil

import pytest
from support.harness import ROOT, execute, firstfault, warm_python
from support.jobs import LOOPBACK
from support.pages import assert_shows, examples
from support.workshop import tool

from firstfault.findings.catalogue import RULES

PAGES = [*sorted(ROOT.glob("*.md")), *sorted(ROOT.glob("docs/*.md"))]
SYMPTOMS = (ROOT / "docs/symptoms.md").read_text()
SYMPTOM_EXAMPLES = re.findall(r"```sh\n([^`]*)```\s*```text\n(.*?)```", SYMPTOMS, re.DOTALL)


def anchors(text):
    """Of a page's headings, as GitHub makes them."""
    prose = re.sub(r"```.*?```", "", text, flags=re.DOTALL)
    headings = re.findall(r"^#+ (.*)", prose.lower(), re.MULTILINE)
    return [re.sub(r"[^\w -]", "", heading).replace(" ", "-") for heading in headings]


def warm_firstfault(folder, command, *arguments):
    """Any command, without the seconds that importing PyTorch takes."""
    if command == "run":
        return firstfault(folder, "run", "--python", warm_python(1), *arguments, **LOOPBACK)
    if command == "diff":
        return firstfault(folder, "diff", "--", warm_python(1), *arguments)
    (folder / "main.py").write_text("import firstfault.__main__")
    return execute([warm_python(1), "main.py", command, *arguments], folder)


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


@pytest.mark.parametrize(
    ("command", "shown"),
    SYMPTOM_EXAMPLES,
    ids=[command.rpartition("/")[2].strip() for command, _ in SYMPTOM_EXAMPLES],
)
def test_symptoms_page_shows_what_its_commands_print(tmp_path, command, shown):
    if "broken_import" in command:
        tool("cc")
    shutil.copytree(ROOT / "examples", tmp_path / "examples")

    run = warm_firstfault(tmp_path, *shlex.split(command)[1:])

    assert_shows(shown, run.stdout + run.stderr)


def test_every_symptom_has_a_row_and_a_tested_example():
    rows = re.findall(r"^\| \[.*?\]\(#(.*?)\)", SYMPTOMS, re.MULTILINE)

    assert [*rows, "something-else"] == anchors(SYMPTOMS)[1:]
    assert len(rows) <= len(SYMPTOM_EXAMPLES) == SYMPTOMS.count("```text")


def test_fixes_page_shows_the_fix_of_its_example(tmp_path):
    shown = re.search(r"```text\n(.*?)```", (ROOT / "docs/fixes.md").read_text(), re.DOTALL)[1]

    run = warm_firstfault(tmp_path, "run", ROOT / "examples/symptoms/nan_loss.py")

    assert_shows(shown, run.stderr)


@pytest.mark.parametrize(("name", "number"), [("memory", 0), ("memory", 1), ("exceptions", 0)])
def test_page_shows_what_its_command_prints(tmp_path, name, number):
    page = (ROOT / f"docs/{name}.md").read_text()
    command, shown = re.findall(r"```sh\n([^`]*)```\s*```text\n(.*?)```", page, re.DOTALL)[number]
    shutil.copytree(ROOT / "examples", tmp_path / "examples")

    run = warm_firstfault(tmp_path, *shlex.split(command)[1:])

    assert_shows(shown, run.stderr)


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
    def leads_somewhere(link):
        file, _, anchor = link.partition("#")
        target = page.parent / file if file else page
        return target.exists() and (not anchor or anchor in anchors(target.read_text()))

    links = re.findall(r"\]\((?!https:)([^):]+)\)", page.read_text())

    assert [link for link in links if not leads_somewhere(link)] == []
