"""Validation that lies."""

from __future__ import annotations

import math
from collections.abc import Sequence

from firstfault.findings import Finding, Severity
from firstfault.observations.validation import (
    Comparison,
    OtherClasses,
    OtherInputs,
    Overlap,
    RandomEvaluation,
    SharedSamples,
    Spread,
    Unpaired,
)
from firstfault.rules import words
from firstfault.rules.learning.stuck import told_apart
from firstfault.rules.words import count, number, percent

_SHIFT, _RATIO = 0.5, 1.5  # In standard deviations, and of them. Two fair batches differ by less.
_FAR, _OTHER_UNIT = 4, 8  # The same, for more than a change of domain gives.
_LEAST_SHARE, _FEWEST_SHARED = 0.05, 8  # Public data sets have 1 to 3% of duplicates.
_SHOWN_MOVES = 4
_NEARLY_ALL = 0.98
_FEW_KINDS = 0.15  # Of the samples. Fewer are drawn from a small stock, and not copied.
_BEYOND_CHANCE = 3  # Times the share that the training set's own duplicates would give.
_RANDOM = {
    "attention": (
        "attention dropout",
        "`{op}` is given its `dropout_p`, and never looks at the mode.",
        "Pass `dropout_p=p if self.training else 0.0`.",
    ),
    "function": (
        "dropout",
        "`{op}` is called with `training=True`, which is its default.",
        "Pass `training=self.training`.",
    ),
    "stray layer": (
        "dropout",
        "Its dropout layer is not among the model's submodules, so `eval()` does not reach it.",
        "Make the layer in `__init__`, and hold it as an attribute or in an `nn.ModuleList`.",
    ),
    "mask": (
        "a random dropout mask",
        "`{op}` draws a mask that is applied whatever the mode.",
        "Apply the mask only `if self.training`.",
    ),
    "noise": (
        "random noise",
        "`{op}` draws noise that is applied whatever the mode.",
        "Apply the noise only `if self.training`.",
    ),
}


def differ(training: Spread, evaluation: Spread) -> bool:
    """Enough to try an experiment."""
    shift, ratio = _distance(training, evaluation)
    return shift > _SHIFT or ratio > _RATIO


def judge_inputs(seen: OtherInputs) -> Finding:
    if seen.columns:
        return _judge_columns(seen, *seen.columns)
    training, evaluation = seen.training, seen.evaluation
    shift, ratio = _distance(training, evaluation)
    is_raw = _is_unit(evaluation) and _is_centred(training)
    is_sure = is_raw or ratio > _OTHER_UNIT**2
    if not seen.has_other_evaluation:
        is_sure |= seen.is_stored_alike or seen.is_reversed or ratio > _OTHER_UNIT
        is_sure |= _is_unit(training) and _is_standard(evaluation) and _is_rescaled(seen)
        is_sure |= shift > _FAR and (_is_standard(training) or _is_standard(evaluation))
    where = "" if seen.channel is None else f" in channel {seen.channel}"
    change = "its channels reversed" if seen.is_reversed else "the training's mean and spread"
    return words.warning(
        "learning/validation-inputs",
        "the validation inputs have their channels in another order than in training"
        if seen.is_reversed
        else "the validation inputs are not normalised as the training inputs are",
        words.sentences(
            f"In training, the inputs of `{seen.model}`{where} have {_spread(training)}. In this "
            f"evaluation they have {_spread(evaluation)}.",
            "The two data sets store like values, so their preprocessing differs."
            if seen.is_stored_alike
            else None,
            f"Given {change}, the same batch {_scores(seen.scores)}.",
            None if is_sure else "That is as it should be if the data is from another domain.",
        ),
        "Prepare the evaluation inputs with the same transform as in training: the same scale, "
        "mean, standard deviation and order of channels.",
        *seen.places,
        severity=Severity.WARNING if is_sure else Severity.NOTE,
        module=seen.model,
        step=seen.step,
        reproduced=True,
        evidence={
            "training": training._asdict(),
            "evaluation": evaluation._asdict(),
            **_evidence(seen.scores),
        },
    )


def _judge_columns(seen: OtherInputs, trained: Sequence[str], evaluated: Sequence[str]) -> Finding:
    at = next(n for n, name in enumerate(trained) if name != evaluated[n])
    return words.warning(
        "learning/validation-inputs",
        "the validation inputs have their feature columns in another order than in training",
        f"With its {len(trained)} columns put back in the training's order, the same batch "
        f"{_scores(seen.scores)}. Going by the program's list of names, column {at} is "
        f"`{trained[at]}` in training and `{evaluated[at]}` in this evaluation.",
        "Pick the columns of every set by one list of names, and do not sort it for only one.",
        *seen.places,
        module=seen.model,
        step=seen.step,
        reproduced=True,
        evidence=_evidence(seen.scores),
    )


def judge_classes(seen: OtherClasses) -> Finding:
    moves, before, after, samples = seen.renaming
    # An attack or a shortcut that no longer holds also turns answers round, mostly of two classes.
    is_sure = seen.is_stored and len(moves) > 2 and not seen.has_other_evaluation
    is_sure |= bool(seen.numbered_at) and (seen.is_stored or not seen.has_other_evaluation)
    shown = ", ".join(f"{label} as {answer}" for label, answer in moves[:_SHOWN_MOVES])
    return words.warning(
        "learning/validation-labels",
        "the validation labels number the classes in another order than the training labels",
        words.sentences(
            f"On {count(samples, 'sample')} of the evaluation, `{seen.model}` has an accuracy of "
            f"{percent(before)}. Its mistakes follow a fixed mapping: it predicts label {shown}"
            f"{', and so on' * (len(moves) > _SHOWN_MOVES)}. With the labels swapped so, the "
            f"accuracy is {percent(after)}.",
            None if is_sure else "That may be meant, as in a test of robustness.",
        ),
        "Build one map from class name to index, on the training set, and use it for every set.",
        *(
            (location, "the evaluation's classes are numbered here")
            for location in seen.numbered_at[:3]
        ),
        *seen.places,
        severity=Severity.WARNING if is_sure else Severity.NOTE,
        module=seen.model,
        step=seen.step,
        evidence={
            "measure": "accuracy",
            "as_run": before,
            "changed": after,
            "moves": [*map(list, moves)],
        },
    )


def judge_unpaired(seen: Unpaired) -> Finding:
    why, fix, places = told_apart(seen.reorderings)
    return words.warning(
        "learning/unrelated-labels",
        "the labels do not belong to their inputs",
        f"The training loss has fallen to {number(seen.loss)}. But on "
        f"{count(seen.samples, 'sample')} of the evaluation the accuracy is "
        f"{percent(seen.accuracy)}, and it would be {percent(seen.chance)} against the labels of "
        f"other samples, so the model has found no relation that holds there. {why}",
        fix,
        *places,
        (seen.scored_at, "scored here"),
        step=seen.step,
        evidence={"loss": seen.loss, "accuracy": seen.accuracy, "chance": seen.chance},
    )


def is_notable(overlap: Overlap) -> bool:
    """False for a few duplicates, and for those that come by chance from a small stock."""
    if overlap.shared < max(_FEWEST_SHARED, _LEAST_SHARE * overlap.evaluated):
        return False
    is_natural = overlap.variety == "small" or overlap.distinct < _FEW_KINDS * overlap.trained
    return overlap.variety == "indices" or not is_natural or is_beyond_chance(overlap)


def judge_overlap(seen: SharedSamples) -> Finding | None:
    overlap, score = seen.overlap, seen.score
    share = overlap.shared / overlap.evaluated
    is_copied = overlap.variety != "indices" and not is_beyond_chance(overlap)
    if not is_notable(overlap):
        return None
    # Programs evaluate on the training set, or on all their data, on purpose.
    is_whole = overlap.shared >= overlap.distinct * _NEARLY_ALL
    if (share >= _NEARLY_ALL or is_whole) and not seen.name:
        return None
    is_sure = not (is_whole and share >= _NEARLY_ALL)
    if is_copied:  # Draws from a small stock look the same, so it takes two more signs.
        is_flattering = bool(score and score.is_flattering)
        is_measured = overlap.variety == "continuous"
        is_sure = (is_measured and bool(seen.copying)) or (
            is_flattering and (is_measured or seen.copying == "repeated")
        )
        if not (is_sure or is_flattering):
            return None
    figures = None
    if score and score.honest is not None and score.shared is not None:
        figures = (
            f"At step {score.step}, on {count(score.samples, 'sample')} of the evaluation, the "
            f"{score.measure} is {number(score.whole)}: {number(score.shared)} on the shared "
            f"samples, and {number(score.honest)} on the others, which is the honest score."
        )
    elif share >= _NEARLY_ALL:
        figures = "So the score is one of training data, and too few are left for an honest one."
    return words.warning(
        "learning/validation-overlap",
        f"{percent(share)} of the validation samples are also in the training set",
        words.sentences(
            f"{overlap.shared} of the {overlap.evaluated} evaluated samples"
            f"{f' (`{seen.name}`)' if seen.name else ''} are identical to one of the "
            f"{overlap.trained} that `{seen.model}` is trained on, as number {overlap.first[0]} "
            f"is to number {overlap.first[1]}. This overlap leaks training data into validation.",
            f"The training set holds duplicates too ({overlap.distinct} distinct samples), so the "
            "copies were there before the split."
            if is_copied
            else None,
            figures,
        ),
        "Split first, then oversample or repeat only the training part. Drop duplicates before "
        "the split."
        if is_copied
        else "Take both sets from one split, so that no sample is in both.",
        *seen.places,
        severity=Severity.WARNING if is_sure else Severity.NOTE,
        module=seen.model,
        step=seen.step,
        evidence={
            "shared": overlap.shared,
            "evaluated": overlap.evaluated,
            "trained": overlap.trained,
            "score": score._asdict() if score else None,
        },
    )


def judge_randomness(seen: RandomEvaluation) -> Finding:
    what, how, fix = _RANDOM[seen.kind]
    is_sure = seen.kind != "noise" or seen.scores.is_better
    return words.warning(
        "learning/random-validation",
        f"{what} stays on while `{seen.model}` is evaluated",
        words.sentences(
            f"The model is in eval mode, but its result is random. {how.format(op=seen.op)}",
            f"Without that, the same batch {_scores(seen.scores)}."
            if number(seen.scores.before) != number(seen.scores.after)
            else None,
        ),
        fix,
        *seen.places,
        severity=Severity.WARNING if is_sure else Severity.NOTE,
        op=seen.op,
        module=seen.module or seen.model,
        step=seen.step,
        reproduced=True,
        evidence=_evidence(seen.scores),
    )


def is_beyond_chance(overlap: Overlap) -> bool:
    """A fresh sample has a copy in the training set about as often as a training sample has."""
    expected = (overlap.repeated + 1) / overlap.trained
    return overlap.shared / overlap.evaluated > _BEYOND_CHANCE * expected


def _distance(one: Spread, other: Spread) -> tuple[float, float]:
    low, high = sorted((one.std, other.std))
    if not low > 0:
        return 0.0, 1.0
    return abs(one.mean - other.mean) / math.sqrt(low * high), high / low


def _is_rescaled(seen: OtherInputs) -> bool:
    """Added noise would give it longer tails."""
    one, other = ((s.high - s.low) / s.std for s in (seen.training, seen.evaluation))
    return other < _RATIO * one


def _is_unit(spread: Spread) -> bool:
    return spread.low >= 0 and spread.high <= 1


def _is_centred(spread: Spread) -> bool:
    return spread.low < 0 and abs(spread.mean) < spread.std


def _is_standard(spread: Spread) -> bool:
    return abs(spread.mean) < _SHIFT and 1 / _RATIO < spread.std < _RATIO and spread.low < 0


def _spread(spread: Spread) -> str:
    return (
        f"a mean of {number(spread.mean)} and a standard deviation of {number(spread.std)} (from "
        f"{number(spread.low)} to {number(spread.high)})"
    )


def _scores(scores: Comparison) -> str:
    article = "an" if scores.measure == "accuracy" else "a"
    return (
        f"of {scores.samples} has {article} {scores.measure} of {number(scores.after)} instead of "
        f"{number(scores.before)}"
    )


def _evidence(scores: Comparison) -> dict[str, object]:
    return {"measure": scores.measure, "as_run": scores.before, "changed": scores.after}
