"""The rule catalogue, for the terminal and for the docs."""

from __future__ import annotations

import textwrap
from collections.abc import Sequence

from firstfault.findings.catalogue import Rule

_WIDTH = 100


def listing(rules: Sequence[Rule]) -> str:
    width = max(len(rule.id) for rule in rules)
    return "\n".join(f"{rule.id:<{width}}  {rule.summary}" for rule in rules)


def explanation(rule: Rule) -> str:
    parts = [f"{rule.id}: {rule.summary}", _fill(rule.details)]
    for heading, code in (("Faulty", rule.faulty), ("Fixed", rule.fixed)):
        if code:
            parts.append(f"{heading}:\n{textwrap.indent(code, '    ')}")
    return "\n\n".join([*parts, _fill(f"Limits: {rule.limits}")])


def markdown(rules: Sequence[Rule]) -> str:
    rows = (f"| [`{r.id}`](#{r.id.replace('/', '')}) | {r.summary} |" for r in rules)
    parts = [
        "# Rules",
        "`firstfault explain RULE` prints the same text. This page is the output of\n"
        "`firstfault explain --markdown`.",
        "\n".join(["| Rule | Finds |", "|---|---|", *rows]),
    ]
    for rule in rules:
        parts += [f"## {rule.id}", _fill(rule.details)]
        if rule.faulty:
            examples = f"# Faulty\n{rule.faulty}\n\n# Fixed\n{rule.fixed}"
            parts.append(f"```{rule.language}\n{examples}\n```")
        parts.append(_fill(f"**Limits.** {rule.limits}"))
    return "\n\n".join(parts)


def _fill(text: str) -> str:
    return textwrap.fill(text, _WIDTH, break_long_words=False, break_on_hyphens=False)
