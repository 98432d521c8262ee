"""What came of running a comparison's capsule again."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from firstfault.findings import Finding
from firstfault.observations.divergence import Difference
from firstfault.rules.divergence.phrases import amount


def replayed(finding: Finding, answer: Mapping[str, Any]) -> Finding:
    """`reproduced` is None where there was nothing to run."""
    then, now = (answer.get(key) and amount(Difference(**answer[key])) for key in ("then", "now"))
    reproduced = answer.get("reproduced")
    if reproduced is None:
        outcome = (
            "Nothing was run again, since only tensors are stored. Against the reference's "
            f"result, the candidate's {then}."
        )
    elif "raises" in answer:
        outcome = f"Reproduced: on its stored operands it raises {answer['raises']}."
    elif now is None:
        outcome = "Did not reproduce: it raised in the comparison, and here it does not."
    else:
        outcome = (
            f"{'Reproduced' if reproduced else 'Did not reproduce'}: against the reference's "
            f"stored result, the one computed here {now}; the one from the comparison {then}."
        )
    measured = {key: answer.get(key) for key in ("then", "now", "raises")}
    evidence = {**finding.evidence, "replay": measured}
    return replace(finding, reproduced=reproduced, aftermath=outcome, evidence=evidence)
