"""Show a stored report again."""

from __future__ import annotations

import argparse
from pathlib import Path

from firstfault.findings.report import read_report
from firstfault.render.summary import summary
from firstfault.render.terminal import Terminal


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "folders", nargs="+", type=Path, metavar="DIR", help="a run's folder, or its report.json"
    )


def execute(options: argparse.Namespace) -> int:
    reports = [(folder, read_report(folder)) for folder in options.folders]
    terminal = Terminal(stderr=False)
    for folder, report in reports:
        for finding in report.findings:
            terminal.show_finding(finding)
        terminal.say(f"{summary(report)} Report: {folder}")
    return 0
