"""Which of the program's objects belong to the training that is under way."""

from __future__ import annotations

import weakref
from collections.abc import Container, Iterable, Iterator
from dataclasses import dataclass, field
from itertools import count
from typing import Any, NamedTuple

from firstfault.training.history import History
from firstfault.training.modules import instances
from firstfault.training.state import randomness, trainers
from firstfault.training.state.framework import Framework, loader_of_state
from firstfault.training.state.variables import (
    Found,
    is_a,
    is_users_class,
    items_of,
    reachable,
    variables,
)
from firstfault.training.writer import Holdings
from firstfault.watched.identity import IdentityMap

MODEL = "model"
OPTIMIZER = "optimizer"
PARAMETER = "parameter"
TENSORS = "tensors"
OBJECT = "object"


class Training(NamedTuple):
    """What the adapter has seen."""

    latest: History | None
    by_hand: list[Any]  # The parameters that the program updates itself.
    called: list[Any]  # The outermost modules of the last steps.


@dataclass(eq=False)
class Item:
    """One object that goes into a checkpoint."""

    kind: str
    value: Any
    is_trained: bool = False
    places: list[Found] = field(default_factory=list)
    role: str | None = None  # What it is also called, if it is the only one.
    names: list[str] = field(default_factory=list)
    stem: str = ""  # Of its files.
    parts: dict[str, str] = field(default_factory=dict)  # Submodules' names, and their prefixes.

    @property
    def expression(self) -> str:
        """As the program would refer to it."""
        usable = (entry.expression for entry in self.places if entry.expression != "self")
        return next(usable, self.names[0])


@dataclass
class Inventory(Holdings):
    items: list[Item]
    trained: dict[int, Any]  # Parameters, by id.
    sources: dict[str, Any]  # Of random numbers.
    trainer: trainers.Trainer | None

    def of_kind(self, kind: str) -> list[Item]:
        return [item for item in self.items if item.kind == kind]


def newest(optimizers: Iterable[tuple[Any, History]]) -> int:
    return max((history.created_as for _, history in optimizers), default=0)


def sources_among(framework: Framework, found: list[Found]) -> dict[str, Any]:
    """Each name goes to the nearest that has it."""
    sources = [entry for entry in found if randomness.is_source(framework, entry.value)]
    return {entry.name: entry.value for entry in reversed(sources)}


def _unused(name: str, taken: Container[str]) -> str:
    names = (f"{name}_{number}" if number > 1 else name for number in count(1))
    return next(free for free in names if free not in taken)


class Finder:
    """Works out which of the program's objects belong to the training."""

    def __init__(self, framework: Framework) -> None:
        self._framework = framework
        self._used_in: IdentityMap[int] = IdentityMap()  # The last trial that called a module.
        self._searched: set[int] = set()
        self._holders: list[weakref.ref[Any]] = []

    def take(self, optimizers: list[tuple[Any, History]], training: Training) -> Inventory:
        framework = self._framework
        trial = training.latest.trial if training.latest else 0
        for module in training.called:
            self._used_in.put(framework.unwrapped(module), trial)
        found = reachable(variables(), framework.Tensor)
        places: dict[int, list[Found]] = {}
        for entry in found:
            places.setdefault(id(framework.unwrapped(entry.value)), []).append(entry)

        def is_current(optimizer: Any, history: History) -> bool:
            if history.step or history is training.latest:
                return history.trial == trial and not history.ruined
            entries = places.get(id(optimizer))  # Its turn is still to come.
            return not (entries and all(entry.is_one_of_many for entry in entries))

        current = [pair for pair in optimizers if is_current(*pair)]
        trained = {id(p): p for optimizer, _ in current for p in self._parameters(optimizer)}
        trained |= {id(p): p for p in training.by_hand}
        earlier = {
            id(parameter): history
            for optimizer, history in optimizers
            for parameter in self._parameters(optimizer)
        }
        items = self._models(places, trained, earlier, trial)
        held = {key for item in items for key in self._tensors(item.value)}
        loose = [parameter for key, parameter in trained.items() if key not in held]
        items += [Item(PARAMETER, parameter, is_trained=True) for parameter in loose]
        items += [Item(OPTIMIZER, optimizer, role="optimizer") for optimizer, _ in current]
        items += [*self._objects(places, [o for o, _ in current]), *self._copies(places, items)]
        for item in items:
            item.places += places.get(id(item.value), [])
        self._name(items, found, places)
        _name_files(items)
        histories = [history for _, history in current]
        histories += filter(None, [training.latest])
        sources, trainer = sources_among(framework, found), trainers.running(found)
        has_more = any(not item.is_trained and item.kind != OPTIMIZER for item in items)
        return Inventory(
            histories=histories,
            newest=newest(optimizers),
            has_followers=has_more or bool(trainer),
            keeps_its_place=bool(trainer),
            items=items,
            trained=trained,
            sources=sources,
            trainer=trainer,
        )

    def _parameters(self, optimizer: Any) -> list[Any]:
        return [parameter for group in self._framework.groups(optimizer) for parameter in group]

    def _models(
        self,
        places: dict[int, list[Found]],
        trained: dict[int, Any],
        earlier: dict[int, History],
        trial: int,
    ) -> list[Item]:
        """The outermost modules that are trained, and then those that go with them."""
        framework = self._framework
        values = (framework.unwrapped(entries[0].value) for entries in places.values())
        modules = {id(value): value for value in values if is_a(value, framework.Module)}
        tensors = {key: self._tensors(module) for key, module in modules.items()}
        unnamed = trained.keys() - {key for own in tensors.values() for key in own}
        used = {id(module): module for module, last in self._used_in.items() if last == trial}
        for module in (*used.values(), *self._holding(unnamed)):
            if id(module) not in modules:
                modules[id(module)], tensors[id(module)] = module, self._tensors(module)
        in_use = {key for number in used for key in tensors[number]}

        def is_left_behind(key: int) -> bool:
            own = tensors[key]
            histories = [earlier[number] for number in own if number in earlier]
            if in_use.isdisjoint(own) and (
                histories
                or all(entry.is_one_of_many for entry in places.get(key, ()))
                or any(map(framework.has_gradient, own.values()))
            ):
                return True
            return any(h.ruined for h in histories) or any(
                map(framework.has_nan, framework.named_tensors(modules[key]).values())
            )

        def is_trained(key: int) -> bool:
            return not trained.keys().isdisjoint(tensors[key])

        items: dict[frozenset[int], Item] = {}
        covered: set[int] = set()
        sizes = {key: framework.size_of(modules[key]) for key in modules}
        for key in sorted(modules, key=lambda k: (not is_trained(k), -len(tensors[k]), -sizes[k])):
            own = frozenset(tensors[key])
            if own <= covered:
                if own in items and sizes[key] == sizes[id(items[own].value)]:
                    items[own].places += places.get(key, [])  # As TorchScript's copy of a module.
            elif is_trained(key) and (key in places or trained.keys() & (own - covered)):
                items[own] = Item(MODEL, modules[key], is_trained=True, role="model")
                covered |= own
            elif not is_left_behind(key):
                items[own] = Item(MODEL, modules[key])
                covered |= own
        return list(items.values())

    def _tensors(self, module: Any) -> dict[int, Any]:
        return {id(t): t for t in self._framework.named_tensors(module, buffers=True).values()}

    def _holding(self, parameters: set[int]) -> list[Any]:
        """Modules that no variable leads to. This walks the heap, unless it has for these."""
        framework = self._framework
        if parameters and parameters != self._searched:
            roots = framework.outermost(instances(framework.Module))
            self._searched = parameters
            self._holders = [weakref.ref(m) for m in roots if parameters & self._tensors(m).keys()]
        alive = [module for ref in self._holders if (module := ref()) is not None]
        if len(alive) < len(self._holders):  # New parameters may have the old ones' ids.
            self._searched, self._holders = set(), []
            return self._holding(parameters)
        return alive if parameters else []

    def _objects(self, places: dict[int, list[Found]], optimizers: list[Any]) -> Iterator[Item]:
        """Schedulers, scalers, and whatever else has a `state_dict`."""
        framework = self._framework
        own_kinds = (framework.Module, framework.Optimizer, framework.Tensor)
        for key, entries in places.items():
            value = entries[0].value
            if is_a(value, own_kinds) or all(entry.is_one_of_many for entry in entries):
                continue
            # Asking a library's loader for its state may start a pass.
            is_loader = hasattr(type(value), "__iter__") and not is_users_class(type(value))
            if key != id(value) or is_loader or not loader_of_state(value):
                continue
            role = "scaler" if is_a(value, framework.Scaler) else None
            if is_a(value, framework.Scheduler):
                role, optimizer = "scheduler", vars(value).get("optimizer")
                if optimizer is not None and all(
                    framework.unwrapped(optimizer) is not other for other in optimizers
                ):
                    continue
            if role or any(entry.is_users for entry in entries):
                yield Item(OBJECT, value, role=role)

    def _copies(self, places: dict[int, list[Found]], items: list[Item]) -> Iterator[Item]:
        """Lists and dicts of tensors that have a model's shapes: averages, momenta, the best."""
        framework, layouts, addresses = self._framework, [], set()
        for item in (item for item in items if item.kind == MODEL and item.is_trained):
            everything = list(framework.named_tensors(item.value, buffers=True).values())
            parameters = {id(p): p for p in framework.named_tensors(item.value).values()}.values()
            trainable = [p for p in parameters if not framework.is_frozen(p)]
            layouts += [[*map(framework.shape, ts)] for ts in (everything, parameters, trainable)]
            addresses |= set(map(framework.address, everything))
        longest = max(map(len, layouts), default=0)
        for entries in places.values():
            tensors = list((items_of(entries[0].value, longest) or {}).values())
            if (
                tensors
                and any(entry.is_users and not entry.is_one_of_many for entry in entries)
                and all(is_a(tensor, framework.Tensor) for tensor in tensors)
                and list(map(framework.shape, tensors)) in layouts
                and all(map(framework.is_storable, tensors))
                and addresses.isdisjoint(filter(None, map(framework.address, tensors)))
                and not any(map(framework.has_nan, tensors))
            ):
                yield Item(TENSORS, entries[0].value)

    def _name(self, items: list[Item], found: list[Found], places: dict[int, list[Found]]) -> None:
        """Each name goes to the nearest that has it, and of those to the outermost variable."""
        order = {id(entry): number for number, entry in enumerate(found)}
        pairs = [(entry, item) for item in items for entry in item.places]
        # Where only some of a list's items have a variable, that is a loop's.
        named = {item for entry, item in pairs if entry.depth == 1}
        lists = {_list_of(entry) for entry, item in pairs if item not in named} - {None}
        pairs.sort(key=lambda pair: (_list_of(pair[0]) not in lists, order[id(pair[0])]))
        taken = {"self"}

        def give(item: Item, name: str) -> None:
            if name not in taken:
                taken.add(name)
                item.names.append(name)

        for item in items:
            item.places = []
        for entry, item in pairs:
            item.places.append(entry)
            if entry.expression.endswith(entry.short_name):  # A variable or an attribute.
                give(item, entry.short_name)
            give(item, entry.name)
        for entry, item in pairs:
            give(item, entry.short_name)
        for item in items:
            if item.role and sum(other.role == item.role for other in items) == 1:
                give(item, item.role)
            if not item.names:
                give(item, _unused(item.role or type(item.value).__name__, taken))
        for item in (item for item in items if item.kind == MODEL):
            for path, module in self._framework.named_modules(item.value):
                for entry in places.get(id(module), ()) if path else ():
                    if entry.name not in taken:
                        taken.add(entry.name)
                        item.parts[entry.name] = f"{path}."


def _name_files(items: list[Item]) -> None:
    trained = [item for item in items if item.kind == MODEL and item.is_trained]
    taken = {"parameters", "state"}
    for item in items:  # The trained come first.
        item.stem = _unused("model" if trained == [item] else item.names[0], taken)
        taken.add(item.stem)


def _list_of(entry: Found) -> str | None:
    is_item = entry.depth == 2 and entry.expression.endswith("]")
    return entry.expression.partition("[")[0] if is_item else None
