"""Show a stored report again, or write it in a form to share."""

from __future__ import annotations

import argparse
import json
from pathlib import Path

from firstfault.findings.report import read_report
from firstfault.render.markdown import markdown
from firstfault.render.sarif import sarif
from firstfault.render.summary import summary
from firstfault.render.terminal import Terminal


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "folders", nargs="+", type=Path, metavar="DIR", help="a run's folder, or its report.json"
    )
    formats = ["text", "markdown", "sarif", "json"]
    parser.add_argument("--format", choices=formats, default="text", help="what to print (text)")


def execute(options: argparse.Namespace) -> int:
    reports = [read_report(folder) for folder in options.folders]
    terminal = Terminal(stderr=False)
    if options.format == "markdown":
        terminal.write("\n\n".join(map(markdown, reports)))
    elif options.format == "sarif":
        terminal.write(json.dumps(sarif(reports), indent=2))
    elif options.format == "json":
        data = [report.to_json() for report in reports]
        terminal.write(json.dumps(data if len(data) > 1 else data[0], indent=2))
    else:
        for folder, report in zip(options.folders, reports, strict=True):
            for finding in report.findings:
                terminal.show_finding(finding, folder if folder.is_dir() else folder.parent)
            terminal.say(f"{summary(report)} Report: {folder}")
    return 0
