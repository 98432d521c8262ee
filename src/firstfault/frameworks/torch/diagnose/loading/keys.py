"""A state whose keys are not the model's."""

from __future__ import annotations

import ast
from dataclasses import replace

from torch import nn

from firstfault.frameworks.torch.base import private, structure
from firstfault.frameworks.torch.diagnose import sizes
from firstfault.frameworks.torch.diagnose.loading import state_keys
from firstfault.frameworks.torch.diagnose.loading.call import LoadCall
from firstfault.frameworks.torch.diagnose.loading.state_keys import Shapes
from firstfault.observations.loading import (
    OtherKeys,
)
from firstfault.training.size_trails import trail_of
from firstfault.watched.origins import Spot
from firstfault.watched.source_file import name_of

_WRAPPING = {
    "_orig_mod.": ("compile",),
    "module.": ("DataParallel", "DistributedDataParallel", "DDP", "AveragedModel"),
}
# A part of a key, and the calls that put it there.
_ALTERING = {
    "weight_mask": (
        "l1_unstructured",
        "random_unstructured",
        "ln_structured",
        "global_unstructured",
    ),
    "weight_orig": ("spectral_norm",),
    "weight_g": ("weight_norm",),
    "parametrizations.": ("weight_norm", "spectral_norm", "orthogonal", "register_parametrization"),
    "lora_": ("get_peft_model", "inject_adapter_in_model"),
    "_packed_params": ("quantize_dynamic", "convert"),
}
_LAYER_SETTINGS = {"_reverse": "bidirectional", "_l": "num_layers", "bias": "bias"}


def other_keys(
    at: LoadCall, seen: OtherKeys, model: nn.Module, saved: Shapes, own: Shapes
) -> OtherKeys:
    renamed = state_keys.renaming(saved, own)
    lone = [*seen.missing, *seen.unexpected]
    mark = next((mark for mark in _ALTERING if any(mark in key for key in lone)), None)
    if mark and not (renamed and state_keys.has_keys(renamed.state, own)):
        return replace(seen, load=at.changed(seen.load, *_ALTERING[mark]), mark=mark)
    if not renamed and seen.unexpected and 2 * len(seen.missing) > seen.total:
        return replace(seen, is_foreign=True, fitting=at.fitting(saved))
    if renamed:
        names = [name for prefix in renamed.prefixes or () for name in _WRAPPING.get(prefix, ())]
        calls = [c for c in at.origins.calls(*names) if ast.unparse(c.node.func) != "re.compile"]
        seen = replace(
            seen,
            prefixes=renamed.prefixes,
            renamed=renamed.layers,
            wrapped_at=calls[0].location() if calls else None,
            cure=at.cure(renamed.template, state_keys.fits(renamed.state, own)),
        )
        if renamed.prefixes:
            return seen
    repeated = None if renamed else state_keys.repeated(saved, own)
    trail = _layer_trail(at, model, (seen.missing or seen.unexpected)[0], repeated)
    return replace(seen, repeated=repeated, trail=tuple(map(Spot.link, trail)))


def _layer_trail(
    at: LoadCall, model: nn.Module, key: str, repeated: tuple[str, int, int] | None
) -> list[Spot]:
    """To the setting that decides whether the model has this key."""
    modules = dict(structure.named_modules(model, repeats=True))
    if repeated:
        return _depth_trail(at, modules, repeated[0], repeated[2])
    path, _, leaf = key.rpartition(".")
    module = modules.get(path)
    if module is None or not (calls := at.creating(module)):
        return []
    names = (name for part, name in _LAYER_SETTINGS.items() if part in leaf)
    is_direct = name_of(calls[0].node) == type(module).__name__
    start = sizes.setting(calls[0], module, next(names, None)) if is_direct else None
    return trail_of(at.origins, start, 0, calls) if start else calls[:1]


def _depth_trail(at: LoadCall, modules: dict[str, nn.Module], path: str, depth: int) -> list[Spot]:
    """From the loop that makes these layers, or the `TransformerEncoder` that copies one."""
    for layer in private.children_of(modules[path]).values() if path in modules else ():
        calls = at.creating(layer)
        if start := next(filter(None, (_count_around(at, call) for call in calls)), None):
            return trail_of(at.origins, start, depth, calls)
    stack = path.rpartition(".")[0]
    owner, _, name = stack.rpartition(".")
    call = at.origins.attribute(type(modules[owner]), name) if name else None
    start = call and sizes.setting(call, modules[stack], "num_layers")
    built = at.building(modules[""])
    return trail_of(at.origins, start, depth, [built] if built else []) if start else []


def _count_around(at: LoadCall, call: Spot) -> Spot | None:
    """What the loop or comprehension that holds this call goes through."""
    source = at.origins.sources.file(call.file)
    for node in source.ancestors(call.node) if source else ():
        loops = getattr(node, "generators", [node] if isinstance(node, ast.For) else [])
        for loop in loops:
            is_range = name_of(loop.iter) == "range" and len(loop.iter.args) == 1
            return Spot(call.file, loop.iter.args[0] if is_range else loop.iter)
    return None
