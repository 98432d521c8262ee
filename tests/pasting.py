"""Do to a script what its printed fix says, as a person would."""

import re
import textwrap

ORDER = re.compile(
    r"(Replace|Before|After)\s+lines?\s+(\d+)(?:\s+to\s+(\d+))?,?\s+(?:with|add):\n((?: {13}.*\n)+)"
)


def pasted(source, printed):
    action, first, last, code = ORDER.search(printed[printed.index("\nfix ") :]).groups()
    lines, first, last = source.splitlines(keepends=True), int(first), int(last or first)
    indent = re.match(" *", lines[first - 1])[0]
    start, end = {"Replace": (first - 1, last), "Before": (first - 1, first - 1)}.get(
        action, (first, first)
    )
    lines[start:end] = [textwrap.indent(textwrap.dedent(code), indent)]
    return "".join(lines)
