"""Find the package, native library, CPU feature or driver that breaks a stack."""

from __future__ import annotations

import argparse
import os
from collections.abc import Sequence
from pathlib import Path

from firstfault.cli.arguments import count
from firstfault.errors import UsageError
from firstfault.findings.report import read_report
from firstfault.launch import command as commands
from firstfault.launch import output_folder, silencing
from firstfault.render.terminal import Terminal

TIME_LIMIT_S = 60


def configure(parser: argparse.ArgumentParser) -> None:
    parser.usage = "%(prog)s [OPTIONS] [PATH...] | -- COMMAND... | --diff A B"
    add = parser.add_argument
    add("--out", metavar="DIR", type=Path, help="folder for report.json (.firstfault/run-N)")
    add("--ignore", metavar="RULE", action="append", default=[], help="silence a rule or a family")
    add("--time-limit", metavar="SECONDS", type=count, help=f"for each probe ({TIME_LIMIT_S})")
    add("--diff", nargs=2, metavar=("A", "B"), type=Path, help="compare two machines' reports")
    add("--dockerfile", action="store_true", help="print a Dockerfile that pins this environment")
    add("target", nargs=argparse.REMAINDER, help=argparse.SUPPRESS)


def execute(options: argparse.Namespace) -> int:
    paths, command = _split(options)
    if options.diff:
        if paths or command or options.out or options.dockerfile:
            raise UsageError("--diff takes two reports, and nothing else")
        return _diff(*options.diff)
    if options.dockerfile and command:
        raise UsageError("--dockerfile describes an environment, not a command")
    ignored = silencing.rule_ids(options.ignore, "--ignore")
    silencer = silencing.Silencer(silencing.read_project(Path.cwd()).ignored | ignored)

    # Only now, so that the other commands start no slower.
    from firstfault.launch import doctor
    from firstfault.render import doctor as shown

    _require(paths, of_environment=options.dockerfile)
    folder = output_folder.prepare(options.out)
    result = doctor.check(paths, command, silencer, options.time_limit or TIME_LIMIT_S)
    terminal = Terminal(stderr=bool(command) or options.dockerfile)
    if loaded := shown.loaded(result.report):
        terminal.write(loaded)
    for finding in result.report.findings:
        terminal.show_finding(finding, command="doctor")
    terminal.say(f"{shown.summary(result.report)} {output_folder.store(result.report, folder)}")
    if not options.dockerfile:
        return result.report.outcome.exit_status

    from firstfault.launch.recipe import recipe_of
    from firstfault.render.dockerfile import dockerfile

    text = dockerfile(recipe_of(result))
    Terminal(stderr=False).write(text)
    try:
        with (folder / "Dockerfile").open("x", encoding="utf-8") as file:
            file.write(text + "\n")
    except OSError as error:
        raise UsageError(f"cannot write {folder / 'Dockerfile'}: {error.strerror}") from None
    return 0


def _split(options: argparse.Namespace) -> tuple[list[str], list[str]]:
    """argparse leaves everything from the first PATH on to `target`, options included."""
    paths: list[str] = []
    parser = argparse.ArgumentParser(prog="firstfault doctor", allow_abbrev=False)
    parser.error = _refuse  # type: ignore[method-assign,assignment]
    configure(parser)
    while options.target and options.target[0] != "--":
        paths.append(options.target[0])
        parser.parse_args(options.target[1:], options)
    if options.target == ["--"]:
        raise UsageError("nothing to run after `--`")
    if paths and options.target:
        raise UsageError("give PATHs or -- COMMAND, not both")
    return paths, commands.for_command(options.target[1:]) if options.target else []


def _refuse(message: str) -> None:
    raise UsageError(f"{message}; see `firstfault doctor --help`")


def _require(paths: Sequence[str], *, of_environment: bool) -> None:
    from firstfault.doctor.packages import environment_at
    from firstfault.doctor.subjects import is_examinable

    for path in paths:
        if not os.path.exists(path):
            what = "a link to nothing" if os.path.islink(path) else "no such file or folder"
            raise UsageError(f"{path}: {what}")
        if not os.access(path, os.R_OK):
            raise UsageError(f"cannot read {path}: permission denied")
        if not is_examinable(path):
            raise UsageError(
                f"{path} is not a library, an ELF program, a folder, a wheel or a JAR; to see what "
                "a program loads, use `firstfault doctor -- COMMAND`"
            )
    if of_environment and paths and (paths[1:] or not environment_at(os.path.abspath(paths[0]))):
        raise UsageError("--dockerfile takes one venv or conda prefix, or no PATH")


def _diff(first: Path, second: Path) -> int:
    from firstfault.doctor.differences import differences
    from firstfault.render.doctor import comparison

    found = differences(read_report(first), read_report(second))
    Terminal(stderr=False).write(comparison(found, str(first), str(second)))
    return int(bool(found))
