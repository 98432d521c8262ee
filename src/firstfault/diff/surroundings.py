"""The differences in code, arguments and packages that could explain a parting."""

from __future__ import annotations

import difflib
import os
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from firstfault.diff.traces import Operation
from firstfault.launch.redaction import redact_command
from firstfault.rules import words

_FRAMEWORKS = re.compile(r"torch|paddle|triton|xformers|flash_attn|bitsandbytes|apex|deepspeed")
_TRAINERS = re.compile(
    r"transformers|accelerate|peft|trl|(pytorch_)?lightning.*|timm|diffusers|stable_baselines3"
    r"|torch_geometric|torchvision|einops|paddlenlp"
)
_DATA = re.compile(
    r"numpy|scipy|pandas|polars|pyarrow|sklearn|skimage|PIL|cv2|datasets|tokenizers|sentencepiece"
    r"|torchaudio|librosa|soundfile|albumentations|kornia|gym(nasium)?|webdataset"
)
_OF_NUMBERS_ALONE = ("kernel", "rounding", "gradient", "update", "setting", "operation", "forward")


@dataclass(frozen=True)
class Surroundings:
    sources: Sequence[str]
    arguments: Sequence[str]
    packages: Mapping[str, tuple[str, str]]
    machine: Sequence[str]
    of_model: frozenset[str]  # The packages that its modules come from.

    @property
    def is_any(self) -> bool:
        return bool(self.sources or self.arguments or self.packages or self.machine)

    @property
    def is_only_the_stack(self) -> bool:
        """One program on two installs or machines, where bits are bound to differ."""
        return bool(self.packages or self.machine) and not self.sources

    def sentence(self, kind: str, operation: Operation | None = None, *, sources: bool) -> str:
        owner = (operation.library or "").partition("/")[0] if operation else None

        def could_explain(name: str) -> bool:
            is_of_data = kind not in _OF_NUMBERS_ALONE and _DATA.fullmatch(name)
            is_trainer = kind not in ("kernel", "rounding") and _TRAINERS.fullmatch(name)
            is_known = name == owner or name in self.of_model or _FRAMEWORKS.fullmatch(name)
            return bool(is_known or is_trainer or is_of_data)

        found = [f"the text of {words.listed(self.sources)}"] * bool(sources and self.sources)
        found += self.arguments
        found += [f"{n} {b}, was {a}" for n, (a, b) in self.packages.items() if could_explain(n)]
        found += self.machine if kind in ("kernel", "rounding", "forward", "unexplained") else []
        return f"What differs and could explain it: {'; '.join(found)}." if found else ""


def between(
    before: Mapping[str, Any],
    after: Mapping[str, Any],
    their_command: Sequence[str],
    our_command: Sequence[str],
) -> Surroundings:
    """From the facts of two runs."""
    old, new = (_table(facts, "sources") for facts in (before, after))
    # A file that has only moved is the same file.
    sources = [name for name, text in new.items() if text not in old.values()] if old else []
    sources = sources or [name for name, text in old.items() if new and text not in new.values()]
    theirs, ours = (_table(facts, "packages") for facts in (before, after))
    packages = {n: (theirs[n], v) for n, v in sorted(ours.items()) if theirs.get(n, v) != v}
    machine = [
        f"{name} {after[key]}, was {before[key]}"
        for key, name in (("python", "Python"), ("device", "the device"), ("hardware", "hardware"))
        if before.get(key) and after.get(key) and before[key] != after[key]
    ]
    modules = after.get("modules")
    owners = (m.get("package") for m in modules if isinstance(m, dict)) if modules else ()
    arguments = arguments_between(their_command, our_command)
    return Surroundings(sources, arguments, packages, machine, frozenset(map(str, owners)))


def _table(facts: Mapping[str, Any], key: str) -> Mapping[str, str]:
    value = facts.get(key)
    return {name: str(item) for name, item in value.items()} if isinstance(value, dict) else {}


def arguments_between(theirs: Sequence[str], ours: Sequence[str]) -> list[str]:
    old, new = _options(theirs), _options(ours)
    found = []
    for tag, start, end, first, last in difflib.SequenceMatcher(None, old, new).get_opcodes():
        was, now = " ".join(old[start:end]), " ".join(new[first:last])
        if tag != "equal" and sorted(old) != sorted(new):
            text = f"the argument `{now}`" if now else f"no argument `{was}`"
            found.append(f"{text}, was `{was}`" if now and was else text)
    return found


def _options(command: Sequence[str]) -> list[str]:
    """Each option with its value, and without the interpreter and the script."""
    found: list[str] = []
    for word in redact_command(command)[1:]:
        if (
            found
            and found[-1].startswith("-")
            and not re.search("[ =]", found[-1])
            and word[:2] != "--"
        ):
            found[-1] += f" {os.path.basename(word) if word.endswith('.py') else word}"
        elif not word.endswith(".py"):
            found.append(word)
    return found
