"""--on-fault repair: put a proved remedy on, and compute the step's gradients again."""

from __future__ import annotations

from dataclasses import replace

from torch import Tensor

from firstfault.frameworks.torch import private, values
from firstfault.frameworks.torch import scene as scenes
from firstfault.frameworks.torch.cure.changes import OptimizerOption, Several, Treatment
from firstfault.frameworks.torch.cure.rewriting import Rewrite
from firstfault.frameworks.torch.cure.trials import read
from firstfault.frameworks.torch.investigation import Diagnosis
from firstfault.frameworks.torch.ledger import Update
from firstfault.frameworks.torch.module_habits import copy_again, restore_buffers
from firstfault.frameworks.torch.patching import undoing
from firstfault.frameworks.torch.recorder import Recorder, parameters_of
from firstfault.frameworks.torch.replay import Change, Replay


def is_setting(cure: Treatment) -> bool:
    """Of the optimizer, so the gradients can stay as they are."""
    return isinstance(cure.change, OptimizerOption)


def put_on(recorder: Recorder, cure: Treatment) -> None:
    """For as long as the program is watched."""
    cure.change.install(undoing)
    if isinstance(cure.change, Rewrite | Several):
        recorder.lowest_place = private.place_under_users_modes() + 1


def repair(recorder: Recorder, update: Update, diagnosis: Diagnosis) -> bool:
    """Whether the update can now be made."""
    cure = diagnosis.cure
    assert cure
    if cure.lasts:
        put_on(recorder, cure)
    if is_setting(cure):
        return True
    if update.optimizer is None or not update.bad:
        return False  # The program has computed its own update from the bad gradient already.
    parameters = parameters_of(update.optimizer)
    scene = scenes.of_gradients(recorder, parameters)
    scene = replace(scene, prefer_live=diagnosis.prefer_live, kept=diagnosis.kept)
    with scene.played(None, Change() if cure.lasts else cure.change) as (replay, sandbox):
        result = read(scene, replay, sandbox)
        if replay.lost or not result.is_clean:
            return False
        gradients = [(leaf, leaf.grad) for leaf in sandbox.leaves]
        buffers, results = copy_again(recorder.clean_buffers), _spoiled_results(replay)
    restore_buffers(buffers)
    own = set(map(id, parameters))
    for leaf, gradient in gradients:  # Another optimizer's may come from the same backward pass.
        if id(leaf) in own or (leaf.grad is not None and values.kinds_in(leaf.grad)):
            leaf.grad = gradient
    for live, redone in results:
        live.data.copy_(redone)
    update.record |= {"loss": result.loss, "gradient_norm": result.gradient_norm}
    return True


def _spoiled_results(replay: Replay) -> list[tuple[Tensor, Tensor]]:
    """What the program still holds of the bad step, such as its loss or a hidden state."""
    pairs = ((ref(), replay.made(ref)) for call in replay.calls for ref in call.outputs)
    return [
        (live, redone.detach().clone())
        for live, redone in pairs
        if live is not None and redone is not None and _is_mended(live, redone)
    ]


def _is_mended(live: Tensor, redone: Tensor) -> bool:
    is_writable = values.floats(live) is live and live.shape == redone.shape and all(live.stride())
    return is_writable and bool(set(values.kinds_in(live)) - set(values.kinds_in(redone)))
