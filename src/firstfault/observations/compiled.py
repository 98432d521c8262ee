"""A step that is finite when run eagerly, and not when compiled."""

from dataclasses import dataclass

from firstfault.findings import Location


@dataclass(frozen=True, kw_only=True)
class Miscompiled:
    step: int
    name: str  # Of the compiled module or function.
    location: Location | None
    backward: bool  # Its results are finite, and its gradients are not.
    without_dropout: bool  # Both were run so, as each draws other random numbers.
    inputs: str | None  # The file that holds the call's arguments.
