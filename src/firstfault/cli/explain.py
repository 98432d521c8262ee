"""Explain a rule or a family of rules; with no argument, list them."""

from __future__ import annotations

import argparse

from firstfault.findings.catalogue import RULES, named
from firstfault.render import rules
from firstfault.render.terminal import Terminal


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("rule", nargs="?", metavar="RULE", help="such as nonfinite/backward")
    parser.add_argument("--markdown", action="store_true", help="print it as Markdown")


def execute(options: argparse.Namespace) -> int:
    asked = (options.rule or "").strip().lower()
    chosen = named(options.rule) if asked else list(RULES.values())
    if options.markdown:
        text = rules.markdown(chosen)
    else:
        text = rules.explanation(chosen[0]) if asked in RULES else rules.listing(chosen)
    Terminal(stderr=False).write(text)
    return 0
