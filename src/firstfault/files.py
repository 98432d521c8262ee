"""The files that people hand us, read in one way: however they were saved, and within limits."""

from __future__ import annotations

import codecs
import io
import json
import os
import select
import stat
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from firstfault.errors import UsageError

REPORT = "report.json"
MIB, GIB = 2**20, 2**30
DEEPEST = 100  # We write about 10 levels. Python's stack holds about 300.
_LONGEST_LINE = MIB  # A cap on memory. Our tables' lines take about 100 bytes.
_WAIT_FOR_WRITER_S = 2  # Against a hang. A shell opens a pipe's other end before it starts us.


@contextmanager
def opened(file: Path) -> Iterator[io.BufferedReader]:
    """A file, or a pipe such as `<(ssh host cat report.json)`."""
    try:
        # Opening a pipe would otherwise wait for a writer, for ever.
        with open(file, "rb", opener=_open_at_once) as stream:
            mode = os.fstat(stream.fileno()).st_mode
            if stat.S_ISFIFO(mode):
                select.select([stream], [], [], _WAIT_FOR_WRITER_S)
                os.set_blocking(stream.fileno(), True)
                if not stream.peek():
                    raise UsageError(f"{file} is a pipe, and nothing was written to it")
            elif not stat.S_ISREG(mode):
                raise UsageError(f"{file} is a device, not a regular file")
            yield stream
    except OSError as error:
        raise UsageError(f"cannot read {file}: {error.strerror or error}") from None


def _open_at_once(path: str, flags: int) -> int:
    return os.open(path, flags | getattr(os, "O_NONBLOCK", 0))


def check_size(file: Path, size: int, kind: str, largest: int) -> None:
    if size > largest:
        limit = f"{largest / GIB:g} GiB" if largest >= GIB else f"{largest / MIB:g} MiB"
        raise UsageError(f"{file} holds over {limit}, too large for {kind}")


def read_bytes(file: Path, kind: str, largest: int) -> bytes:
    with opened(file) as stream:
        size = os.fstat(stream.fileno()).st_size
        check_size(file, size, kind, largest)
        raw = stream.read(size + 1 if size and stream.seekable() else largest + 1)
    check_size(file, len(raw), kind, largest)
    return raw


def left_behind(file: str | Path, offset: int = 0) -> bytes:
    """What a child of ours wrote there, if it came that far."""
    try:
        with open(file, "rb") as stream:
            stream.seek(offset)
            return stream.read()
    except OSError:
        return b""


def encoding_of(raw: bytes) -> str:
    """UTF-8 with or without a BOM, or UTF-16 as PowerShell's `>` writes it."""
    return "utf-16" if raw.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)) else "utf-8-sig"


def decoded(raw: bytes, errors: str = "replace") -> str:
    """Every line ends in a plain newline."""
    return io.TextIOWrapper(io.BytesIO(raw), encoding_of(raw), errors).read()


def read_lines(file: Path) -> Iterator[str]:
    """Of a table that may have any length, one at a time."""
    with opened(file) as stream:
        text = io.TextIOWrapper(stream, encoding_of(stream.peek()), "replace")
        while line := text.readline(_LONGEST_LINE + 1):
            if len(line) > _LONGEST_LINE:
                raise UsageError(f"{file} has a line of over {_LONGEST_LINE // MIB} MiB")
            yield line


def read_versioned(file: Path, kind: str, key: str, newest: int, largest: int) -> Any:
    """A JSON object that states its format under `key`."""
    try:
        data = json.loads(read_bytes(file, kind, largest))  # From bytes, it detects the encoding.
    except ValueError as error:
        raise UsageError(f"{file} is cut short or is not JSON: {error}") from None
    except RecursionError:
        raise too_deep(file) from None
    _check_depth(file, data)
    version = data.get(key) if isinstance(data, dict) else None
    if not isinstance(version, int):
        raise UsageError(f"{file} is not {kind}: it has no number under `{key}`")
    if version > newest:
        raise UsageError(
            f"{file} has format {version}, and this firstfault reads up to {newest}; upgrade it"
        )
    return data


def too_deep(file: Path) -> UsageError:
    return UsageError(f"{file} is nested more than {DEEPEST} levels deep")


def _check_depth(file: Path, data: Any) -> None:
    level = [[data]]
    for _ in range(DEEPEST + 1):
        parts = (part.values() if isinstance(part, dict) else part for part in level)
        level = [item for part in parts for item in part if type(item) in (dict, list)]
    if level:
        raise too_deep(file)
