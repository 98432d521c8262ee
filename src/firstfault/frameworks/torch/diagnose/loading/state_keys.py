"""How the keys of a checkpoint could become a model's. Only names and shapes are looked at."""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping
from typing import NamedTuple

from firstfault.observations.common import Shape

Shapes = Mapping[str, Shape | None]  # None for an entry that is no tensor, or a lazy one.

_WRAPPERS = ("module.", "_orig_mod.")
_COMPARED = 32  # Keys of each side that are paired to find a prefix; a cap on time.
_LAYER_COUNT = "num_batches_tracked"  # PyTorch loads a checkpoint that lacks it.


class Renaming(NamedTuple):
    template: str  # An expression in which `STATE` stands for the state dict.
    state: Shapes  # What that gives.
    prefixes: tuple[str, str] | None = None
    layers: tuple[tuple[str, str], ...] = ()


def fits(state: Shapes, own: Shapes) -> bool:
    return has_keys(state, own) and not resized(state, own)


def has_keys(state: Shapes, own: Shapes) -> bool:
    return not state.keys() - own and all(key.endswith(_LAYER_COUNT) for key in own.keys() - state)


def resized(state: Shapes, own: Shapes) -> list[str]:
    return [key for key in own if None not in (own[key], state.get(key)) and own[key] != state[key]]


def renaming(state: Shapes, own: Shapes) -> Renaming | None:
    """One that gives the model's keys, or else a prefix that gives at least half of them."""
    options = [*_unwrapped(state, own), *_prefixed(state, own)]
    whole = [option for option in options if has_keys(option.state, own)]
    if found := next(iter(whole), None) or _in_order(state, own):
        return found
    best = max(options, key=lambda option: len(option.state.keys() & own), default=None)
    shared = len(best.state.keys() & own) if best else 0
    return best if 2 * shared >= len(own) and shared > len(state.keys() & own) else None


def _unwrapped(state: Shapes, own: Shapes) -> list[Renaming]:
    """A wrapper around one part of a model puts its name in the middle of a key."""
    return [
        Renaming(
            f'{{k.replace(".{name}", "."): v for k, v in STATE.items()}}',
            {key.replace(f".{name}", "."): shape for key, shape in state.items()},
            (name, ""),
        )
        for name in _WRAPPERS
        if any(f".{name}" in key for key in state.keys() - own)
    ]


def _prefixed(state: Shapes, own: Shapes) -> list[Renaming]:
    unexpected = [key for key in state if key not in own]
    missing = [key for key in own if key not in state]
    pairs: Counter[tuple[str, str]] = Counter()
    for key in unexpected[:: 1 + len(unexpected) // _COMPARED]:
        for other in missing:
            if key.endswith(f".{other}") or other.endswith(f".{key}"):
                pairs[key.removesuffix(other), other.removesuffix(key)] += 1
            elif key.partition(".")[0] + "." in _WRAPPERS and other.endswith(key[key.index(".") :]):
                pairs[key[: key.index(".") + 1], other.removesuffix(key.partition(".")[2])] += 1
    found = []
    for (old, new), _ in pairs.most_common(_COMPARED):
        old, new = (prefix if prefix.endswith(".") else "" for prefix in (old, new))
        name = " + ".join([f'"{new}"'] * bool(new) + [f'k.removeprefix("{old}")' if old else "k"])
        kept = {new + key.removeprefix(old): s for key, s in state.items() if key.startswith(old)}
        only = f' if k.startswith("{old}")' if len(kept) < len(state) else ""
        found.append(Renaming(f"{{{name}: v for k, v in STATE.items(){only}}}", kept, (old, new)))
    return found


def _in_order(state: Shapes, own: Shapes) -> Renaming | None:
    """The same tensors in the same order, in layers of other names."""
    if len(state) != len(own) or state.keys() == own.keys():
        return None
    layers: dict[str, str] = {}
    for key, other in zip(state, own, strict=True):
        (old, _, leaf), (new, _, own_leaf) = key.rpartition("."), other.rpartition(".")
        if (leaf, state[key]) != (own_leaf, own[other]):
            return None
        layers |= {old: new} if old != new else {}
    template = "dict(zip(MODEL.state_dict(), STATE.values()))"
    return Renaming(template, own, layers=tuple(layers.items()))


def repeated(state: Shapes, own: Shapes) -> tuple[str, int, int] | None:
    """A list of like layers that is longer on one side: its name, its saved and its own length."""
    lone = [key for key in (*state, *own) if (key in state) != (key in own)]
    parts = lone[0].split(".") if lone else []
    for at in (n for n, part in enumerate(parts) if part.isdigit()):
        path = "".join(f"{part}." for part in parts[:at])
        saved, built = (
            {key[len(path) :].partition(".")[0] for key in keys if key.startswith(path)}
            for keys in (state, own)
        )
        if saved and built and len(saved) != len(built) and all(k.startswith(path) for k in lone):
            return path.rstrip("."), len(saved), len(built)
    return None
