"""Show a stored report again, merge those of a job's nodes, or write a form to share."""

from __future__ import annotations

import argparse
import json
from pathlib import Path

from firstfault.render.html import Run, html
from firstfault.render.markdown import markdown
from firstfault.render.sarif import sarif
from firstfault.render.summary import summary
from firstfault.render.terminal import Terminal
from firstfault.storage.curves import read_curves


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "folders", nargs="+", type=Path, metavar="DIR", help="a run's folder, or its report.json"
    )
    formats = ["text", "html", "markdown", "sarif", "json"]
    parser.add_argument("--format", choices=formats, default="text", help="what to print (text)")


def execute(options: argparse.Namespace) -> int:
    from firstfault.launch import merging
    from firstfault.launch.redaction import redact_stored
    from firstfault.launch.unfinished import read_latest

    stored = [
        (p if p.is_dir() else p.parent, redact_stored(read_latest(p))) for p in options.folders
    ]
    given = {id(report): path for path, (_, report) in zip(options.folders, stored, strict=True)}
    jobs = merging.by_job(stored)
    folders, reports = map(list, zip(*map(merging.merged, jobs), strict=True))
    terminal = Terminal(stderr=False)
    if options.format == "html":
        runs = [Run(f, report, read_curves(f)) for f, report in zip(folders, reports, strict=True)]
        terminal.write(html(runs))
    elif options.format == "markdown":
        terminal.write("\n\n".join(map(markdown, reports)))
    elif options.format == "sarif":
        terminal.write(json.dumps(sarif(reports), indent=2))
    elif options.format == "json":
        data = [report.to_json() for report in reports]
        terminal.write(json.dumps(data if len(data) > 1 else data[0], indent=2))
    else:
        for nodes, folder, report in zip(jobs, folders, reports, strict=True):
            for finding in report.findings:
                terminal.show_finding(finding, folder)
            source = (
                f"Merged from {len(nodes)} nodes." if nodes[1:] else f"Report: {given[id(report)]}"
            )
            terminal.say(f"{summary(report)} {source}")
    return 0
