"""What a comparison checked, and the line that sums it up."""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping, Sequence

from firstfault.findings import Finding, Severity
from firstfault.findings.catalogue.divergence import RULES
from firstfault.findings.report import Check
from firstfault.observations.divergence import Comparison
from firstfault.rules import words
from firstfault.rules.divergence.phrases import at_output
from firstfault.rules.divergence.quantisation import scheme_of


def checks_of(comparison: Comparison, findings: Sequence[Finding]) -> tuple[Check, ...]:
    failed = {finding.rule for finding in findings}

    def check(rule: str) -> Check:
        if rule in failed:
            return Check(rule, "failed")
        if rule.partition("/")[2] in comparison.checked:
            return Check(rule, "passed")
        return Check(rule, "skipped", "this kind of comparison does not measure it")

    return tuple(check(rule.id) for rule in RULES)


def verdict(results: Mapping[str, Comparison], worst: str, findings: Sequence[Finding]) -> str:
    comparison = results[worst]
    is_clean = all(finding.severity is Severity.NOTE for finding in findings)
    has_grown = comparison.output.difference.error > comparison.limit and not comparison.ruling
    return words.sentences(
        f"{words.tally(findings) or 'no fault found'}.",
        _coverage(comparison),
        f"The worst of {len(results)} inputs is {worst}." if len(results) > 1 else None,
        at_output(comparison.output) if is_clean else None,
        "No small set of operations was found to cause that." if is_clean and has_grown else None,
        f"Not compared: {'; '.join(comparison.gaps)}." if comparison.gaps else None,
    )


def _coverage(comparison: Comparison) -> str:
    rows = comparison.operations
    if not rows:
        return "Compared the outputs only."
    measured = sum(bool(row.own or row.inherited) for row in rows)
    places = Counter(row.operation.ran_on for row in rows)
    where = ", ".join(f"{n:,} on {place}" for place, n in places.most_common())
    where = f"all on {next(iter(places))}" if len(places) == 1 else where
    if comparison.scheme:
        floor = words.percent(max(row.floor for row in rows))
        kind = f"{scheme_of(comparison.scheme)}: about {floor} of error each"
        return f"Compared {words.count(len(rows), 'quantised layer')} ({kind})."
    share = f"{measured:,} of " if measured < len(rows) else ""
    return f"Compared {share}{words.count(len(rows), 'operation')} ({where})."
