"""Every rule, once. `firstfault explain`, the report's checks and docs/rules.md all read this."""

from __future__ import annotations

import difflib

from firstfault.errors import UsageError
from firstfault.findings.catalogue import (
    crash,
    data,
    difference,
    distributed,
    divergence,
    exception,
    index,
    ineffective,
    leak,
    learning,
    memory,
    misuse,
    native,
    nonfinite,
    package,
    tuning,
)
from firstfault.findings.catalogue.rule import Needs, Rule

__all__ = ["RULES", "Needs", "Rule", "named"]

_FAMILIES = (
    nonfinite,
    index,
    exception,
    data,
    crash,
    memory,
    ineffective,
    misuse,
    leak,
    learning,
    tuning,
    distributed,
    difference,
    divergence,
    package,
    native,
)
RULES: dict[str, Rule] = {rule.id: rule for family in _FAMILIES for rule in family.RULES}


def named(name: str, source: str = "") -> list[Rule]:
    """The rule with this id, or all of this family. `source` says where the name was written."""
    asked = name.strip().lower()
    if chosen := [rule for rule in RULES.values() if asked in (rule.id, rule.family)]:
        return chosen
    spellings = {
        spelling: rule.id
        for rule in RULES.values()
        for spelling in (rule.id, rule.id.partition("/")[2])
    }
    spellings |= {rule.family: rule.family for rule in RULES.values()}
    close = difflib.get_close_matches(asked, spellings, n=1, cutoff=0.5)
    hint = f"did you mean {spellings[close[0]]}?" if close else "`firstfault explain` lists them"
    raise UsageError(f"{source and source + ': '}there is no rule {name}; {hint}")
