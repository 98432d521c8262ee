"""What an evaluation's labels and predicted classes show, side by side."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Sequence

from firstfault.observations.validation import Renaming

Pairs = Sequence[tuple[int, int]]  # A label, and the class that was predicted for its sample.

FEWEST_PAIRS = 32
_SIGMAS = 3  # Chance gives such a difference once in 700 times.
_MOSTLY, _FEWEST_OF_A_CLASS = 0.6, 4  # Of one label's samples, that all get one other class.
_FAR_BETTER = 0.2  # Of accuracy. Two classes that are merely hard to tell apart cost less.


def accuracy(pairs: Pairs) -> float:
    return sum(label == answer for label, answer in pairs) / len(pairs)


def chance(pairs: Pairs) -> float:
    """The accuracy of the same predictions against other samples' labels."""
    labels, answers = (Counter(side) for side in zip(*pairs, strict=True))
    return sum(count * answers[label] for label, count in labels.items()) / len(pairs) ** 2


def is_unrelated(pairs: Pairs) -> bool:
    """For a model that gives several answers: one that has only one shows nothing."""
    expected = chance(pairs)
    noise = math.sqrt(expected * (1 - expected) / len(pairs))
    is_varied = all(len(set(side)) > 1 for side in zip(*pairs, strict=True))
    return is_varied and abs(accuracy(pairs) - expected) <= _SIGMAS * noise


def is_sound(pairs: Pairs) -> bool:
    """More than half way from chance to perfect, and no class is taken for another."""
    return accuracy(pairs) > (1 + chance(pairs)) / 2 and not renaming(pairs)


def renaming(pairs: Pairs) -> Renaming | None:
    """Other numbers for the labels, each used once, under which the model is far better."""
    sizes, given = Counter(label for label, _ in pairs), dict[int, int]()
    for (label, answer), count in Counter(pairs).most_common():
        is_free = label not in given and answer not in given.values()
        if is_free and count >= max(_FEWEST_OF_A_CLASS, _MOSTLY * sizes[label]):
            given[label] = answer
    renamed = [(given.get(label, -1), answer) for label, answer in pairs]
    before, after = accuracy(pairs), accuracy(renamed)
    moves = tuple(sorted(move for move in given.items() if move[0] != move[1]))
    if len(moves) < 2 or after < max(_MOSTLY, before + _FAR_BETTER) or is_unrelated(renamed):
        return None
    return Renaming(moves, before, after, len(pairs))
