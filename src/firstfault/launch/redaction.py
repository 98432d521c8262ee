"""Keep secrets out of a report, which is meant to be shared."""

from __future__ import annotations

import functools
import os
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

from firstfault.findings import Finding
from firstfault.findings.report import Report
from firstfault.launch import secret_spans
from firstfault.launch.plain_words import is_plain
from firstfault.launch.secret_spans import Span

HIDDEN = "<hidden>"
_SHORTEST_SECRET = 4
_SHORTEST_TELLING = 8  # A shorter secret, or a single word, is in many a harmless text too.
_LONGEST_ARGUMENT = 8192  # A longer one is data, and could take minutes to search.
_OURS = ("id", "rule", "severity", "state", "action", "version", "capsule", "job")
_PATHS = ("file", "executable", "saved")
_MESSAGES = ("message", "internal_error")
_CODE = ("source", "lines")
_KEEP_YOURS = f"Where it says {HIDDEN}, keep what your line has."


def redact_command(words: Sequence[str]) -> list[str]:
    """Only what is known to be harmless stays."""
    return [
        _without(word, [*named, *secret_spans.unknown_in_argument(word)])
        for word, named in _with_named_secrets(words)
    ]


def redact_variables(names: Iterable[str]) -> dict[str, str]:
    return {name: redact_command([os.environ[name]])[0] for name in names if name in os.environ}


def redact_finding(finding: Finding, command: Sequence[str]) -> Finding:
    return Finding.from_json(redact(finding.to_json(), command))


def redact_report(report: Report, command: Sequence[str] = ()) -> Report:
    return Report.from_json(redact(report.to_json(), command))


def redact_stored(report: Report) -> Report:
    """An earlier version may have written it, and hidden less."""
    command = report.environment.get("command")
    if not isinstance(command, list) or not all(isinstance(word, str) for word in command):
        return redact_report(report)
    environment = {**report.environment, "command": redact_command(command)}
    return redact_report(replace(report, environment=environment), command)


def redact(data: Any, command: Sequence[str]) -> Any:
    """Hide the secrets in every string. One that shows itself in one place is hidden in all."""
    named = {value for name, value in os.environ.items() if _is_secret_variable(name)}
    suspected = {v[a:b] for v in os.environ.values() for a, b in secret_spans.logins_in(v)}
    for word, spans in _with_named_secrets(command):
        named |= {word[start:end] for start, end in spans}
        suspected |= {word[start:end] for start, end in secret_spans.unknown_in_argument(word)}
    for line in _code_in(data, ""):
        suspected |= {line[start:end] for start, end in secret_spans.in_code(line)}
    anywhere = _any_of(filter(_is_telling, named))
    outside_paths = _any_of(filter(_is_telling, suspected))
    as_a_word = _any_of((s for s in named if len(s) >= _SHORTEST_SECRET), r"(?<!\w)(?:{})(?!\w)")

    @functools.cache
    def spans_in(text: str, key: str) -> list[Span]:
        if key in _OURS:
            return []
        patterns, spans = [anywhere], list[Span]()
        if key not in _PATHS:
            patterns.append(outside_paths)
            spans += secret_spans.in_code(text)
        if key in _MESSAGES:
            patterns.append(as_a_word)
            spans += secret_spans.in_message(text)
        spans += [Span(*found.span()) for p in patterns if p for found in p.finditer(text)]
        return _merged(spans)

    def clean(value: Any, key: str) -> Any:
        if isinstance(value, str):
            return _without(value, spans_in(value, key))
        if isinstance(value, list | tuple):
            return [clean(item, key) for item in value]
        if not isinstance(value, Mapping):
            return value
        cleaned = {name: clean(item, name) for name, item in value.items()}
        if isinstance(source := value.get("source"), str):
            for name in ("column", "end_column"):
                if isinstance(value.get(name), int):
                    cleaned[name] = _moved(value[name], spans_in(source, "source"), name)
        if key == "fix" and HIDDEN in str(cleaned.get("edits")):
            cleaned["text"] = f"{cleaned['text'].removesuffix(_KEEP_YOURS).rstrip()}\n{_KEEP_YOURS}"
        return cleaned

    return clean(data, "")


def _with_named_secrets(words: Sequence[str]) -> Iterator[tuple[str, list[Span]]]:
    previous = ""
    for word in words:
        if len(word) > _LONGEST_ARGUMENT:
            word = HIDDEN
        spans = list(secret_spans.named_in_argument(word, previous))
        yield word, spans
        previous = "" if spans else word  # A value such as `my-secret` names nothing itself.


def _is_secret_variable(name: str) -> bool:
    return name != "PWD" and bool(secret_spans.secrecy(name))


def _is_telling(secret: str) -> bool:
    is_one_word = secret.isalpha() and is_plain(secret)
    return len(secret) >= _SHORTEST_TELLING and not is_one_word and not os.path.lexists(secret)


def _any_of(texts: Iterable[str], form: str = "{}") -> re.Pattern[str] | None:
    longest_first = sorted(texts, key=len, reverse=True)
    return (
        re.compile(form.format("|".join(map(re.escape, longest_first)))) if longest_first else None
    )


def _code_in(value: Any, key: str) -> Iterator[str]:
    if isinstance(value, str) and key in _CODE:
        yield value
    elif isinstance(value, Mapping):
        for name, item in value.items():
            yield from _code_in(item, name)
    elif isinstance(value, list | tuple):
        for item in value:
            yield from _code_in(item, key)


def _merged(spans: Iterable[Span]) -> list[Span]:
    merged: list[Span] = []
    for span in sorted(spans):
        if merged and span.start <= merged[-1].end:
            merged[-1] = Span(merged[-1].start, max(merged[-1].end, span.end))
        elif span.start < span.end:
            merged.append(span)
    return merged


def _without(text: str, spans: Iterable[Span]) -> str:
    edges = [0, *(edge for span in _merged(spans) for edge in span), len(text)]
    return HIDDEN.join(text[start:end] for start, end in zip(edges[::2], edges[1::2], strict=True))


def _moved(column: int, spans: Sequence[Span], name: str) -> int:
    """Where a column is once the spans are hidden. A mark that reaches into one covers it."""
    shift = 0
    for start, end in spans:
        if start < column < end:
            return start + shift + (len(HIDDEN) if name == "end_column" else 0)
        if end <= column:
            shift += len(HIDDEN) - (end - start)
    return column + shift
