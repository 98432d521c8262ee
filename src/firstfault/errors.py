"""Errors that the command line shows as one line."""


class UsageError(Exception):
    """Bad input. The message names the cause and, where there is one, the next thing to try."""
