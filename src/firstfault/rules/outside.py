"""A value that was already bad when the step began: in the data, a parameter or a buffer."""

from __future__ import annotations

from dataclasses import asdict

from firstfault.findings import Finding, Fix, Location, Severity
from firstfault.observations.nonfinite import NonfiniteFault, Source, SourceKind
from firstfault.rules import explosion, mechanisms, words
from firstfault.rules.words import number

_NUMPY_FIXES = {
    "divide": "Keep the divisor away from 0, for example with `max(divisor, 1e-8)`.",
    "log": "Keep the operand above 0, for example with `np.maximum(x, 1e-10)`.",
    "log10": "Keep the operand above 0, for example with `np.maximum(x, 1e-10)`.",
    "sqrt": "Keep the operand from going below 0, for example with `np.maximum(x, 0)`.",
    "cast": "Use a type that holds these values, or scale them first.",
}
_CLEAN = "Drop or fill in the non-finite values when the data is loaded. If they mark missing targets, select the valid ones before the loss; a mask applied after it leaves NaN gradients."


def judge_source(fault: NonfiniteFault, source: Source) -> Finding:
    return _input(fault, source) if source.kind is SourceKind.INPUT else _state(fault, source)


def _holds(source: Source) -> str:
    bad = source.bad
    others = f" ({bad.count:,} of its elements are not finite)" if bad.count > 1 else ""
    return f"holds {number(bad.value)}{words.at_element(bad.element)} of {words.tensor(bad.dtype, bad.shape)}{others}"


def _input(fault: NonfiniteFault, source: Source) -> Finding:
    value, sample, entered = number(source.bad.value), source.sample, source.entered
    subject = f"The input `{source.name}`" if source.name else "An input tensor"
    title = f"input {f'`{source.name}` ' if source.name else ''}holds {value}"
    place = None
    if sample:
        place = f"That is {words.sample(sample)}."
        title += "" if sample.index is None else f" in sample {sample.index} of the dataset"
    elif entered and entered.element:
        place = (
            f"It enters `{source.entered_module}` at position {entered.element[0]} of the batch."
        )
    location, op, origin, fix = source.used_at, None, None, _CLEAN
    again = "Loading that sample again" + (
        f" ({source.reload_tries} tries)" if source.reload_tries > 1 else ""
    )
    if born := source.reloaded:
        mechanism = mechanisms.explain(born)
        location, op, fix = born.location or location, born.op, mechanism.fix
        origin = f"{again} showed the cause: {mechanism.headline}. {mechanism.why}"
    elif error := source.reload_numpy_error:
        location, op, fix = error.location or location, error.op, _NUMPY_FIXES.get(error.op, _CLEAN)
        origin = f"{again} showed the cause: NumPy's `{error.op}`{words.line(error.location)} gives a non-finite result."
    elif source.stored_bad:
        origin = "Loaded again, the sample is bad again and no operation makes it so: the value is in the stored data."
    elif source.reload_tries:
        origin = f"{again} gave finite values, so the cause depends on chance or on state."
    elif source.maker:
        origin = f"It was last written by `{source.maker.op}`{words.line(source.maker.location, location)}."
    leads: list[tuple[Location | None, str]] = []
    hints = []
    for lead, deed in (
        (source.early_birth, "`{}` gave a non-finite result"),
        (source.numpy_warning, "NumPy warned of a non-finite result in `{}`"),
    ):
        if lead and op is None:
            hints.append(
                f"Earlier, {deed.format(lead.op)}{words.line(lead.location, location)}; that may be its source."
            )
            leads.append((lead.location, "a non-finite value was made here"))
    return Finding(
        rule="nonfinite/input",
        severity=Severity.ERROR,
        title=title,
        cause=words.sentences(
            f"{subject} already {_holds(source)} when the step first uses it.",
            place,
            origin,
            *hints,
            explosion.damage(fault),
        ),
        op=op,
        module=source.entered_module,
        location=location or fault.noticed_at,
        label=f"this gives {value}" if op else "the bad value enters here",
        related=words.related(
            location,
            [
                *leads,
                (source.maker.location if source.maker else None, "the tensor is made here"),
                (sample.loaded_at if sample else None, "the batch is loaded here"),
                (source.used_at, "the bad value enters here"),
            ],
        ),
        fix=Fix(fix),
        evidence={
            "value": asdict(source.bad),
            "batch_position": sample.position
            if sample
            else entered.element[0]
            if entered and entered.element
            else None,
            "sample_index": sample.index if sample else None,
        },
    )


def _state(fault: NonfiniteFault, source: Source) -> Finding:
    kind, writer, creation = source.kind.value, source.maker, source.creation
    name = f"`{source.name}`" if source.name else "a tensor"
    is_empty = creation is not None and "empty" in creation.op
    if source.finite_at_step is not None:
        when = f"It was finite after the update of step {source.finite_at_step}, so something wrote to it since."
    elif source.kind is SourceKind.PARAMETER:
        when = "It was bad before any update touched it."
    else:
        when = "It was never seen to turn bad in a training step, so it was created or loaded that way."
    location, label, how = source.used_at, "it is used here", None
    fix = (
        "Find where it is set, such as a checkpoint or an initialiser, and check the values there."
    )
    if writer:
        location, label = writer.location or location, "it was last written here"
        how = f"The last write outside an optimizer was `{writer.op}`{words.line(writer.location)}."
        fix = "Check the values that this line writes" + (
            ", such as the checkpoint that it loads." if writer.op == "copy_" else "."
        )
    elif creation and source.finite_at_step is None:
        location, label = creation.location or location, "it is created here"
        made = (
            f" with `torch.{creation.op}`, which leaves memory uninitialised," if is_empty else ""
        )
        how = f"It was created{made}{words.line(creation.location)}{'' if is_empty else ','} and nothing was seen to write to it since."
        fix = "Initialise it after creating it, for example with `nn.init.normal_`" + (
            "." if is_empty else ": `torch.empty` and `torch.Tensor(n)` leave memory uninitialised."
        )
    return Finding(
        rule=f"nonfinite/{kind}",
        severity=Severity.ERROR,
        title=f"{kind} {name} holds {number(source.bad.value)}",
        cause=words.sentences(
            f"The {kind} {name} {_holds(source)}.", when, how, explosion.damage(fault)
        ),
        module=source.name.rpartition(".")[0] or None if source.name else None,
        location=location or fault.noticed_at,
        label=label,
        related=words.related(
            location,
            [
                (source.used_at, "it is used here"),
                (creation.location if creation else None, "it is created here"),
            ],
        ),
        fix=Fix(fix),
        evidence={
            "value": asdict(source.bad),
            "name": source.name,
            "finite_at_step": source.finite_at_step,
        },
    )
