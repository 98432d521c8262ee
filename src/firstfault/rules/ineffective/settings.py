"""A setting of a parameter group that the optimizer does not read."""

from __future__ import annotations

import difflib
from collections.abc import Iterable

from firstfault.findings import Finding
from firstfault.observations.ineffective import UnreadSetting
from firstfault.rules import words

_SIMILAR = 0.8  # `weight_decay_rate` is 0.83 like `weight_decay`, and `lr_decay` 0.6.


def misspelt(key: str, known: Iterable[str]) -> list[str]:
    """The setting that this key is nearly, if there is one."""
    return difflib.get_close_matches(key, known, 1, _SIMILAR)


def judge_setting(seen: UnreadSetting) -> Finding:
    return words.warning(
        "ineffective/setting",
        f"`{seen.key}` is not a setting of {seen.optimizer}, and has no effect",
        f"Parameter group {seen.group} sets the key `{seen.key}` to {seen.value}. The optimizer "
        f"ignores it, and uses {seen.applied}.",
        f"Use {words.listed(seen.meant)} in its place.",
        (seen.set_at, "nothing reads this key"),
        (seen.created_at, "the groups are given here"),
        op=seen.key,
        step=seen.step,
        evidence={"key": seen.key, "value": seen.value},
    )
