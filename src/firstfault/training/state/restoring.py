"""Put a checkpoint back into the program's objects. All is checked before anything is changed."""

from __future__ import annotations

import json
import mmap
import os
import warnings
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from typing import Any

from firstfault.storage.checkpoint_folder import SUMMARY
from firstfault.storage.tensor_file import read_tensors
from firstfault.training.state import randomness
from firstfault.training.state.contents import FILE_KEYS, SHARDS
from firstfault.training.state.framework import Framework, State, loader_of_state
from firstfault.training.state.inventory import (
    MODEL,
    OBJECT,
    OPTIMIZER,
    PARAMETER,
    TENSORS,
    sources_among,
)
from firstfault.training.state.variables import (
    Found,
    is_a,
    items_of,
    parts_of,
    reachable,
    variable,
    variables,
)
from firstfault.watched.process import is_for_the_program

Change = Callable[[], Any]
_KINDS = {
    MODEL: "a model",
    OPTIMIZER: "an optimizer",
    PARAMETER: "a tensor",
    TENSORS: "a list or dict of tensors",
    OBJECT: "an object with a state_dict",
}


class Restorer:
    def __init__(self, framework: Framework, entry: str, summary: State) -> None:
        self._framework, self._entry, self._summary = framework, entry, summary
        self._state: State = self._read(framework.STATE_FILE)
        self._records: dict[str, State] = {}

    def restore(self, objects: Mapping[str, Any]) -> None:
        framework = self._framework
        given = [variable(name, value) for name, value in objects.items() if value is not None]
        sources = sources_among(framework, reachable([*given, *variables()], framework.Tensor))
        try:
            for record in self._summary.get("objects") or self._unnamed_records(given):
                self._records |= dict.fromkeys(record["names"], record)
                for name, prefix in record.get("parts", {}).items():
                    self._records[name] = {**record, "prefix": prefix}
            matches = [match for entry in given for match in self._matches(entry)]
            sharded = [match for match in matches if "shards" in match[2]]
            changes = list(self._sharded(sharded)) if sharded else []
            changes += [c for m in matches if "shards" not in m[2] for c in self._changes(*m)]
        except (KeyError, IndexError, AttributeError) as error:
            raise ValueError(f"{self._entry}/{SUMMARY} does not fit the files beside it") from error
        for change in changes:
            change()
        self._warn_of_the_rest([record for *_, record in matches])
        rank = framework.rank()
        # Rank 0's state would make all ranks draw the same numbers.
        if random := self._state.get("ranks", {}).get(rank) if rank else self._state:
            randomness.put_back(framework, random, sources)

    def _warn_of_the_rest(self, loaded: list[State]) -> None:
        """With an optimizer, the training is meant to go on, and would part from the saved one."""
        names = {record["names"][0] for record in loaded}
        rest = [n for r in self._summary.get("objects", ()) if (n := r["names"][0]) not in names]
        if rest and any(record["kind"] == OPTIMIZER for record in loaded):
            text = f"{self._entry} also holds {', '.join(rest)}, which `restore` was not given"
            warnings.warn(text, stacklevel=5)

    def _kind_of(self, value: Any) -> str | None:
        framework = self._framework
        kinds = {
            MODEL: framework.Module,
            OPTIMIZER: framework.Optimizer,
            PARAMETER: framework.Tensor,
        }
        known = next((kind for kind, base in kinds.items() if is_a(value, base)), None)
        if known or loader_of_state(value):
            return known or OBJECT
        return TENSORS if is_a(value, (dict, list, tuple)) else None

    def _record_of(self, entry: Found) -> State | None:
        """What was given as `nets["G"]` may have been saved as `self.nets["G"]`."""
        longer = (r for name, r in self._records.items() if name.endswith(f"_{entry.name}"))
        return self._records.get(entry.name) or (next(longer, None) if entry.depth > 1 else None)

    def _matches(self, entry: Found) -> Iterator[tuple[str, Any, State]]:
        """A list, dict or plain object stands for what it holds."""
        framework, record = self._framework, self._record_of(entry)
        value = framework.unwrapped(entry.value)
        kind, name = self._kind_of(value), entry.expression
        if record:
            if kind != record["kind"]:
                raise ValueError(
                    f"`{name}` is {_KINDS[record['kind']]} in {self._entry}, "
                    f"and the one given is of the type {type(value).__name__}"
                )
            yield name, value, record
            return
        if randomness.is_source(framework, value):
            if entry.name in self._state.get("generators", ()):
                return
        elif kind in (TENSORS, None):
            inside = [part for part in parts_of(entry) if kind or self._record_of(part)]
            for part in inside:
                yield from self._matches(part)
            if inside:
                return
        known = ", ".join(dict.fromkeys(r["names"][0] for r in self._records.values()))
        raise ValueError(f"{self._entry} holds nothing named `{name}`; it holds {known}")

    def _unnamed_records(self, given: list[Found]) -> Iterator[State]:
        """Formats 1 and 2 name only some models. The optimizers are taken in order."""
        summary = self._summary
        names: dict[str, list[str]] = {kind: [] for kind in _KINDS}
        for entry in given:
            names[self._kind_of(entry.value) or OBJECT].append(entry.name)
        is_sharded, files = SHARDS in summary["weights"], summary["weights"]
        stems = [file.removesuffix(".safetensors") for file in files]
        if is_sharded:
            stems = self._framework.sharded_models(os.path.join(self._entry, SHARDS))
        elif "parameters" in stems:
            file = "parameters.safetensors"
            yield from (
                {"kind": PARAMETER, "names": [n], "weights": file} for n in self._read(file)
            )
        for stem in (stem for stem in stems if stem != "parameters"):
            where = {"shards": stem} if is_sharded else {"weights": f"{stem}.safetensors"}
            aliases = names[MODEL] if stem == MODEL and len(names[MODEL]) == 1 else []
            yield {"kind": MODEL, "names": [stem, *aliases], **where}
        classes = summary["optimizers"]
        if names[OPTIMIZER] and len(names[OPTIMIZER]) != len(classes):
            raise ValueError(
                f"{self._entry} does not name its optimizers; give all {len(classes)}, in the "
                "order of their creation"
            )
        for number, kind in enumerate(classes):
            name = names[OPTIMIZER][number] if names[OPTIMIZER] else OPTIMIZER
            place: State = {"shards": f"optimizer_{number}"} if is_sharded else {"number": number}
            yield {"kind": OPTIMIZER, "names": [name], "class": kind, **place}

    def _changes(self, name: str, value: Any, record: State) -> Iterator[Change]:
        framework, kind, stored = self._framework, record["kind"], self._stored(record)
        if kind == MODEL:
            weights = self._weights(name, value, record, stored)
            yield partial(framework.set_module_state, value, weights)
        elif kind == PARAMETER:
            self._check_shape(name, value, saved := stored[record["names"][0]])
            yield partial(framework.overwrite, value, saved)
        elif kind == TENSORS:
            yield from self._copies(name, value, stored)
        elif kind == OBJECT:
            self._check_class(name, value, record)
            yield partial(getattr(value, loader_of_state(value) or ""), stored)
        else:
            state = self._optimizer_state(name, value, record)
            yield partial(framework.set_optimizer_state, value, state, stored)

    def _optimizer_state(self, name: str, optimizer: Any, record: State) -> State:
        self._check_class(name, optimizer, record)
        framework, state = self._framework, self._state["optimizers"][record["number"]]
        groups = framework.groups(optimizer)
        own = list(map(len, groups))
        sizes = [len(group["params"]) for group in state.get("param_groups", ())]
        if sizes not in ([], own):  # Only PyTorch's state lists them.
            raise self._misfit(name, f"its groups have {own} parameters, and the saved {sizes}")
        shapes = [framework.shape(parameter) for group in groups for parameter in group]
        saved = json.loads(record.get("shapes", "null"))
        if saved and None not in (*shapes, *saved) and shapes != saved:
            raise self._misfit(name, "its parameters have other shapes, or come in another order")
        return dict(state)

    def _weights(self, name: str, module: Any, record: State, stored: State) -> State:
        framework, prefix = self._framework, record.get("prefix", "")

        def within(state: State) -> State:
            return {k.removeprefix(prefix): v for k, v in state.items() if k.startswith(prefix)}

        saved, absent = within(stored), within(record.get("not_stored", {}))
        try:
            own = framework.module_state(module)
        except Exception as error:  # If it failed so at the saving too, the user was told then.
            if is_for_the_program(error) or not record.get("is_partial"):
                raise
            own = framework.named_tensors(module, buffers=True)
        if extra := [key for key in (*saved, *absent) if key not in own]:
            raise self._misfit(name, f"it lacks `{extra[0]}`")
        missing = [key for key in own if key not in saved and key not in absent]
        if missing and not record.get("is_partial"):
            raise self._misfit(name, f"`{missing[0]}` was not saved")
        parameters = framework.named_tensors(module)
        for key, tensor in saved.items():
            if not (is_a(tensor, framework.Tensor) and is_a(own[key], framework.Tensor)):
                continue
            # An observer's or a cache's buffer starts empty, and takes its size as it loads.
            if key in parameters or framework.shape(own[key]) not in ([], [0], [1]):
                self._check_shape(f"{name}.{key}", own[key], tensor)
        checksums = framework.checksums([own[key] for key in absent])
        for (key, wanted), found in zip(absent.items(), checksums, strict=True):
            if found != wanted:
                raise self._misfit(
                    name,
                    f"the frozen `{key}` differs from the one that the run had loaded from a file. "
                    "Load the same base, in the same type, before restoring",
                )
        return own | saved

    def _copies(self, name: str, holder: Any, saved: State) -> Iterator[Change]:
        framework = self._framework
        own = {str(key): value for key, value in (items_of(holder, len(holder)) or {}).items()}
        if not own and is_a(holder, dict):
            yield partial(holder.update, saved)
        elif own.keys() != saved.keys() or not all(is_a(t, framework.Tensor) for t in own.values()):
            raise self._misfit(name, f"{len(saved)} other tensors were saved")
        for key, tensor in own.items():
            self._check_shape(f"{name}[{key}]", tensor, saved[key])
            yield partial(framework.overwrite, tensor, saved[key])

    def _sharded(self, matches: list[tuple[str, Any, State]]) -> Iterator[Change]:
        framework = self._framework
        objects = {record["shards"]: (name, value) for name, value, record in matches}
        yield framework.sharded_loading(os.path.join(self._entry, SHARDS), objects)
        for name, value, record in matches:
            if record["kind"] == OPTIMIZER:
                self._check_class(name, value, record)
                yield partial(framework.set_optimizer_state, value, None, self._stored(record))

    def _check_class(self, name: str, value: Any, record: State) -> None:
        if (kind := type(value).__name__) != record["class"]:
            raise self._misfit(name, f"its class is {kind}, and {record['class']} was saved")

    def _check_shape(self, name: str, tensor: Any, saved: Any) -> None:
        own, wanted = self._framework.shape(tensor), self._framework.shape(saved)
        if None not in (own, wanted) and own != wanted:
            raise self._misfit(name, f"it has the shape {own}, and {wanted} was saved")

    def _misfit(self, name: str, problem: str) -> ValueError:
        return ValueError(f"`{name}` does not fit {self._entry}: {problem}")

    def _stored(self, record: State) -> Any:
        parts = [self._read(record[key]) for key in FILE_KEYS if key in record]
        return parts[0] if len(parts) == 1 else {k: v for part in parts for k, v in part.items()}

    def _read(self, name: str) -> Any:
        path = os.path.join(self._entry, os.path.basename(name))
        if not os.path.isfile(path):
            raise FileNotFoundError(f"{path} is missing from the checkpoint")
        try:
            if not name.endswith(".safetensors"):
                return self._framework.load(path)
            with open(path, "rb") as file, mmap.mmap(file.fileno(), 0, prot=mmap.PROT_READ) as raw:
                stored = read_tensors(raw)
            return {key: self._framework.tensor(stored.pop(key)) for key in list(stored)}
        except Exception as error:  # Each unpickler has its own.
            problem = str(error).partition("\n")[0]
            raise ValueError(f"{path} cannot be read: {problem}") from error
