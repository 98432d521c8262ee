"""Explain a rule, or an error message or log; with no argument, list the rules."""

from __future__ import annotations

import argparse
import os
import re
import select
import shlex
import sys
from contextlib import suppress

from firstfault.cli.doctor import TIME_LIMIT_S
from firstfault.errors import UsageError
from firstfault.files import MIB, decoded
from firstfault.findings.catalogue import RULES, named
from firstfault.render import rules
from firstfault.render.terminal import Terminal

_WAIT_FOR_LOG_S = 2
_KEPT_BYTES = 16 * MIB  # Of a log's start, and of its end. Cuts fall between UTF-16's units.
_UNKNOWN = (
    "no message that firstfault knows was found in that text; `firstfault run` examines any "
    "exception as it happens, and `firstfault doctor` examines this machine"
)


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "words",
        nargs="*",
        metavar="RULE|TEXT",
        help="such as nonfinite/backward, or an error's text; `-` reads a log from stdin",
    )
    parser.add_argument("--markdown", action="store_true", help="print a rule as Markdown")


def execute(options: argparse.Namespace) -> int:
    text = " ".join(options.words).strip()
    asked = text.lower()
    is_rule = any(asked in (rule.id, rule.family) for rule in RULES.values())
    if not is_rule and not options.markdown:
        log = _read_log() if text == "-" or (not options.words and _has_input()) else text
        if log and _explain_error(log):
            return 0
        if text == "-" or (log.strip() and not re.fullmatch(r"[A-Za-z][\w/-]*", text)):
            hint = f"; to read the file, use `firstfault explain - < {shlex.quote(text)}`"
            raise UsageError(_UNKNOWN + (hint if os.path.isfile(text) else ""))
    chosen = named(text) if asked else list(RULES.values())
    if options.markdown:
        text = rules.markdown(chosen)
    else:
        text = rules.explanation(chosen[0]) if asked in RULES else rules.listing(chosen)
    Terminal(stderr=False).write(text)
    return 0


def _explain_error(text: str) -> bool:
    # Only now, so that a rule is explained without them.
    from firstfault.doctor import causes, symptoms
    from firstfault.launch import doctor, output_folder
    from firstfault.observations.symptom import Topic
    from firstfault.render.doctor import meaning_of, meaning_of_message
    from firstfault.rules.messages import meanings

    terminal, ordinary = Terminal(stderr=False), meanings(text)
    known = symptoms.recognise(text)
    if any(found.rule == "crash/out-of-memory" for found in ordinary):  # That says more.
        known = [symptom for symptom in known if symptom.code != "cudaErrorMemoryAllocation"]
    if ordinary:
        known = [symptom for symptom in known if symptom.topic is not Topic.IMPORT]
        terminal.write("\n\n".join(map(meaning_of_message, ordinary)))
    if not known:
        return bool(ordinary)
    examiner = doctor.examiner_here(TIME_LIMIT_S)
    shown: set[str] = set()
    with output_folder.scratch() as scratch:
        for number, symptom in enumerate(known):
            diagnosis = causes.diagnose(symptom, causes.FailureSnapshot(), examiner, scratch)
            fresh = [finding for finding in diagnosis.findings if finding.id not in shown]
            here = diagnosis.checked
            if diagnosis.findings:
                here = f"This machine has a cause for it, shown {'below' if fresh else 'above'}."
            terminal.write(
                ("\n" if number or ordinary else "") + meaning_of(diagnosis.symptom, here)
            )
            for finding in fresh:
                shown.add(finding.id)
                terminal.show_finding(finding)
    return True


def _has_input() -> bool:
    """A script may leave stdin open and silent, and still expect the list of rules."""
    with suppress(OSError, ValueError, AttributeError):
        if not sys.stdin.isatty():
            return bool(select.select([sys.stdin], [], [], _WAIT_FOR_LOG_S)[0])
    return False


def _read_log() -> str:
    try:
        log = sys.stdin.buffer
        head, tail = log.read(_KEPT_BYTES), bytearray()
        if len(head) == _KEPT_BYTES and log.seekable():  # A file; or a device, which has no end.
            log.seek(max(_KEPT_BYTES, log.seek(0, os.SEEK_END) // 4 * 4 - _KEPT_BYTES))
            tail += log.read(_KEPT_BYTES + 4)
        elif len(head) == _KEPT_BYTES:  # A pipe is read to its end, or its writer would die.
            while chunk := log.read(MIB):
                tail += chunk
                del tail[: max(0, len(tail) - _KEPT_BYTES) // 4 * 4]
    except (OSError, AttributeError):  # It is closed, or not for reading.
        return ""
    return decoded(head + tail)
