"""Tell numbers, words and paths from text that could be a key."""

from __future__ import annotations

import functools
import itertools
import re

# Each letter, and those that often follow it: the 300 commonest pairs in the words of Python's
# library, PyTorch and Transformers. They make up 98% of the pairs there, and 44% of random ones.
_FOLLOWERS = (
    "abcdfgiklmnprstuvwxy baceijlorsuy cacehiklmorstuy dadeilorstu eabcdefghiklmnopqrstuvwxy "
    "faefilorstuy gaeghilmnorsu haeiortu iabcdefglmnoprstvxz jeu keilsw lacdeilopstuvy "
    "mabdeimopsu nacdefghiklnopstuvy oabcdfgiklmnoprstuvw paehiloprstuy qu racdefgiklmnoprstuvwy "
    "sacefhiklmnopstuwy tacdefhilmoprstuwy uabcdefgilmnprst vaeio waehinors xceipt yinpst zaei"
)
_COMMON_PAIRS = {(row[0], letter) for row in _FOLLOWERS.split() for letter in row[1:]}
_NUMBER = re.compile(r"\d{1,14}(?:e\d+)?|\d+(?:x\d+)+|\d{8}T\d{4,6}Z?")  # Also shapes and times.
_FRACTION = re.compile(r"(?<=\d\.)\d{1,20}(?![^\We])")
_PIECE = re.compile(r"[A-Za-z0-9]+")
_SEGMENT = re.compile(r"\d+|[A-Z]?[a-z]+|[A-Z]+(?![a-z])")
_UNLIKE_A_NAME = re.compile(r"[A-Z]{2}\d+[a-z]{3}|(?=[a-f]*\d)(?=\d*[a-f])[\da-f]{10,}")
_ABBREVIATION = 5  # Up to this length anything passes, as `8x7B` and `nccl` must.
_LONGEST_WORD, _LONGEST_NAME = 24, 80


def words_of(name: str) -> list[str]:
    """`wandbAPIKey` and `--wandb-api-key` have the same."""
    return [segment.lower() for segment in _SEGMENT.findall(name)]


@functools.lru_cache(maxsize=4096)
def is_plain(text: str) -> bool:
    """Whether all between its punctuation is numbers, words and names such as `ResNet50`."""
    pieces = [p for p in _PIECE.findall(_FRACTION.sub("0", text)) if not _NUMBER.fullmatch(p)]
    oddities = [(len(piece), _oddities(piece)) for piece in pieces]
    if any(length > _ABBREVIATION and odd > _allowed(length) for length, odd in oddities):
        return False
    # A key may come in short groups of one length.
    groups = [length for length, odd in oddities if length >= 4 and odd >= 2]
    return all(groups.count(length) < 3 for length in groups)


def _allowed(length: int) -> int:
    """Fitted to keep the models' names in Transformers' documentation, and few random strings."""
    return 2 if 8 <= length < 14 else 3


def _oddities(piece: str) -> int:
    if len(piece) > _LONGEST_NAME:
        return len(piece)
    segments = _SEGMENT.findall(piece)
    count = 2 * len(_UNLIKE_A_NAME.findall(piece))
    for segment, following in itertools.zip_longest(segments, segments[1:], fillvalue=""):
        if segment.isdecimal():
            count += len(segment) // 9 * 3 + bool(following) * (1 + (len(segment) > 3))
        elif len(segment) > _LONGEST_WORD:
            count += len(segment)
        elif len(segment) <= 2:
            count += 1
        else:
            rare = sum(pair not in _COMMON_PAIRS for pair in itertools.pairwise(segment.lower()))
            count += min(rare, 1) if len(segment) <= 4 and segment.isupper() else rare
            count -= segment.istitle() and len(segment) >= 5 and not rare  # As in a class's name.
    return count
