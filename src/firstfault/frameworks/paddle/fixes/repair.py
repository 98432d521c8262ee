"""--on-fault repair: put a proved fix on, and compute the step's gradients again."""

from __future__ import annotations

from firstfault.frameworks.paddle import remedies
from firstfault.frameworks.paddle.base import values
from firstfault.frameworks.paddle.program.optimizers import Update
from firstfault.frameworks.paddle.record.recorder import Recorder
from firstfault.training.diagnosis import Repair


def put_on(recorder: Recorder, update: Update, repair: Repair) -> bool:
    """Returns whether the update can now be made."""
    change, plan = repair.how
    # A redone step would bypass a GradScaler's unscaling, and hooks on the parameters.
    is_plain = not (update.has_moved or update.was_scaled or recorder.hooks_parameters)
    replay = plan.play(change) if is_plain and update.is_whole else None
    if change.clipped_layer is not None:
        remedies.ErrorClipping(change.clipped_layer, change.threshold)
    elif repair.lasts:
        recorder.rewrites[:0] = change.rewrites
    if replay is None or replay.is_partial or not (result := plan.result(replay)).is_clean:
        return False
    redone = [replay.gradient_of(parameter) for parameter in update.parameters]
    if not all(found is None or found.is_dense() for found in (*redone, *update.gradients)):
        return False
    for parameter, live, found in zip(update.parameters, update.gradients, redone, strict=True):
        if found is None:
            parameter.clear_gradient()
        else:
            values.overwrite(live, found)
    for live, _ in recorder.step.statistics.values():
        if (copy := replay.copy_of(live)) is not None:
            values.overwrite(live, copy)
    for slot, found in replay.made.items():  # The loss, or a state that is carried on.
        live = slot.ref()
        is_writable = live is not None and slot.pinned is None and live.is_contiguous()
        if is_writable and set(values.kinds_in(live)) - set(values.kinds_in(found)):
            values.overwrite(live, found.detach().contiguous())
    update.summary.loss, update.summary.gradient_norm = result.loss, result.gradient_norm
    return True
