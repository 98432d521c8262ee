"""Explain a rule or a family of rules; with no argument, list them."""

from __future__ import annotations

import argparse
import difflib

from firstfault.errors import UsageError
from firstfault.findings.catalogue import RULES
from firstfault.render import rules
from firstfault.render.terminal import Terminal


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("rule", nargs="?", metavar="RULE", help="such as nonfinite/backward")
    parser.add_argument("--markdown", action="store_true", help="print it as Markdown")


def execute(options: argparse.Namespace) -> int:
    asked = (options.rule or "").strip().lower()
    chosen = [rule for rule in RULES.values() if asked in ("", rule.id, rule.family)]
    if not chosen:
        close = difflib.get_close_matches(asked, RULES, n=1, cutoff=0.5)
        hint = f"did you mean {close[0]}?" if close else "`firstfault explain` lists them"
        raise UsageError(f"there is no rule {options.rule}; {hint}")
    if options.markdown:
        text = rules.markdown(chosen)
    else:
        text = rules.explanation(chosen[0]) if asked in RULES else rules.listing(chosen)
    Terminal(stderr=False).write(text)
    return 0
