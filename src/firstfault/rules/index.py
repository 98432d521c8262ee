"""An index outside its table, explained in the user's terms."""

from __future__ import annotations

import re
from dataclasses import dataclass

from firstfault.findings import Finding, Fix, Location, Severity
from firstfault.observations.index import NO_LIMIT, BadIndex, SentinelUse, Use
from firstfault.rules import words

_TOKEN_TYPES = re.compile(r"token_type|segment|type_emb|type_id", re.IGNORECASE)
_POSITIONS = re.compile(r"(^|[._])(pos|position\w*|wpe|pe)($|[._])|embed_positions", re.IGNORECASE)
_MARKERS = re.compile(r"-1|-100|255|65535|-9{2,}|9{3,}")
_BINNING = re.compile(r"long|int|to|type|astype|cast|floor|trunc|bucketize|searchsorted")
_FAR_OUT = 100  # Times the size. Grown so far, a table would be nearly all unused rows.
# With fewer labels than this for each class, a missing 0 is as likely chance as numbering.
_LABELS_PER_CLASS = 3


@dataclass(frozen=True)
class Reason:
    rule: str
    title: str
    why: str | None
    fix: str
    longest_input: int | None = None
    length: int | None = None
    vocabulary: int | None = None  # The tokenizer's size, where the table must have that.


def reason_for(bad: BadIndex) -> Reason:
    return _position(bad) or _token_type(bad) or _label(bad) or _vocabulary(bad) or _other(bad)


def is_marker(bad: BadIndex) -> bool:
    """A number that is often one, and that is the only one out of range on its side."""
    if not _MARKERS.fullmatch(str(bad.value)) or _is_a_class(bad):
        return False
    if bad.value < 0:
        return bad.value == min(bad.value, bad.low or 0)
    return bad.size < bad.value == highest(bad)


def highest(bad: BadIndex) -> int:
    return max(bad.value, bad.high or 0, bad.population[1] if bad.population else 0)


def is_far_out(bad: BadIndex) -> bool:
    return highest(bad) > _FAR_OUT * bad.size


def is_upper_edge(bad: BadIndex) -> bool:
    """Numbers were sorted into cells, and one lay on the last cell's far edge."""
    is_binned = bad.maker is not None and bool(_BINNING.fullmatch(bad.maker.op))
    return is_binned and bad.high == bad.value == bad.size


def _is_a_class(bad: BadIndex) -> bool:
    """As with labels of -1 and 1, or of -1, 0 and 1."""
    is_full = bad.distinct == bad.size > 1 and bad.high == 1
    return bad.use is Use.CLASS and bad.value == -1 and is_full and bad.size <= 3


def _extent(bad: BadIndex, noun: str) -> str:
    low, _, seen = bad.population or (bad.low, bad.high, bad.counted)
    where = "of the data" if bad.is_whole else "that were examined"
    if low is None or not seen:
        return f"The {noun} reach at least {highest(bad)}."
    return f"The {seen:,} {noun} {where} run from {min(low, bad.value)} to {highest(bad)}."


def judge_index(bad: BadIndex) -> Finding:
    reason = reason_for(bad)
    maker = bad.maker
    sentinel = bad.sentinel if reason.rule == "length-sentinel" else None
    candidates: list[tuple[Location | None, str]] = [
        (sentinel.location if sentinel else None, "the sentinel becomes a length here"),
        (
            maker.location if maker else None,
            f"the index is made here, by `{maker.op}`" if maker else "",
        ),
        (bad.table_created_at, "the table gets its size here"),
        *words.called_from(bad.callers),
        (bad.sample.loaded_at if bad.sample else None, "the batch is loaded here"),
    ]
    return Finding(
        rule=f"index/{reason.rule}",
        severity=Severity.ERROR,
        title=reason.title,
        cause=words.sentences(_facts(bad), reason.why),
        op=bad.op,
        module=bad.twin_table or bad.module,
        step=bad.step,
        location=bad.location,
        label=f"index {bad.value}, size {bad.size}",
        related=words.related(bad.location, candidates),
        fix=Fix(reason.fix),
        reproduced=bad.reproduced,
        evidence={
            "value": bad.value,
            "size": bad.size,
            "element": list(bad.element),
            "shape": list(bad.shape),
            "table": bad.twin_table or bad.table,
            "longest_input": reason.longest_input,
            "batch_position": bad.sample.position if bad.sample else None,
            "sample_index": bad.sample.index if bad.sample else None,
            "library_line": bad.library_line,
        },
    )


def judge_sentinel(use: SentinelUse) -> Finding:
    sentinel = use.sentinel
    limit = use.config.get("max_position_embeddings")
    known = f" This model has max_position_embeddings = {limit}." if limit else ""
    return Finding(
        rule="index/length-sentinel",
        severity=Severity.ERROR,
        title=f'`{sentinel.name}` is the tokenizer\'s "no limit" sentinel, not a length',
        cause=(
            f"`{sentinel.name}` is {words.number(float(sentinel.value))}. A tokenizer sets "
            "`model_max_length` to that "
            "when it does not know its model's limit. The program then ended with "
            f"{use.error}.{known}"
        ),
        step=use.step,
        location=sentinel.location or use.location,
        label="the sentinel becomes a length here",
        related=words.related(
            sentinel.location or use.location, [(use.location, f"{use.error} is raised here")]
        ),
        fix=Fix(
            "Set `tokenizer.model_max_length` to the longest input that the model takes, before "
            "it is used as a length."
        ),
        evidence={"name": sentinel.name, "value": str(sentinel.value)},
    )


def _table(bad: BadIndex) -> str:
    name = bad.twin_table or bad.table
    return f"`{name}`" if name else "the table" if bad.use is Use.EMBEDDING else "the tensor"


def _facts(bad: BadIndex) -> str:
    holder = (
        f"`{bad.argument}`"
        if bad.argument
        else "the targets"
        if bad.use is Use.CLASS
        else "the index"
    )
    place = (
        f"{words.at_element(bad.element)} of {holder}, shape {list(bad.shape)}" if bad.shape else ""
    )
    others = f" ({bad.count:,} are out of range)" if bad.count > 1 else ""
    if bad.use is Use.CLASS:
        limit = f"there are {bad.size} classes, 0 to {bad.size - 1}"
    elif bad.use is Use.EMBEDDING or bad.twin_table:
        limit = f"{_table(bad)} has {words.count(bad.size, 'row')}"
    else:
        dim = "" if bad.dim is None else f" along dimension {bad.dim}"
        shape = f", shape {list(bad.table_shape)}," if bad.table_shape else ""
        limit = f"{_table(bad)}{shape} has size {bad.size}{dim}"
    sample = f" That is {words.sample(bad.sample)}." if bad.sample else ""
    if bad.sliced:
        return (
            f"A slice asks for positions up to {bad.high}, but {limit}; it was cut short in "
            "silence."
        )
    return f"`{bad.op}` gets {bad.value}{place}{others}, but {limit}.{sample}"


def _position(bad: BadIndex) -> Reason | None:
    name, first = bad.twin_table or bad.table or "", bad.counts_from
    is_named = bool(_POSITIONS.search(name)) or bad.argument == "position_ids"
    is_counted = first is not None and first <= 2 and bad.use is not Use.CLASS
    # Token ids can count up by chance, and a counter can index any tensor.
    is_model_table = bad.use is Use.EMBEDDING and bad.size != bad.config.get("vocab_size")
    is_sized = bad.size == bad.config.get("max_position_embeddings") and bad.use is not Use.CLASS
    if bad.value < 0 or not (
        is_named or (is_counted and (is_model_table or is_sized or bad.sliced))
    ):
        return None
    start = first if first is not None and is_counted else bad.first_position
    length, fits = (bad.high or bad.value) - start + 1, bad.size - start
    why = f"The sequence is {length} tokens long."
    if start:
        why = (
            f"This model numbers positions from {start}, so {length} tokens need positions up to "
            f"{bad.high}, and only {fits} fit in {bad.size} rows."
        )
    special = bad.tokenizer.special_tokens if bad.tokenizer else None
    included = (
        f" That includes the {special} special tokens, which leaves {fits - special} for text."
        if special
        else ""
    )
    limit = bad.tokenizer.max_length if bad.tokenizer else None
    if bad.sentinel or (limit and limit >= NO_LIMIT):
        holder = f"`{bad.sentinel.name}`" if bad.sentinel else "`tokenizer.model_max_length`"
        value = words.number(float(bad.sentinel.value if bad.sentinel else limit or 0))
        return Reason(
            "length-sentinel",
            f"a sequence of {length} tokens overruns the position table, and the tokenizer has no "
            "limit",
            f'{why} {holder} is {value}, the sentinel for "no limit": as a block size, or with '
            "`truncation=True`, it cuts nothing.",
            f"Set `tokenizer.model_max_length = {fits}` and truncate to it; {fits} is the longest "
            f"input that fits.{included}",
            fits,
            length,
        )
    return Reason(
        "position",
        f"a sequence of {length} tokens overruns the position table {_table(bad)}",
        why,
        f"Truncate each sequence to {fits} tokens, the longest input that fits.{included}",
        fits,
        length,
    )


def _token_type(bad: BadIndex) -> Reason | None:
    if bad.use is not Use.EMBEDDING or not _TOKEN_TYPES.search(f"{bad.table} {bad.argument}"):
        return None
    setting = (
        f" (type_vocab_size = {bad.size})" if bad.config.get("type_vocab_size") == bad.size else ""
    )
    needed = (bad.high or bad.value) + 1
    return Reason(
        "token-type",
        f"token type {bad.value} has no row in {_table(bad)}",
        f"This model knows only token type 0{setting}; it does not mark the second sentence of a "
        "pair."
        if bad.size == 1
        else f"This model knows {bad.size} token types{setting}.",
        "Leave out `token_type_ids` or set them to 0. To learn the types, grow the table to at "
        f"least {needed} rows (`type_vocab_size={needed}`).",
    )


def starts_at_one(bad: BadIndex) -> str | None:
    low, high, seen = bad.population or (bad.low, bad.high, 0)
    seen = seen or bad.counted
    if low == 1 and high == bad.size == bad.value and seen >= _LABELS_PER_CLASS * bad.size:
        return (
            f"The {seen:,} values examined run from 1 to {high} and none is 0, so they seem to "
            "start at 1."
        )
    return None


def _label(bad: BadIndex) -> Reason | None:
    if bad.use is not Use.CLASS:
        return None
    title = f"label {bad.value} is not one of the {bad.size} classes of `{bad.op}`"
    if why := starts_at_one(bad):
        return Reason(
            "label",
            f"labels start at 1, but `{bad.op}` numbers its {bad.size} classes from 0",
            why,
            "Subtract 1 from the labels.",
        )
    if is_marker(bad):
        marker = f"{bad.value} is a common marker for padding or void"
        if bad.ignore_index is None:
            return Reason(
                "label",
                title,
                f"{marker}, and `{bad.op}` cannot ignore a label.",
                f"Replace it first, with `labels.masked_fill(labels == {bad.value}, 0)`, and mask "
                "those positions in the result.",
            )
        return Reason(
            "label",
            title,
            f"{marker}, but this loss ignores only {bad.ignore_index}.",
            f"If it marks positions to skip, pass `ignore_index={bad.value}`; if it is a class, "
            "renumber the labels from 0.",
        )
    setting = next(
        (
            f" `{n}` is {bad.size}."
            for n in ("num_labels", "vocab_size")
            if bad.config.get(n) == bad.size
        ),
        "",
    )
    return Reason(
        "label",
        title,
        _extent(bad, "labels") + setting,
        f"Renumber the labels to 0 to {bad.size - 1}"
        + (f", or give the model at least {highest(bad) + 1} classes." if bad.value > 0 else "."),
    )


def _vocabulary(bad: BadIndex) -> Reason | None:
    if bad.use is not Use.EMBEDDING:
        return None
    tokenizer, table = bad.tokenizer, _table(bad)
    if bad.value < 0:
        return Reason(
            "vocabulary",
            f"id {bad.value} is negative in {table}",
            "An embedding has no negative rows.",
            "If it marks padding, an unknown item or an ignored label, give it a row of its own, "
            "such as the padding id, before the lookup.",
        )
    is_words = bad.config.get("vocab_size", bad.size) == bad.size
    if tokenizer and tokenizer.token is not None and tokenizer.size > bad.size and is_words:
        return Reason(
            "vocabulary",
            f"the tokenizer has {tokenizer.size} tokens, but {table} has {bad.size} rows",
            f"Id {bad.value} is the token {tokenizer.token!r}.",
            "If this is the model's own tokenizer, with tokens added, resize the embedding before "
            "building the optimizer:\n    model.resize_token_embeddings(len(tokenizer))",
            vocabulary=tokenizer.size,
        )
    fix = (
        f"Give the embedding at least {highest(bad) + 1} rows: size it from the largest id of all "
        "the data, plus 1. Or renumber the ids from 0."
    )
    if is_marker(bad):
        fix = f"If {bad.value} marks a missing or unknown item, map it to a row of its own. {fix}"
    elif is_far_out(bad):
        fix = "Renumber the ids from 0 without gaps, and size the embedding from their number."
    if bad.has_sibling:
        fix += f" A layer has {bad.size} outputs too; if it scores these ids, resize it as well."
    return Reason(
        "vocabulary",
        f"id {bad.value} is past the end of the embedding {table}",
        starts_at_one(bad) or _extent(bad, "ids"),
        fix,
    )


def _other(bad: BadIndex) -> Reason:
    why = None
    fix = (
        f"Keep the index between 0 and {bad.size - 1} where it is computed, or make the tensor "
        "larger."
    )
    if bad.cast_from_nonfinite:
        why = "That is the integer which a NaN or an infinity turns into."
    elif highest(bad) == bad.size:
        why = f"It is exactly one past the end: the last index is {bad.size - 1}."
        fix = f"Make the index run from 0 to {bad.size - 1}; if it starts at 1, subtract 1."
        if is_upper_edge(bad):
            fix = (
                "If the upper edge belongs to the last cell, use "
                f"`index.{bad.dialect.clamp}(max={bad.size - 1})`."
            )
    elif is_marker(bad):
        why = (
            f"{bad.value} is a common marker for padding or an ignored label, which `{bad.op}` "
            "does not know."
        )
        fix = (
            f"Replace it first, with `index.masked_fill(index == {bad.value}, 0)`, and mask those "
            "positions in the result."
        )
    return Reason(
        "out-of-range",
        f"index {bad.value} is out of range for size {bad.size} in `{bad.op}`",
        why,
        fix,
    )
