"""What every backend is given, and what it may need."""

from __future__ import annotations

import importlib
import importlib.util
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

from firstfault.errors import UsageError

Item = TypeVar("Item")

GRAPHS_ARE_FOR = "--graphs is for a ggml program, with a backend as the candidate"
_EXTRAS = {
    "numpy": "compare",
    "torch": "compare-torch",
    "transformers": "compare-hf",
    "onnx": "compare-onnx",
    "onnxruntime": "compare-onnx",
    "onnxscript": "compare-onnx",
    "paddle": "compare-paddle",
    "soundfile": "compare",
    "soxr": "compare",
}


@dataclass(frozen=True, kw_only=True)
class Job:
    scratch: Path
    out: Path | None = None  # For the blamed operation and its inputs.
    tolerance: float | None = None
    backward: bool = False
    graphs: int | None = None  # How many of a ggml program to compare.
    progress: Callable[[str], None] = lambda text: None


def require(*packages: str, purpose: str) -> None:
    for package in packages:
        if importlib.util.find_spec(package) is None:
            raise UsageError(
                f"{purpose} needs {package}, which is not installed; {_how_to_get(package)}"
            )


def failure(what: str, error: BaseException) -> UsageError:
    """Of the user's own code, which may lack one of our extras."""
    missing = error.name if isinstance(error, ModuleNotFoundError) else None
    advice = f"; {_how_to_get(missing)}" if missing in _EXTRAS else ""
    return UsageError(f"{what} failed: {one_line(error)}{advice}")


def _how_to_get(package: str) -> str:
    name = "paddlepaddle" if package == "paddle" else package
    return (
        f'run `pip install {name}`, or `pip install ".[{_EXTRAS[package]}]"` in firstfault\'s clone'
    )


def backend(name: str) -> Any:
    """Imported by name, so that only the frameworks of this comparison are loaded."""
    return importlib.import_module(f"firstfault.compare.backends.{name}")


def one_line(error: BaseException) -> str:
    text = " ".join(str(error).split())
    return f"{type(error).__name__}: {text[:300]}" if text else type(error).__name__


def smallest(items: Sequence[Item], suffices: Callable[[list[Item]], bool]) -> list[Item]:
    """A part of `items` that suffices and has none to spare. Earlier items are dropped first."""
    kept, width = list(items), max(1, len(items) // 2)
    while True:
        start = 0
        while start < len(kept):
            rest = kept[:start] + kept[start + width :]
            if rest and suffices(rest):
                kept = rest
            else:
                start += width
        if width == 1:
            return kept
        width = max(1, min(width, len(kept)) // 2)
