"""Try a fix that is a variable: the same load in a child process, without it and with it."""

from __future__ import annotations

import os
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace

from firstfault.doctor.probing import Ending, Prober
from firstfault.observations.library import (
    Displaced,
    Fault,
    MissingVersions,
    Route,
    Sighting,
    Unresolved,
)

_NOT_FOUND = re.compile(r"([^\s:]+): cannot open shared object file")
_MOST_FOLDERS = 8  # NVIDIA's wheels have one for each library.


def fails(
    prober: Prober, loads: Sequence[str], clues: Sequence[str], variables: Mapping[str, str]
) -> bool:
    """With one of the clues in what it says."""
    ending = prober.run("extension", *loads, variables=variables)
    return ending.answer is None and any(clue in ending.log for clue in clues)


def try_variables(
    prober: Prober,
    loads: Sequence[str],
    cure: Mapping[str, str],
    clue: str,
    before: Mapping[str, str] | None = None,
) -> bool | None:
    """None unless the loads fail without the cure."""
    if not (loads and fails(prober, loads, [clue], before or {})):
        return None
    return _works(prober.run("extension", *loads, variables={**(before or {}), **cure}))


def is_triable(fault: Fault) -> bool:
    if isinstance(fault, Unresolved):
        return bool(fault.exact and fault.exact[0].folder and not fault.exact[0].loaded_later)
    if isinstance(fault, Displaced):
        return fault.route is Route.LIBRARY_PATH
    return isinstance(fault, MissingVersions) and bool(fault.defined_in)


def try_fix(
    sighting: Sighting,
    loads: Sequence[str],
    prober: Prober,
    folders: Sequence[str],
    locate: Callable[[str], str | None],
) -> Sighting:
    """`loads` are modules and libraries that are known to fail, with these `folders` to search."""
    fault, added, preload = sighting.fault, [], {}
    if not is_triable(fault):
        return sighting
    if isinstance(fault, Unresolved):
        added = [fault.exact[0].folder or ""]
    elif isinstance(fault, Displaced):
        culprit = os.path.realpath(os.path.dirname(fault.used))
        folders = [folder for folder in folders if os.path.realpath(folder) != culprit]
    elif isinstance(fault, MissingVersions):
        preload = {"LD_PRELOAD": os.path.abspath(fault.defined_in or "")}

    def load(*names: str) -> Ending:
        variables = {"LD_LIBRARY_PATH": ":".join([*added, *folders]), **preload}
        return prober.run("extension", *names, variables=variables)

    while (ending := load(*loads)).answer is None and 0 < len(added) < _MOST_FOLDERS:
        # Whoever opens it by name may keep the loader's words to itself.
        lacking = _NOT_FOUND.search(ending.log) or _NOT_FOUND.search(load(vars(fault)["name"]).log)
        further = lacking and locate(lacking[1])
        if not further or os.path.dirname(further) in added:
            break
        added.append(os.path.dirname(further))
    verified = _works(ending)
    return replace(
        sighting,
        fix_verified=verified,
        tried_on=(*dict.fromkeys(loads),) if verified else (),
        folders=(*added,),
    )


def _works(ending: Ending) -> bool | None:
    return None if ending.status is None else ending.answer is not None
