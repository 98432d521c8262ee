"""Tell what a SUBJECT or a CANDIDATE is, before any framework is loaded."""

from __future__ import annotations

import os
import re
import shlex
import shutil
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from enum import Enum, auto
from pathlib import Path
from typing import Any, ClassVar

from firstfault.errors import UsageError
from firstfault.observations.divergence import Comparison

Comparer = Callable[[Any], Comparison]  # Given an input, or None for the subject's own.

GGML_MAGIC = b"lmgg"


class Form(Enum):
    FUNCTION = auto()
    OBJECT = auto()
    PRETRAINED = auto()
    ONNX = auto()
    GGML = auto()
    COMMAND = auto()
    PRECISION = auto()
    COMPILE = auto()
    INT8 = auto()
    VARIANT = auto()  # The same model, called in another way.
    ONNX_RUNTIME = auto()
    WHISPER_CPP = auto()
    DEVICE = auto()  # Perhaps a ggml backend; only ggml can tell.


_KEYWORDS = {
    **dict.fromkeys(
        ["float16", "bfloat16", "autocast-float16", "autocast-bfloat16", "cuda"], Form.PRECISION
    ),
    "compile": Form.COMPILE,
    "int8": Form.INT8,
    **dict.fromkeys(["batched", "left-padded", "right-padded", "kv-cache", "sdpa"], Form.VARIANT),
    "onnxruntime": Form.ONNX_RUNTIME,
    "whisper.cpp": Form.WHISPER_CPP,
    "whisper.cpp:flash-attn": Form.WHISPER_CPP,
}


@dataclass(frozen=True)
class Target:
    form: Form
    name: str
    path: Path | None = None
    value: Any = None

    HINT: ClassVar[str] = f"choose from {', '.join(_KEYWORDS)}, or give another model"


def subject(given: Any) -> Target:
    if isinstance(given, list) and given and all(isinstance(w, str | os.PathLike) for w in given):
        return command(list(map(os.fspath, given)))
    if not isinstance(given, str | os.PathLike):
        model = given[0] if isinstance(given, tuple | list) and given else given
        return Target(Form.OBJECT, getattr(model, "__name__", type(model).__name__), value=given)
    text = os.fspath(given)
    if text.startswith("hf:") and text[3:]:
        return Target(Form.PRETRAINED, text)
    file, _, function = text.rpartition(":")
    if file.endswith(".py") and not os.path.exists(text):
        if not os.path.isfile(file):
            raise UsageError(f"there is no file {file}")
        return Target(Form.FUNCTION, f"{file}:{function}", Path(file))
    return _of_path(text)


def is_model(word: str) -> bool:
    """Otherwise it starts a command: a program on the PATH, or a file that can be run."""
    if Path(word).suffix in (".py", ".onnx", ".bin", ".gguf"):  # Some disks make all executable.
        return True
    is_bare_name = re.fullmatch(r"[\w-]+", word) and not os.path.exists(word)
    return shutil.which(word) is None and not is_bare_name


def command(words: Sequence[str]) -> Target:
    return Target(Form.COMMAND, shlex.join(words), value=list(words))


def candidate(given: Any) -> Target:
    if type(given).__name__ == "dtype":
        given = str(given).removeprefix("torch.")
    if isinstance(given, str) and given in _KEYWORDS:
        return Target(_KEYWORDS[given], given)
    if isinstance(given, str) and re.fullmatch(r"attention:\w+", given):
        return Target(Form.VARIANT, given)
    if isinstance(given, str) and re.fullmatch(r"[\w-]+", given) and not os.path.isdir(given):
        return Target(Form.DEVICE, given)
    found = subject(given)
    if found.form is Form.COMMAND:
        raise UsageError(f"a command cannot be the candidate; {Target.HINT}")
    return found


def _of_path(text: str) -> Target:
    path = Path(text)
    if os.path.isdir(path):
        if not (path / "config.json").is_file():
            raise UsageError(f"{text} is no Transformers model folder: it has no config.json")
        return Target(Form.PRETRAINED, text, path)
    if not os.path.isfile(path):
        looks_named = re.fullmatch(r"[\w-]+/[\w.-]+", text) and path.suffix not in (".onnx", ".bin")
        raise UsageError(
            f"there is no file {text}" + f"; did you mean hf:{text}?" * bool(looks_named)
        )
    if path.suffix == ".py":
        raise UsageError(f"name the function that returns (model, inputs), as in {text}:build")
    try:
        with path.open("rb") as file:
            start = file.read(64)
    except OSError as error:
        raise UsageError(f"cannot read {text}: {error.strerror}") from None
    if start.startswith(GGML_MAGIC):
        return Target(Form.GGML, text, path)
    if start.startswith(b"GGUF"):
        raise UsageError(f"{text} is a GGUF file; give the program that runs it, after `--`")
    if start.startswith(b"version https://git-lfs"):
        raise UsageError(f"{text} is a Git LFS pointer and no model; run `git lfs pull`")
    if path.suffix.lower() == ".onnx":
        return Target(Form.ONNX, text, path)
    raise UsageError(
        f"{text} is neither an ONNX model nor a whisper.cpp one; for PyTorch weights, "
        "write a function that returns (model, inputs) and give file.py:function"
    )
