"""A native error that was decoded, and whose cause was not found on this machine."""

from __future__ import annotations

from firstfault.findings import Finding, Fix, Severity
from firstfault.observations.cpu import Probe
from firstfault.observations.symptom import Symptom
from firstfault.rules import words

_LONGEST_QUOTE = 300


def judge_symptom(symptom: Symptom, checked: str | None, verified: bool | None = None) -> Finding:
    """`checked` says what was examined in vain."""
    return Finding(
        rule=symptom.rule,
        severity=Severity.ERROR,
        title=symptom.title,
        cause=words.sentences(
            symptom.file and f"That was reported of {symptom.file}.", symptom.meaning, checked
        ),
        op=symptom.code or symptom.clue,
        fix=Fix(symptom.advice, verified),
        evidence={"source": symptom.source, "code": symptom.number, "name": symptom.code},
    )


def judge_exception(probe: Probe) -> Finding:
    """A library raised in a probe, with words that name no native cause."""
    lines = [line.strip() for line in probe.detail.splitlines() if line.strip()]
    name = probe.name.split()[0]
    return Finding(
        rule="library/load-failure",
        severity=Severity.ERROR,
        title=f"{name} is installed and does not work",
        cause=(
            "A child process that loaded it and tried one small sum ended with: "
            + " ... ".join(dict.fromkeys([lines[0], lines[-1]]))[:_LONGEST_QUOTE]
        ),
        module=name,
        fix=Fix(f"Reinstall {name} together with what it requires."),
        reproduced=True,
    )
