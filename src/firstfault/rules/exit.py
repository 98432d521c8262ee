"""A command that failed under `doctor`, where nothing in the installation accounts for it."""

from __future__ import annotations

from firstfault.findings import Finding, Fix, Severity
from firstfault.rules import words
from firstfault.rules.messages import meanings

_LONGEST_QUOTE = 300


def judge_exit(status: int, signal: str | None, last_words: str, *, is_python: bool) -> Finding:
    known = next(iter(meanings(last_words)), None)
    quote = " ".join(last_words.split())
    if len(quote) > _LONGEST_QUOTE:  # The cut may part a secret from its name.
        quote = quote[:_LONGEST_QUOTE].rpartition(" ")[0] + " ..."
    ending = f"died of {signal}" if signal else f"failed with status {status}"
    follow = "If it comes from PyTorch or Paddle, `firstfault run -- COMMAND` may find its cause."
    return Finding(
        rule="crash/exit",
        severity=Severity.ERROR,
        title=f"the command {ending}: {known.title}" if known else f"the command {ending}",
        cause=words.sentences(
            known.meaning if known else "No library, package or limit was found to be the cause.",
            f"It ended with: {quote}" if quote else "It printed nothing.",
        ),
        fix=Fix(
            words.sentences(
                known.advice if known else "Start from the program's own output.",
                follow if is_python else None,
            )
        ),
        evidence={"status": status, "signal": signal},
    )
