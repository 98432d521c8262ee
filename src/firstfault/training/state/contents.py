"""The files of one checkpoint."""

from __future__ import annotations

import collections
import functools
import io
import json
import os
from collections.abc import Callable, Container, Iterator
from contextlib import contextmanager
from typing import Any, BinaryIO

from firstfault.files import MIB
from firstfault.storage.checkpoint_folder import FORMAT, read_summary
from firstfault.storage.tensor_file import write_tensors
from firstfault.training.state import trainers
from firstfault.training.state.framework import Framework, State
from firstfault.training.state.inventory import (
    MODEL,
    OPTIMIZER,
    PARAMETER,
    TENSORS,
    Inventory,
    Item,
)
from firstfault.training.state.variables import is_a, items_of
from firstfault.training.writer import Unsavable, reason

SHARDS = "sharded"
_SHARDED_FORMAT = 2  # What format 3 adds changes none of its files.
FILE_KEYS = ("frozen", "weights", "rest")
# With less frozen than this, a whole file costs little, and opens without us.
_LEAST_FROZEN_BYTES = MIB
_LEAST_FROZEN_SHARE = 0.8  # Adapters are a few per cent; a student beside its teacher is more.
_CONTAINERS = (dict, collections.OrderedDict)
_SIMPLE = (str, bytes, bool, int, float, type(None))
_LEFT_OUT = object()


class Contents:
    """An object that cannot be saved is named in `left_out`, and costs no other."""

    def __init__(
        self,
        framework: Framework,
        inventory: Inventory,
        from_files: Container[str],
        written: dict[str, str],
    ) -> None:
        """`from_files` are the checksums of tensors that the program loaded. `written` has the
        paths of earlier checkpoints' frozen parts, by their checksums."""
        self._framework, self._inventory = framework, inventory
        self._from_files, self._written = from_files, written
        self.files: dict[str, Callable[[BinaryIO], Any] | str] = {}
        self.objects: dict[Item, State] = {
            item: {"kind": item.kind, "names": item.names, "class": type(item.value).__name__}
            for item in inventory.items
        }
        self.left_out: list[str] = []
        self.frozen_files: dict[str, str] = {}
        self.trainer: trainers.Trainer | None = None  # Once its files are among them.
        self._before_state: Callable[[BinaryIO], None] = lambda file: None

    def add(self, item: Item) -> None:
        framework, record, stem = self._framework, self.objects[item], item.stem
        if item.kind == PARAMETER:
            return
        if item.kind == MODEL and item.is_trained:
            self._add_model(item)
            return
        with self._leaving_out(f"`{item.names[0]}`", item):
            if item.kind == MODEL:
                self._add_model(item)
            elif item.kind == TENSORS:
                tensors = items_of(item.value, len(item.value)) or {}
                record["weights"] = self._tensors(stem, {str(k): t for k, t in tensors.items()})
            elif item.kind == OPTIMIZER:
                parameters = (p for group in framework.groups(item.value) for p in group)
                record["shapes"] = json.dumps(list(map(framework.shape, parameters)))
                record["rest"] = self._pickle(stem, framework.settings(item.value))
            else:
                record["rest"] = self._pickle(stem, item.value.state_dict())

    def add_loose_parameters(self) -> None:
        loose = {item.names[0]: item.value for item in self._inventory.of_kind(PARAMETER)}
        if loose:
            record: State = {}
            self._add_state("parameters", loose, record)
            for item in self._inventory.of_kind(PARAMETER):
                self.objects[item] |= record

    def optimizer_states(self) -> list[State]:
        states: list[State] = []
        for item in self._inventory.of_kind(OPTIMIZER):
            with self._leaving_out(f"`{item.names[0]}`", item):
                state = self._portable(item.value.state_dict(), item.names[0])
                self.objects[item]["number"] = len(states)
                states.append(state)
        return states

    def add_state(self, state: State) -> None:
        def write(file: BinaryIO) -> None:
            before(file)
            dump(state, file)

        before, dump = self._before_state, self._framework.dump  # No cycle may keep the tensors.
        self.files.setdefault(self._framework.STATE_FILE, write)

    def add_shards(self, keys: dict[Item, str], write_beside: Callable[[BinaryIO], None]) -> None:
        for item, key in keys.items():
            self.objects[item]["shards"] = key
        if SHARDS not in self.files:
            self._before_state = write_beside

    def keep(self, entry: str, file: str) -> None:
        """Take this file and the trained weights from an earlier writing of the checkpoint."""
        earlier = read_summary(entry)["objects"]
        kept = [name for name in (file, SHARDS) if os.path.exists(os.path.join(entry, name))]
        for item in self._inventory.items:
            if item.is_trained:
                record = self.objects[item] = next(r for r in earlier if r["names"] == item.names)
                kept += [record[key] for key in FILE_KEYS if key in record]
        self.files |= {name: os.path.join(entry, name) for name in kept}

    def summary(self) -> State:
        records = list(self.objects.values())
        weights = (SHARDS if "shards" in r else r.get("weights") for r in records)
        return {
            "format": _SHARDED_FORMAT if any("shards" in r for r in records) else FORMAT,
            "weights": list(dict.fromkeys(filter(None, weights))),
            "optimizers": [record["class"] for record in records if record["kind"] == OPTIMIZER],
            "objects": records,
            "left_out": self.left_out,
        }

    def add_trainer(self, trainer: trainers.Trainer, random: State) -> None:
        if trainers.FOLDER in self.files:  # Kept.
            return
        with self._leaving_out("the trainer's own files"):
            model = self._framework.unwrapped(trainer.model)
            weights = next(r["weights"] for i, r in self.objects.items() if i.value is model)
            self.files |= trainer.files(lambda own: self._pickled(own, "trainer"), weights, random)
            self.trainer = trainer

    def _pickled(self, value: Any, name: str) -> Callable[[BinaryIO], None]:
        return functools.partial(self._framework.dump, self._portable(value, name))

    def _portable(self, value: Any, name: str) -> Any:
        """Without what cannot be stored, and with numbers that a restricted unpickler opens."""
        if type(value) in _CONTAINERS:
            pairs = ((key, self._portable(item, f"{name}.{key}")) for key, item in value.items())
            return type(value)(pair for pair in pairs if pair[1] is not _LEFT_OUT)
        if type(value) in (list, tuple):
            items = [self._portable(item, name) for item in value]
            return _LEFT_OUT if any(item is _LEFT_OUT for item in items) else type(value)(items)
        if type(value) in _SIMPLE or self._framework.is_storable(value):
            return value
        if type(value).__module__ == "numpy" and type(value).__name__ != "ndarray":
            return value.item() if hasattr(value, "item") else value
        if callable(value) and not is_a(value, self._framework.Module):
            return _LEFT_OUT  # Code, which the program makes again.
        with self._leaving_out(f"`{name}`"):
            self._framework.dump(value, io.BytesIO())
            return value
        return _LEFT_OUT

    def _add_model(self, item: Item) -> None:
        framework, record, stem = self._framework, self.objects[item], item.stem
        state, known = None, len(self.left_out)
        with self._leaving_out(f"all of `{item.names[0]}` but its parameters and buffers"):
            state = framework.module_state(item.value)
        if state is None:
            state = framework.named_tensors(item.value, buffers=True)
        frozen = self._frozen(item, state)
        checksums = dict(zip(frozen, framework.checksums(list(frozen.values())), strict=True))
        loaded = {key: value for key, value in checksums.items() if value in self._from_files}
        if loaded:
            record["not_stored"] = loaded
        if own := {key: tensor for key, tensor in frozen.items() if key not in loaded}:
            name = record["frozen"] = self._tensors(f"{stem}.frozen", own)
            key = self.frozen_files[name] = repr([(key, checksums[key]) for key in own])
            if os.path.exists(earlier := self._written.get(key, "")):
                self.files[name] = earlier
        if item.parts:
            record["parts"] = item.parts
        self._add_state(stem, {k: v for k, v in state.items() if k not in frozen}, record)
        if len(self.left_out) > known:
            record["is_partial"] = True

    def _frozen(self, item: Item, state: State) -> State:
        """The base, if the model is an adapter on one; or a teacher that came from a file."""
        framework, trained = self._framework, self._inventory.trained
        tensors = {key: value for key, value in state.items() if framework.is_storable(value)}
        frozen = {
            key: tensors[key]
            for key, parameter in framework.named_tensors(item.value).items()
            if key in tensors and (id(parameter) not in trained or framework.is_frozen(parameter))
        }
        size, whole = (sum(framework.entry(t).size for t in s.values()) for s in (frozen, tensors))
        is_large = size >= max(_LEAST_FROZEN_BYTES, _LEAST_FROZEN_SHARE * whole)
        if item.is_trained:
            return frozen if is_large or hasattr(type(item.value), "peft_config") else {}
        checksums = framework.checksums(list(frozen.values())) if is_large else []
        return frozen if checksums and all(c in self._from_files for c in checksums) else {}

    def _add_state(self, stem: str, state: State, record: State) -> None:
        plain = {key: value for key, value in state.items() if self._framework.is_storable(value)}
        record["weights"] = self._tensors(stem, plain)
        if rest := {key: value for key, value in state.items() if key not in plain}:
            record["rest"] = self._pickle(stem, rest)

    def _tensors(self, stem: str, tensors: State) -> str:
        name = f"{stem}.safetensors"
        entries = {key: self._framework.entry(tensor) for key, tensor in tensors.items()}
        label = self._framework.TENSOR_FORMAT
        self.files[name] = functools.partial(write_tensors, entries=entries, framework=label)
        return name

    def _pickle(self, stem: str, value: Any) -> str:
        name = f"{stem}{self._framework.SUFFIX}"
        self.files[name] = self._pickled(value, stem)
        return name

    @contextmanager
    def _leaving_out(self, what: str, item: Item | None = None) -> Iterator[None]:
        """What is `Unsavable` costs the whole checkpoint, unless its `item` can be done without."""
        try:
            yield
        except Exception as error:
            if item:
                self.objects.pop(item, None)
            elif isinstance(error, Unsavable):
                raise
            self.left_out.append(f"{what} ({reason(error)})")
