"""Tell the errors that a failed command ended with from those that it got over."""

from __future__ import annotations

import re
from collections.abc import Sequence
from dataclasses import replace

from firstfault.doctor import symptoms, tracebacks
from firstfault.observations.package import Failure
from firstfault.observations.symptom import Symptom, Topic

_LAST_LINES = 50  # mpirun's and make's closing words take about 20.
_CHAINED = re.compile("was the direct cause of|During handling of the above")
# A parent's report of a child's failure, whose cause was printed before it.
_OF_CHILD = re.compile(
    r"CalledProcessError|ChildFailedError|ProcessExitedException|BrokenProcessPool|"
    r"exited unexpectedly|exit (?:code|status)|return ?code"
)
# No library reports a failed device, link or limit as one of these.
_OF_PYTHON = re.compile(
    r"(?:Value|Key|Index|Type|Name|ZeroDivision|FileNotFound|ModuleNotFound)Error\b"
)
_WARNING = re.compile(r"(?:^|: )[WI]\d{0,8} |\b(?:INFO|WARN(?:ING)?|[Ww]arning)\b")


def recognise(streams: Sequence[str]) -> list[Symptom]:
    """Of stderr and stdout. Those that may have ended the command come first."""
    ending = _ending(streams)
    final = [symptom for symptom in symptoms.recognise(ending) if not symptom.is_harmless]
    is_plain = not final and bool(_OF_PYTHON.match(symptoms.last_words(ending)))

    def is_over(symptom: Symptom) -> bool:
        if symptom.topic in (Topic.LIBRARY, Topic.STATIC_TLS):  # Optional ones fail all the time.
            return all(symptom.title != other.title for other in final)
        return is_plain

    found = [
        replace(symptom, is_survived=is_over(symptom))
        for symptom in symptoms.recognise("\n".join(streams))
        if not symptom.is_harmless
    ]
    # A long log's earlier errors may have crowded the last ones out.
    fatal = [symptom for symptom in found if not symptom.is_survived] or final
    return [*fatal, *(symptom for symptom in found if symptom.is_survived)]


def exception(streams: Sequence[str]) -> Failure | None:
    root = tracebacks.root_failure(
        [one for one in tracebacks.find(_ending(streams)) if not _OF_CHILD.search(one.message)]
    )
    return root[1] if root else None


def _ending(streams: Sequence[str]) -> str:
    """From the last exception's chain on; or the last lines, where there is none."""
    for text in streams:
        if not (raised := tracebacks.find(text)):
            continue
        if _OF_CHILD.search(raised[-1].message):
            has_own = not _OF_CHILD.search(raised[0].message)
            return text[raised[0].start :] if has_own else "\n".join(streams)
        start = raised.pop().start
        while raised and _CHAINED.search(text, raised[-1].start, start):
            start = raised.pop().start
        return text[start:]
    return "\n".join(line for text in streams for line in _last_lines(text))


def _last_lines(text: str) -> list[str]:
    """An indented line, as of Java's stack, goes with the one before it."""
    *earlier, last = re.split(r"\n(?=\S)", text)[-_LAST_LINES:]
    return [*(line for line in earlier if not _WARNING.search(line)), last]
