"""What the recorder tells the other parts. `hooks/attach.py` says who listens, and in which order.

A cached call fires no event. A part that needs every call says so with `Recorders.want_calls`.
"""

from __future__ import annotations

from collections.abc import Callable

Listeners = tuple[Callable[..., None], ...]


class Events:
    """Each comment gives the listeners' arguments."""

    model_call: Listeners = ()  # The user's line, and the module if it is one.
    trained_module: Listeners = ()  # Recorder, call, module, side effects. It has parameters.
    no_grad_result: Listeners = ()  # Call, outputs.
    examined_operation: Listeners = ()  # Call, first operand, output, frame.
    after_read: Listeners = ()  # Tensor, result, frame.
    before_backward: Listeners = ()  # Recorder, call, roots.
    after_backward: Listeners = ()  # Call.
    parameter_write: Listeners = ()  # Recorder, call, parameters, operands.
    unfreezing: Listeners = ()  # Call, parameter.
    weights_used: Listeners = ()  # Recorder. This ends its hand-written update.
    weights_loaded: Listeners = ()  # Parameters, and the tensors that filled them or None.
    side_effects_changed: Listeners = ()
    forget_tensors: Listeners = ()
    # These two come outside our shield, and may raise for the program.
    before_read: Listeners = ()  # Tensor.
    after_model_call: Listeners = ()


def tell(listeners: Listeners, *arguments: object) -> None:
    for listener in listeners:
        listener(*arguments)
