"""The command line: one module per command, and one place where errors become exit statuses."""

from __future__ import annotations

import argparse
import atexit
import gc
import importlib
import sys
from collections.abc import Sequence
from typing import NoReturn

from firstfault._version import __version__
from firstfault.errors import UsageError

USAGE_STATUS, INTERRUPTED_STATUS = 2, 130
_COMMANDS = ("run", "diff", "compare", "doctor", "report", "replay", "explain")


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise UsageError(f"{message}; see `{self.prog} --help`")


def main(arguments: Sequence[str] | None = None) -> int:
    atexit.register(gc.freeze)  # Spares Python's last search for garbage, which takes 10 ms.
    parser = _Parser(
        prog="firstfault",
        description="Name the first fault in a deep learning program.",
        allow_abbrev=False,
    )
    parser.add_argument("--version", action="version", version=f"firstfault {__version__}")
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")
    words = sys.argv[1:] if arguments is None else arguments
    # No command waits for the imports of the others.
    for name in words[:1] if words and words[0] in _COMMANDS else _COMMANDS:
        command = importlib.import_module(f"{__name__}.{name}")
        subparser = commands.add_parser(
            name, help=command.__doc__, description=command.__doc__, allow_abbrev=False
        )
        command.configure(subparser)
        subparser.set_defaults(execute=command.execute)
    try:
        options = parser.parse_args(words)
        return int(options.execute(options))
    except UsageError as error:
        from firstfault.render.terminal import Terminal

        Terminal(stderr=True).say(f"error: {error}")
        return USAGE_STATUS
    except KeyboardInterrupt:
        return INTERRUPTED_STATUS
