"""Run many Paddle programs under one `firstfault run`, each in a process of its own.

In a faulty program, comments say what belongs to the line of code above them. `# expect: RULE |
WORDS | ...` marks the line that is blamed, and `# related:` one that is shown beside it. `# fixed:`
and `# alike:` lines replace it in the fixed twin and in the healthy look-alike.
"""

import json
import re
import shutil
from dataclasses import dataclass
from pathlib import Path

from support.harness import PADDLE, Run, execute, firstfault, warm_python

PROGRAMS = Path(__file__).parent / "programs"
_DIRECTIVE = re.compile(r"( *)# (expect|related|fixed|alike): (.*)")


def sources(kind):
    return {path.stem: path.read_text() for path in sorted((PROGRAMS / kind).glob("*.py"))}


def _directives(source):
    """Each with the number of its line of code."""
    code_line = 0
    for number, line in enumerate(source.splitlines(), 1):
        if found := _DIRECTIVE.fullmatch(line):
            yield code_line, found[2], found[3]
        else:
            code_line = number


def expectation(source):
    line, kind, text = next(d for d in _directives(source) if d[1] in ("expect", "related"))
    rule, *words = text.split(" | ")
    return line, kind, rule, words


def variant(source, kind):
    """None if the program has no such twin."""
    lines, changes = source.splitlines(), {}
    for number, directive, text in _directives(source):
        if directive == kind:
            changes.setdefault(number - 1, []).append(text)
    for place, texts in changes.items():
        indent = re.match(" *", lines[place])[0]
        lines[place] = "\n".join(indent + text for text in texts)
    return "\n".join(lines) + "\n" if changes else None


@dataclass
class Batch:
    run: Run

    def status(self, name):
        return json.loads((self.run.folder / "statuses.json").read_text())[name]

    def output(self, name):
        return (self.run.folder / f"{name}.out").read_text()

    def findings(self, name):
        def is_own(finding):
            places = filter(None, [finding["location"], *finding["related"]])
            return any(place["file"] == f"{name}.py" for place in places)

        return list(filter(is_own, self.run.report["findings"]))

    def alarms(self, name):
        return [finding for finding in self.findings(name) if finding["severity"] != "note"]


def lay_out(folder, programs):
    folder.mkdir(parents=True, exist_ok=True)
    for helper in ("toy.py", "each.py"):
        shutil.copy(PROGRAMS / helper, folder)
    for name, source in programs.items():
        (folder / f"{name}.py").write_text(source)
    return ["each.py", *(f"{name}.py" for name in programs)]


def watch_all(folder, programs, *options, afresh=False):
    """`afresh` has firstfault arrive before Paddle, as it does for a user."""
    python = [] if afresh else ["--python", warm_python(1, PADDLE)]
    run = firstfault(folder, "run", "--out", "out", *python, *options, *lay_out(folder, programs))
    assert run.report["environment"]["internal_error"] is None, run.report["environment"]
    return Batch(run)


def run_all(folder, programs):
    return Batch(execute([warm_python(1, PADDLE), *lay_out(folder, programs)], folder))
