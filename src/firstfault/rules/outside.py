"""A value that was already bad when the step began: in the data, a parameter or a buffer."""

from __future__ import annotations

from dataclasses import asdict
from typing import NamedTuple

from firstfault.findings import Finding, Fix, Location, Severity
from firstfault.observations.dialect import Dialect
from firstfault.observations.nonfinite import NonfiniteFault, Source, SourceKind
from firstfault.rules import explosion, operands, words
from firstfault.rules.words import number

_GUARDS = {
    "div": "Keep the divisor away from 0, for example by adding 1e-8 to it.",
    "log": (
        "Look at the operand there: drop or fill in values that are negative or mark a gap. Only "
        "for a real 0, use `log1p` or add an epsilon."
    ),
    "sqrt": (
        "Look at the operand there: drop or fill in values that are plainly negative. Only one "
        "that rounding took below 0 may be clipped."
    ),
    "cast": "Use a type that holds these values, or scale them first.",
    "half": "Use a type that holds these values, or scale them first.",
}
_CLEAN = (
    "Drop or fill in the non-finite values when the data is loaded. If they mark missing targets, "
    "select the valid ones before the loss; a mask applied after it leaves NaN gradients."
)


class _Past(NamedTuple):
    """What is known of how the value got there."""

    story: str | None
    fix: str
    location: Location | None = None
    label: str | None = None
    op: str | None = None  # Only where that operation is proved to have made the value.


def judge_source(fault: NonfiniteFault, source: Source) -> Finding:
    return _input(fault, source) if source.kind is SourceKind.INPUT else _state(fault, source)


def _holds(source: Source) -> str:
    bad = source.bad
    where = f"{words.at_element(bad.element)} of {words.tensor(bad.dtype, bad.shape)}"
    others = f" ({bad.count:,} of its elements are not finite)" if bad.count > 1 else ""
    return f"holds {number(bad.value)}{where if bad.shape else ''}{others}"


def _guard(op: str) -> str:
    fixes = (fix for name, fix in _GUARDS.items() if name in op)
    return next(fixes, f"Keep the operands of `{op}` inside its domain.")


def _made_in_set_up(source: Source) -> _Past | None:
    if (first_op := source.set_up_origin) is None:
        return None
    story = f"`{first_op.op}`{words.line(first_op.location)} made it so, before any model ran."
    return _Past(story, _guard(first_op.op), first_op.location, None, first_op.op)


def _leads(source: Source, past: _Past) -> list[tuple[Location | None, str]]:
    """Non-finite values that were made earlier, with no proved link to this one."""
    leads = (
        (source.early_origin, "`{}` gave a non-finite result"),
        (source.numpy_warning, "NumPy warned of a non-finite result in `{}`"),
    )
    return [
        (
            lead.location,
            f"Earlier, {deed.format(lead.op)}{words.line(lead.location, source.used_at)}; that "
            "may be its source.",
        )
        for lead, deed in leads
        if lead and past.op is None
    ]


def _past_of_input(source: Source) -> _Past:
    story: str | None
    tries = f" ({source.reload_tries} tries)" if source.reload_tries > 1 else ""
    again = f"Loading that sample again{tries}"
    if born := source.reloaded:
        mechanism = operands.explain(born)
        story = f"{again} showed the cause: {mechanism.headline}. {mechanism.why}"
        return _Past(story, mechanism.fix, born.location, None, born.op)
    if error := source.reload_numpy_error:
        deed = f"NumPy's `{error.op}`{words.line(error.location)} gives a non-finite result"
        return _Past(
            f"{again} showed the cause: {deed}.", _guard(error.op), error.location, None, error.op
        )
    if past := _made_in_set_up(source):
        return past
    story = None
    if source.stored_bad:
        story = (
            "Loaded again, the sample is bad again, and no PyTorch operation or NumPy warning "
            "shows it being made, as when it is in the stored data."
        )
    elif source.reload_tries:
        story = f"{again} gave finite values, so the cause depends on chance or on state."
    elif source.maker:
        story = (
            "The tensor comes from "
            f"`{source.maker.op}`{words.line(source.maker.location, source.used_at)}."
        )
    lead = source.early_origin or source.numpy_warning
    if lead and lead.location:
        guard = _guard(lead.op)
        return _Past(
            story,
            f"If it comes from line {lead.location.line}: {guard[0].lower()}{guard[1:]} Otherwise "
            "drop or fill in the non-finite values.",
        )
    return _Past(story, _CLEAN)


def _input(fault: NonfiniteFault, source: Source) -> Finding:
    value, sample, entered = number(source.bad.value), source.sample, source.entered
    title = f"input `{source.name}` holds {value}" if source.name else f"input holds {value}"
    subject = f"The input `{source.name}`" if source.name else "An input tensor"
    facts = f"{subject} already {_holds(source)} when the step first uses it."
    if not source.bad.shape and not source.name:
        facts = f"The step is handed a single number, {value}, that no tensor operation made."
    position = entered.element[0] if entered and entered.element else None
    if sample:
        position = sample.position
        facts += f" That is {words.sample(sample)}."
        title += "" if sample.index is None else f" in sample {sample.index} of the dataset"
    elif position is not None:
        facts += f" It enters `{source.entered_module}` at position {position} of the batch."
    past = _past_of_input(source)
    leads, location = _leads(source, past), past.location or source.used_at
    return Finding(
        rule="nonfinite/input",
        severity=Severity.ERROR,
        title=title,
        cause=words.sentences(
            facts, past.story, *(text for _, text in leads), explosion.damage(fault)
        ),
        op=past.op,
        module=source.entered_module,
        location=location or fault.noticed_at,
        label=f"this gives {value}" if past.op else "the bad value enters here",
        related=words.related(
            location,
            [
                *((place, "a non-finite value was made here") for place, _ in leads),
                (source.maker.location if source.maker else None, "the tensor is made here"),
                (sample.loaded_at if sample else None, "the batch is loaded here"),
                (source.used_at, "the bad value enters here"),
            ],
        ),
        fix=Fix(past.fix),
        evidence={
            "value": asdict(source.bad),
            "batch_position": position,
            "sample_index": sample.index if sample else None,
        },
    )


def _past_of_state(source: Source, step: int, dialect: Dialect) -> _Past:
    creation = source.creation
    if writer := source.maker:
        is_load = writer.op == dialect.loading_write
        example = ", such as the checkpoint that it loads" if is_load else ""
        return _Past(
            f"The last write outside an optimizer was `{writer.op}`{words.line(writer.location)}.",
            f"Check the values that this line writes{example}.",
            writer.location,
            "it was last written here",
        )
    if past := _made_in_set_up(source):
        return past
    if step and (writer := source.written_in_step):
        return _Past(
            f"Each step writes to it with `{writer.op}`{words.line(writer.location)}, after "
            "reading it. The write that spoiled it was not seen.",
            "Check the values that this line writes, such as a mean over no samples.",
            writer.location,
            "it is written here",
        )
    if creation and source.finite_at_step is None:
        is_empty = "empty" in creation.op
        maker = f"{dialect.package}.{creation.op}"
        how = f" with `{maker}`, which leaves memory uninitialised" if is_empty else ""
        hint = "" if is_empty else f": {dialect.uninitialised} leave memory uninitialised"
        return _Past(
            f"It was created{words.line(creation.location)}{how}, and nothing was seen to write "
            "to it since.",
            f"Initialise it after creating it, for example with `{dialect.initialiser}`{hint}.",
            creation.location,
            "it is created here",
        )
    return _Past(
        None,
        "Find where it is set, such as a checkpoint or an initialiser, and check the values there.",
    )


def _state(fault: NonfiniteFault, source: Source) -> Finding:
    kind, creation, value = source.kind.value, source.creation, number(source.bad.value)
    name = f"{kind} `{source.name}`" if source.name else f"a {kind}"
    past = _past_of_state(source, fault.step, fault.dialect)
    when = None
    if source.finite_at_step is not None:
        when = (
            f"It was finite after the update of step {source.finite_at_step}, so something wrote "
            "to it since."
        )
    elif source.kind is SourceKind.PARAMETER:
        when = "No update was seen to make it so."
    elif past.story is None:
        when = "It was not seen to turn bad in a training step."
    leads = [] if past.story else _leads(source, past)
    location = past.location or source.used_at
    return Finding(
        rule=f"nonfinite/{kind}",
        severity=Severity.ERROR,
        title=f"{name} holds {value}",
        cause=words.sentences(
            f"When the step first uses it, {name} {_holds(source)}.",
            when,
            past.story,
            *(text for _, text in leads),
            explosion.damage(fault),
        ),
        op=past.op,
        module=source.name.rpartition(".")[0] or None if source.name else None,
        location=location or fault.noticed_at,
        label=past.label or (f"this gives {value}" if past.op else "it is used here"),
        related=words.related(
            location,
            [
                *((place, "a non-finite value was made here") for place, _ in leads),
                (source.used_at, "it is used here"),
                (creation.location if creation else None, "it is created here"),
            ],
        ),
        fix=Fix(past.fix),
        evidence={
            "value": asdict(source.bad),
            "name": source.name,
            "finite_at_step": source.finite_at_step,
        },
    )
