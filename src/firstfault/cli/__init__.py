"""The command line: one module per command, and one place where errors become exit statuses."""

from __future__ import annotations

import argparse
from collections.abc import Sequence
from typing import NoReturn

from firstfault import __version__
from firstfault.cli import compare, doctor, explain, replay, report, run
from firstfault.errors import UsageError
from firstfault.render.terminal import Terminal

USAGE_STATUS = 2


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise UsageError(f"{message}; see `{self.prog} --help`")


def main(arguments: Sequence[str] | None = None) -> int:
    parser = _Parser(
        prog="firstfault",
        description="Name the first fault in a deep learning program.",
        allow_abbrev=False,
    )
    parser.add_argument("--version", action="version", version=f"firstfault {__version__}")
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")
    for command in (run, compare, doctor, report, replay, explain):
        name = command.__name__.rpartition(".")[2]
        subparser = commands.add_parser(
            name, help=command.__doc__, description=command.__doc__, allow_abbrev=False
        )
        command.configure(subparser)
        subparser.set_defaults(execute=command.execute)
    try:
        options = parser.parse_args(arguments)
        return int(options.execute(options))
    except UsageError as error:
        Terminal(stderr=True).say(f"error: {error}")
        return USAGE_STATUS
