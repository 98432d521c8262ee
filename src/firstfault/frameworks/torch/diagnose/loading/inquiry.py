"""Which load failed, and in which way its state does not fit."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import torch
from torch import nn

from firstfault.findings import Finding
from firstfault.frameworks.torch.diagnose.loading import state_keys
from firstfault.frameworks.torch.diagnose.loading.call import LOAD, LoadCall
from firstfault.frameworks.torch.diagnose.loading.keys import other_keys
from firstfault.frameworks.torch.diagnose.loading.optimizers import of_optimizer
from firstfault.frameworks.torch.diagnose.loading.shapes import other_size
from firstfault.frameworks.torch.diagnose.loading.state_keys import Shapes
from firstfault.frameworks.torch.diagnose.loading.states import shapes_in, shapes_of, states_in
from firstfault.frameworks.torch.program.records import Program
from firstfault.frameworks.torch.replay.replayer import Replayer
from firstfault.observations.loading import (
    Load,
    NoStateDict,
    OtherKeys,
)
from firstfault.rules import loading as rules
from firstfault.watched import sites


def diagnose(replayer: Replayer, program: Program, error: BaseException) -> Finding | None:
    entries = sites.traceback_entries(error.__traceback__)
    for entry in entries:
        frame = entry.tb_frame
        module, name = frame.f_globals.get("__name__", ""), frame.f_code.co_name
        is_step = name == "step" and module.startswith("torch.optim.")
        if sites.is_relay(frame.f_code) or not (is_step or name in (LOAD, "log_state_dict_report")):
            continue
        at, variables = LoadCall(replayer, program, entries), sites.variables_of(frame)
        if module == nn.Module.__module__:
            return _of_model(at, variables)
        if module.startswith("torch.optim.") and "self" in variables:
            if isinstance(variables["self"], torch.optim.Optimizer):
                return of_optimizer(at, variables["self"], variables.get("state_dict"))
        elif module.startswith("transformers.") and "loading_info" in variables:
            return _of_pretrained(at, variables["model"], variables["loading_info"])
    return None


def _of_model(at: LoadCall, variables: dict[str, Any]) -> Finding | None:
    model, state = variables["self"], variables["state_dict"]
    load, own = at.load(model), shapes_of(model)
    if found := _not_a_state(at, load, state, own):
        return rules.judge_no_state(found)
    saved = shapes_in(state)
    missing, unexpected = (variables.get(f"{k}_keys") or () for k in ("missing", "unexpected"))
    own = {
        **own,
        **dict.fromkeys(k for k in (*missing, *saved) if k not in own and k not in unexpected),
    }
    resized = state_keys.resized(saved, own)
    if variables["strict"] and (missing or unexpected):
        keys = OtherKeys(
            load=load, missing=tuple(missing), unexpected=tuple(unexpected), total=len(own)
        )
        keys = other_keys(at, keys, model, saved, own)
        if not resized or keys.cure or keys.repeated or keys.trail[1:] or (missing and unexpected):
            return rules.judge_keys(keys)
    return rules.judge_size(other_size(at, load, model, saved, own)) if resized else None


def _of_pretrained(at: LoadCall, model: nn.Module, report: Any) -> Finding | None:
    own = shapes_of(model)
    saved = {key: tuple(shape) for key, shape, _ in getattr(report, "mismatched_keys", ())}
    if not state_keys.resized(saved, own):
        return None
    return rules.judge_size(other_size(at, at.load(model), model, saved, own))


def _not_a_state(at: LoadCall, load: Load, given: Any, own: Shapes) -> NoStateDict | None:
    seen = NoStateDict(load=load, kind=type(given).__name__)
    is_mapping = isinstance(given, Mapping)
    if is_mapping and not own.keys().isdisjoint(given):
        return None
    options = []
    for template, key, state in states_in(given):
        saved = shapes_in(state)
        if not state_keys.has_keys(saved, own) and (renamed := state_keys.renaming(saved, own)):
            template, saved = renamed.template.replace("STATE", template), renamed.state
        if shared := len(saved.keys() & own):
            is_fit = state_keys.fits(saved, own)
            options.append(((is_fit, shared), key, at.cure(template, is_fit)))
    if options:
        _, key, cure = max(options, key=lambda option: option[0])
        return replace(
            seen, keys=tuple(map(str, given)) if is_mapping else (), inner=key, cure=cure
        )
    if isinstance(given, str) or hasattr(given, "__fspath__"):
        return replace(seen, kind="path", cure=at.cure("torch.load(STATE)", False))
    return None if is_mapping else seen
