"""How errors and operations read in the findings of a comparison."""

from __future__ import annotations

from collections.abc import Sequence

from firstfault.observations.divergence import Difference, Operation, OutputChange
from firstfault.rules import words
from firstfault.rules.words import percent

MOST_LISTED = 6
_MOST_STEPS = 12
_LONGEST_TRANSCRIPT = 120


def amount(difference: Difference, *, short: bool = False) -> str:
    """What follows a tensor's name."""
    if short:
        return percent(difference.error) if difference.is_finite else "not finite"
    if difference.problem:
        return difference.problem
    if difference.is_finite:
        is_exact = not difference.nmse
        return (
            "is exact"
            if is_exact
            else f"is off by {percent(difference.error)} (NMSE {difference.nmse:.2g})"
        )
    strays = [words.count(difference.nans, "NaN")] if difference.nans else []
    if count := difference.infinities:
        strays.append("1 infinity" if count == 1 else f"{count:,} infinities")
    return f"differs in {' and '.join(strays)} among {difference.size:,} values"


def worst_element(difference: Difference) -> str:
    if difference.problem or not difference.error:
        return ""
    got, expected = words.number(difference.got), words.number(difference.expected)
    if got == expected:
        got, expected = words.precise(difference.got), words.precise(difference.expected)
    which = "The largest error is" if difference.is_finite else "The first is"
    return f"{which}{words.at_element(difference.where)}: {got} for {expected}."


def named(operation: Operation) -> str:
    if operation.is_stored:
        return f"storing `{operation.node}`"
    node = f" (node `{operation.node}`)" if operation.node else ""
    return f"`{operation.name}`{words.inside(operation.module, operation.module_type)}{node}"


def listed(steps: Sequence[Operation]) -> str:
    return ", ".join(_calls(steps)) or "nothing"


def all_of(steps: Sequence[Operation]) -> str:
    return words.with_and(_calls(steps))


def _calls(steps: Sequence[Operation]) -> list[str]:
    calls = [f"`{s.name}({s.constants})`" if s.constants else f"`{s.name}`" for s in steps]
    if len({step.module for step in steps}) > 1:
        calls = [call + words.inside(s.module) for call, s in zip(calls, steps, strict=True)]
    if len(calls) > _MOST_STEPS:  # Each kind of step is still named. The first may read a weight.
        ends = MOST_LISTED // 2
        kinds = words.with_and(list(dict.fromkeys(f"`{s.name}`" for s in steps[ends:-ends])))
        calls[ends:-ends] = [f"{len(steps) - 2 * ends} steps of {kinds}"]
    return calls


def sentences(*parts: object) -> str:
    """Takes the result of `measurement and text`, too."""
    return words.sentences(*(part for part in parts if isinstance(part, str)))


def at_output(output: OutputChange) -> str:
    parts = [f"`{output.name}` {amount(output.difference)}"]
    if output.top_choices:
        changed, rows = output.top_choices
        share = f" in {changed:,} of {rows:,} rows" if rows > 1 else ""
        parts.append(f"the top choice changes{share}" if changed else "the top choice is the same")
    if output.transcripts:
        pairs = enumerate(zip(*output.transcripts, strict=False))
        change = next((n for n, (a, b) in pairs if a != b), min(map(len, output.transcripts)))
        start = max(0, change - _LONGEST_TRANSCRIPT // 2)
        expected, got = (text[start : start + _LONGEST_TRANSCRIPT] for text in output.transcripts)
        is_same = output.transcripts[0] == output.transcripts[1]
        parts.append(
            "the text is the same" if is_same else f'the text changes from "{expected}" to "{got}"'
        )
    return "; ".join(parts) + "."
