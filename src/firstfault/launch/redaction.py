"""Keep secrets out of a report, which is meant to be shared."""

from __future__ import annotations

import os
import re
from collections.abc import Mapping, Sequence
from typing import Any

HIDDEN = "<hidden>"
_SHORTEST_SECRET = 8

# `token` and `key` must end the name: `--max-tokens` and `--key-dim` are no secrets.
_SECRET_NAME = (
    r"(?:[\w.-]*(?:secret|password|passwd|credential|api[-_]?key|access[-_]?key)[\w.-]*"
    r"|(?![\w.-]*(?:pad|eos|bos|unk|sep|cls|mask)[-_]token)[\w.-]*token"
    r"|(?:[\w.-]*[-_.])?(?:key|auth|authorization|pass|pwd))"
)
_NAME = re.compile(_SECRET_NAME, re.IGNORECASE)
_ASSIGNED = re.compile(
    rf"""(?<![\w.-])(--?{_SECRET_NAME} +(?!-)|{_SECRET_NAME}["']?(?:=| = (?=["'])|: ?(?=["'])))"""
    r"""("[^"]*"|'[^']*'|[^\s&]+)""",
    re.IGNORECASE,
)
_QUOTED = re.compile(rf"""(?<![\w.-])({_SECRET_NAME} ?= ?)("[^"]{{8,}}"|'[^']{{8,}}')""", re.I)
_RECOGNISABLE = re.compile(
    r"(?<=://)[^/\s@]+(?=@)|(?<=Bearer )\S+"
    r"|\b(?:hf_[A-Za-z0-9]{20,}|sk-[\w-]{20,}|gh[pousr]_\w{20,}|AKIA[A-Z0-9]{16})"
)


def redact_command(words: Sequence[str]) -> list[str]:
    shown = []
    for previous, word in zip(["", *words], words, strict=False):
        is_value = previous.startswith("-") and not word.startswith("-")
        name, equals, _ = word.partition("=")
        if is_value and _NAME.fullmatch(previous):
            shown.append(HIDDEN)
        elif equals and _NAME.fullmatch(name):
            shown.append(f"{name}={HIDDEN}")
        else:
            shown.append(_ASSIGNED.sub(rf"\1{HIDDEN}", word))
    return shown


def redact(data: Any, command: Sequence[str]) -> Any:
    """Hide, in every string of a report, the secrets that we know of or can recognise."""
    known = {value for name, value in os.environ.items() if _is_secret_variable(name)}
    for word, shown in zip(command, redact_command(command), strict=True):
        if shown.endswith(HIDDEN):
            known.add(word.removeprefix(shown.removesuffix(HIDDEN)))
    secrets = sorted((s for s in known if len(s) >= _SHORTEST_SECRET), key=len, reverse=True)

    def clean(value: Any) -> Any:
        if isinstance(value, str):
            for secret in secrets:
                value = value.replace(secret, HIDDEN)
            return _QUOTED.sub(rf'\1"{HIDDEN}"', _RECOGNISABLE.sub(HIDDEN, value))
        if isinstance(value, Mapping):
            return {key: clean(item) for key, item in value.items()}
        return [clean(item) for item in value] if isinstance(value, list | tuple) else value

    return clean(data)


def _is_secret_variable(name: str) -> bool:
    return name not in ("PWD", "OLDPWD") and bool(_NAME.fullmatch(name))
