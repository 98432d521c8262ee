"""Hold the output that docs/threads.md shows against that of a real run."""

import re
import shlex

from support.harness import ROOT


def examples(heading):
    """Each block of output under this heading, with the commands of the block before it."""
    sections = (ROOT / "docs/threads.md").read_text().split("\n## ")
    (section,) = (text for text in sections if heading in text.partition("\n")[0])
    pairs = re.findall(r"```sh\n([^`]*)```\s*```text\n(.*?)```", section, re.DOTALL)
    return [(list(map(shlex.split, commands.splitlines())), shown) for commands, shown in pairs]


def assert_shows(shown, printed):
    """The parts between the cuts, in their order. Figures and line breaks depend on the CPU."""

    def words(text):
        return " ".join(re.sub(r"\[[\d, ]+\]|-?\d(?:[\d.e+-]*\d)?%?", "N", text).split())

    rest = words(printed)
    for part in filter(None, map(words, shown.split("...\n"))):
        assert part in rest
        rest = rest.partition(part)[2]
