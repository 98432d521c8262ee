"""Save a sharded model with torch.distributed.checkpoint. Every rank writes its own shards."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from torch import nn

from firstfault.frameworks.torch.names import Names
from firstfault.frameworks.torch.ranks.peers import Peers
from firstfault.frameworks.torch.recorder import parameters_of
from firstfault.watched.muting import without_warnings
from firstfault.watched.saving import Unsavable

FOLDER = "sharded"
FORMAT = 2


def state_of(models: Mapping[str, nn.Module], optimizers: list[Any]) -> dict[str, Any]:
    from torch.distributed.checkpoint import state_dict

    state: dict[str, Any] = {
        name: state_dict.get_model_state_dict(model) for name, model in models.items()
    }
    for number, optimizer, name in _owners(models, optimizers):
        state[f"optimizer_{number}"] = state_dict.get_optimizer_state_dict(models[name], optimizer)
    return state


def loading(
    path: Callable[[str], str], names: Names, models: Mapping[str, nn.Module], optimizers: list[Any]
) -> Iterator[str]:
    """The lines that load a checkpoint, on any number of ranks."""
    parts = [(name, "model", names.variable(model) or name) for name, model in models.items()]
    for number, optimizer, name in _owners(models, optimizers):
        pair = f"{names.variable(models[name]) or name}, {names.variable(optimizer) or 'optimizer'}"
        parts.append((f"optimizer_{number}", "optimizer", pair))
    yield "from torch.distributed.checkpoint import load, state_dict"
    yield "saved = {}"
    for key, kind, given in parts:
        yield f'saved["{key}"] = state_dict.get_{kind}_state_dict({given})'
    yield f"load(saved, checkpoint_id={path(FOLDER)})"
    for key, kind, given in parts:
        yield f'state_dict.set_{kind}_state_dict({given}, saved["{key}"])'


def _owners(models: Mapping[str, nn.Module], optimizers: list[Any]) -> list[tuple[int, Any, str]]:
    """Each optimizer's number and model. Asking for an empty state would make PyTorch step."""
    return [
        (number, optimizer, name)
        for number, optimizer in enumerate(optimizers)
        for name, model in models.items()
        if optimizer.state
        and set(map(id, model.parameters())).issuperset(map(id, parameters_of(optimizer)))
    ]


def write_together(peers: Peers, draft: str | None, gather: Callable[[], dict[str, Any]]) -> None:
    """Rank 0 gives the folder. No rank enters the collectives unless all are ready to."""
    import torch.distributed.checkpoint as checkpoint

    def meet(subject: str, say: Any) -> dict[int, Any]:
        said = peers.meet(peers.everyone, f"save/{subject}", say)
        if said is None:
            raise Unsavable("the ranks did not all reach it together")
        return said

    folder, state, problem = meet("folder", draft)[0], {}, None
    try:
        state = gather()
        if not os.path.isdir(folder):
            problem = "the nodes do not share the folder"
    except Exception as error:
        problem = type(error).__name__
    if problems := meet("ready", problem):
        raise Unsavable(next(iter(problems.values())))
    try:
        with without_warnings():
            checkpoint.save(state, checkpoint_id=os.path.join(folder, FOLDER))
    except checkpoint.CheckpointException:
        raise Unsavable("a rank could not write its shards") from None  # It is no `Exception`.
