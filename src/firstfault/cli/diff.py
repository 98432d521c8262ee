"""Find the update at which two training runs part, and why."""

from __future__ import annotations

import argparse
import os
import signal
import sys
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING

from firstfault.cli.arguments import count
from firstfault.errors import UsageError
from firstfault.launch import command as commands
from firstfault.launch import output_folder
from firstfault.render.terminal import Terminal

if TYPE_CHECKING:
    from firstfault.diff.results import Result

_WARNING = (
    "running both programs, at least twice if they differ. They write what they always write; "
    "their output goes to {}."
)


def configure(parser: argparse.ArgumentParser) -> None:
    parser.usage = (
        "%(prog)s [OPTIONS] BEFORE AFTER [ARGS...] | SCRIPT [ARGS...] | -m MODULE [ARGS...] "
        "| -- COMMAND..."
    )
    parser.epilog = "BEFORE and AFTER are two scripts, or the folders of two stored runs."
    add = parser.add_argument
    add("--rev", metavar="COMMIT", help="run this commit against the working tree")
    add("--python", metavar="PATH", help="run the earlier program with this interpreter")
    add("--updates", metavar="N", type=count, help="compare no more than N updates (all)")
    add("--out", metavar="DIR", type=Path, help="folder for the report (.firstfault/run-N)")
    add("-m", dest="module", nargs=argparse.REMAINDER, help="run a module, as `python -m` does")
    add("target", nargs=argparse.REMAINDER, help=argparse.SUPPRESS)


def execute(options: argparse.Namespace) -> int:
    from firstfault.diff import folders, stored

    target = options.target
    if options.module or not target or target[0] == "--" or _is_program(target[0]):
        return _run_both(options)
    for path in target[:2]:
        if not os.path.exists(path):
            raise UsageError(f"no such script or folder: {path}")
    if len(target) != 2 or _is_program(target[1]):
        raise UsageError(f"{target[0]} is no script; for stored runs give two, after any option")
    if options.rev or options.python or options.updates:
        raise UsageError("--rev, --python and --updates are for programs, not for stored runs")
    before, after = (folders.load(Path(path)) for path in target)
    result = stored.diff(before, after)
    named = {"before": before.command, "after": after.command}
    return _report(lambda: result, named, output_folder.prepare(options.out))


def _is_program(path: str) -> bool:
    if os.path.isdir(path):
        return os.path.isfile(os.path.join(path, "__main__.py"))
    return path.endswith((".py", ".sh")) or (os.path.isfile(path) and not path.endswith(".json"))


def _commands(options: argparse.Namespace) -> tuple[list[str], list[str]]:
    target, python = options.target, options.python
    if options.module:
        name, arguments = options.module[0], options.module[1:] + target
        before, after = (commands.for_module(name, arguments, one) for one in (python, None))
    elif target[:1] == ["--"] and target[1:]:
        before = after = commands.for_command(target[1:])
        if python:  # Its `python`, `torchrun` or `accelerate` is then that environment's.
            beside = os.path.join(
                os.path.dirname(commands.interpreter(python)), Path(after[0]).name
            )
            if not os.access(beside, os.X_OK):
                raise UsageError(f"--python: there is no {Path(after[0]).name} beside {python}")
            before = [beside, *after[1:]]
    elif target in ([], ["--"]):
        raise UsageError("nothing to compare; give two scripts, one script, or two stored runs")
    else:
        is_two = len(target) > 1 and target[1].endswith(".py") and not (options.rev or python)
        is_two |= len(target) > 1 and bool(python) and Path(target[0]).name == Path(target[1]).name
        if len(target) > 1 and os.path.isfile(os.path.join(target[1], "report.json")):
            raise UsageError(f"{target[1]} is a stored run, and {target[0]} a program")
        arguments = target[1 + is_two :]
        arguments = arguments[arguments[:1] == ["--"] :]
        before = commands.for_script(target[0], arguments, python)
        after = commands.for_script(target[is_two], arguments, None)
    return [os.path.abspath(before[0]) if os.sep in before[0] else before[0], *before[1:]], after


def _run_both(options: argparse.Namespace) -> int:
    from firstfault.diff import session, sides
    from firstfault.diff.turns import Runner
    from firstfault.render.progress import Progress
    from firstfault.watched import sites

    commanded = dict(zip((sides.BEFORE, sides.AFTER), _commands(options), strict=True))
    before, after = (sides.Side(name, words, os.getcwd()) for name, words in commanded.items())
    sites.configure(os.getcwd())
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # So that the programs end with us.
    with output_folder.scratch() as scratch:
        if options.rev:
            before = sides.at_revision(before, options.rev, Path(scratch))
        folder = output_folder.prepare(options.out)
        Terminal(stderr=True).say(_WARNING.format(folder))

        def work() -> Result:
            with Progress(sys.stderr) as progress:
                runner = Runner([before, after], Path(scratch), folder, progress.show)
                return session.diff(runner, options.updates or sys.maxsize)

        return _report(work, commanded, folder)


def _report(work: Callable[[], Result], named: Mapping[str, Sequence[str]], folder: Path) -> int:
    from firstfault.diff import results
    from firstfault.render import difference
    from firstfault.render.html import Run, html
    from firstfault.storage import loss_pairs

    terminal = Terminal(stderr=True)
    try:
        result = work()
    except UsageError as error:
        report = results.unable(str(error), named)
        terminal.say(f"error: {report.watched.gaps[0]}")
        output_folder.store(report, folder)
        return report.outcome.exit_status
    report = results.report_of(result, named)
    with suppress(OSError):
        loss_pairs.write(folder, result.curves)
        with (folder / "firstfault.html").open("x") as page:
            page.write(html([Run(folder, report)]))
    if report.findings:
        terminal.write("\n".join(["", *difference.chart_lines(loss_pairs.read(folder), report)]))
    for finding in report.findings:
        terminal.show_finding(finding, folder)
    terminal.say(f"{difference.summary(report)} {output_folder.store(report, folder)}")
    return report.outcome.exit_status
