"""Binary cross-entropy raised, since it was given numbers that are not probabilities."""

from __future__ import annotations

from torch import nn

from firstfault.frameworks.torch.base import values
from firstfault.observations.common import Maker
from firstfault.observations.misuse import UnboundedScores
from firstfault.watched import sites
from firstfault.watched.endings import message_of

_LOSS = "binary_cross_entropy"


def behind(error: BaseException, step: int) -> UnboundedScores | None:
    """The function that raised still has its arguments."""
    frames = (entry.tb_frame for entry in sites.traceback_entries(error.__traceback__))
    own = (f for f in frames if f.f_globals is vars(nn.functional) and f.f_code.co_name == _LOSS)
    frame = next((frame for frame in own if not sites.is_relay(frame.f_code)), None)
    if frame is None or "between 0 and 1" not in message_of(error):
        return None
    for name in ("input", "target"):
        numbers = values.floats(frame.f_locals[name])
        if numbers is not None and numbers.numel():
            low, high = (float(bound) for bound in numbers.detach().aminmax())
            if low < 0 or high > 1:
                place = next(iter(sites.user_locations(error.__traceback__)), None)
                return UnboundedScores(
                    step=step,
                    loss=Maker(_LOSS, place),
                    is_target=name == "target",
                    span=(low, high),
                )
    return None
