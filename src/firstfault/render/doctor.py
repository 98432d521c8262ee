"""What doctor prints besides its findings."""

from __future__ import annotations

import os
import textwrap
from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any

from firstfault.findings.report import Report
from firstfault.observations.reproduction import Difference
from firstfault.observations.symptom import Symptom
from firstfault.render.terminal import printable
from firstfault.rules.messages import Meaning
from firstfault.rules.words import count, tally

_WIDTH, _MARGIN = 100, 9
_MOST_FOLDERS, _MOST_GAPS, _LONGEST_LIST = 12, 5, 160


def summary(report: Report) -> str:
    """The line that ends an examination."""
    facts, gaps = report.environment, report.watched.gaps
    examined, program = _table(facts, "examined"), _table(facts, "program")
    nothing = "no native cause found" if program.get("status") else "no fault found"
    nothing = "unable to check" if report.outcome.status else nothing
    seen = [count(_number(examined.get("files")), "native file")]
    seen += [count(n, "archive") for n in [_number(examined.get("archives"))] if n]
    probed = dict.fromkeys(name.split(" ")[0] for name in _table(facts, "probes"))
    idle = len(_table(examined, "idle_plug_ins"))
    more = f"; and {len(gaps) - _MOST_GAPS:,} more" if gaps[_MOST_GAPS:] else ""
    ending = program.get("signal") or f"status {program.get('status')}"
    parts = [
        f"{tally(report.findings, report.watched.silenced) or nothing}.",
        program and f"The program ended with {ending}.",
        f"Examined {' and '.join(seen)}" + (f", and ran {', '.join(probed)}." if probed else "."),
        idle and f"{count(idle, 'optional file')} could not load; the report lists why.",
        gaps and f"Not checked: {'; '.join(gaps[:_MOST_GAPS])}{more}.",
    ]
    return " ".join(str(part) for part in parts if part)


def loaded(report: Report) -> str:
    """What a traced program loaded, folder by folder."""
    folders: dict[tuple[str, str], list[str]] = defaultdict(list)
    for library in _table(report.environment, "program").get("loaded", ()):
        folder, name = os.path.split(os.path.normpath(library["file"]))
        folders[folder or ".", library["via"]].append(name)
    # The system's own come last: they are the least likely to be a surprise.
    places = sorted(folders, key=lambda place: place[1] in ("ld.so.cache", "the system's folders"))
    lines = [
        f"{folder}, through {route}: "
        + textwrap.shorten(" ".join(folders[folder, route]), _LONGEST_LIST, placeholder=" ...")
        for folder, route in places[:_MOST_FOLDERS]
    ]
    if places[_MOST_FOLDERS:]:
        lines.append(f"and {count(len(places) - _MOST_FOLDERS, 'more folder')}; see the report")
    return "\n".join(["", _section("loaded", *lines)]) if lines else ""


def meaning_of(symptom: Symptom, here: str | None) -> str:
    parts = [printable(symptom.title), "", _section("means", symptom.meaning)]
    return "\n".join(
        [*parts, _section("usually", symptom.advice), *([_section("here", here)] if here else [])]
    )


def meaning_of_message(found: Meaning) -> str:
    place = (
        "`firstfault run train.py` follows it back and names the line to change. "
        f"`firstfault explain {found.rule}` describes that rule."
    )
    sections = {"means": found.meaning, "usually": found.advice, "next": place}
    lines = (_section(label, text) for label, text in sections.items())
    return "\n".join([printable(f"{found.rule}: {found.title}"), "", *lines])


def comparison(differences: Sequence[Difference], first: str, second: str) -> str:
    if not differences:
        return "The two reports differ in nothing that firstfault records."
    lines = [f"A: {first}", f"B: {second}", "Differences, likeliest cause first:"]
    for number, difference in enumerate(differences, 1):
        why = f" ({difference.why})" if difference.why else ""
        lines += [
            f"{number:>3}. {difference.what}{why}",
            f"       A: {difference.first or 'absent'}",
            f"       B: {difference.second or 'absent'}",
        ]
    return "\n".join(map(printable, lines))


def _section(label: str, *paragraphs: str) -> str:
    """Indented lines are commands, and are left as they are."""
    lines = [
        line
        for paragraph in "\n".join(paragraphs).split("\n")
        for line in textwrap.wrap(
            printable(paragraph),
            len(printable(paragraph)) if paragraph.startswith(" ") else _WIDTH - _MARGIN,
            subsequent_indent="  " * (len(paragraphs) > 1),
            break_long_words=False,
            break_on_hyphens=False,
        )
    ]
    return "\n".join(("" if n else label).ljust(_MARGIN) + line for n, line in enumerate(lines))


def _table(facts: Mapping[str, Any], key: str) -> Mapping[str, Any]:
    value = facts.get(key)
    return value if isinstance(value, Mapping) else {}


def _number(value: Any) -> int:
    return value if isinstance(value, int) else 0
