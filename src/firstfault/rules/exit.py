"""A command that failed under `doctor`, where nothing in the installation accounts for it."""

from __future__ import annotations

import re
import shlex

from firstfault.findings import Finding, Fix, Severity
from firstfault.rules import words
from firstfault.rules.messages import Meaning, meanings

_LONGEST_QUOTE = 300


def judge_exit(
    status: int, signal: str | None, last_words: str, interpreter: str | None
) -> Finding:
    known = next(iter(meanings(last_words)), None) or _absent_module(last_words, interpreter)
    quote = " ".join(last_words.split())
    if len(quote) > _LONGEST_QUOTE:  # The cut may part a secret from its name.
        quote = quote[:_LONGEST_QUOTE].rpartition(" ")[0] + " ..."
    ending = f"died of {signal}" if signal else f"failed with status {status}"
    follow = "`firstfault run -- COMMAND` names the line, and follows it back to its cause."
    return Finding(
        rule="crash/exit",
        severity=Severity.ERROR,
        title=f"the command {ending}: {known.title}" if known else f"the command {ending}",
        cause=words.sentences(
            known.meaning if known else "No library, package or limit was found to be the cause.",
            f"It ended with: {quote}" if quote else "It printed nothing.",
        ),
        fix=Fix(
            words.sentences(known and known.advice, None if known and not known.rule else follow)
            if interpreter
            else "Start from the program's own output."
        ),
        evidence={"status": status, "signal": signal},
    )


def _absent_module(last_words: str, interpreter: str | None) -> Meaning | None:
    found = re.search(r"ModuleNotFoundError: No module named '(\w+)'", last_words)
    if not (found and interpreter):
        return None
    return Meaning(
        rule="",  # `run` would say no more.
        title=f"its Python has no module `{found[1]}`",
        meaning=f"It ran {interpreter}, and nothing on that one's path has that name.",
        advice=(
            f"If it is a package's, install that with `{shlex.quote(interpreter)} -m pip`: a bare "
            "`pip` may be another environment's."
        ),
    )
