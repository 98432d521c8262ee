"""Reproduce a fault from its capsule, without the program or its data."""

from __future__ import annotations

import argparse
from pathlib import Path

from firstfault.launch import output_folder
from firstfault.launch.command import interpreter
from firstfault.render.summary import summary
from firstfault.render.terminal import Terminal
from firstfault.storage.capsule_folder import read_capsule


def configure(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--out", metavar="DIR", type=Path, help="folder for report.json (.firstfault/run-N)")
    add("--python", metavar="PATH", help="an interpreter that has the capsule's framework")
    add("capsule", metavar="CAPSULE", type=Path, help="the capsule's folder")


def execute(options: argparse.Namespace) -> int:
    from firstfault.launch.replay import replay

    capsule, python = read_capsule(options.capsule), interpreter(options.python)
    folder = output_folder.prepare(options.out)
    report = replay(capsule, options.capsule, python)
    terminal = Terminal(stderr=True)
    terminal.show_finding(report.findings[0])
    terminal.say(f"{summary(report)} {output_folder.store(report, folder)}")
    return report.outcome.exit_status
