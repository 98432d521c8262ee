"""A root-cause debugger for deep learning."""

from firstfault.api import clip_error, drop_bad_samples, run_in_float32

__all__ = ["clip_error", "drop_bad_samples", "run_in_float32"]
__version__ = "0.1.0"
