"""An import that found no module, or found a file of the user's in its place."""

from __future__ import annotations

import os
import re
import sys
import sysconfig
from contextlib import suppress
from importlib.machinery import FrozenImporter, PathFinder
from pathlib import Path

from firstfault.doctor import tracebacks
from firstfault.doctor.packages import PythonEnvironment
from firstfault.findings import Finding
from firstfault.observations.package import Failure, HiddenModule
from firstfault.rules.modules import judge_absent, judge_hidden

_ABSENT = re.compile(r"ModuleNotFoundError: No module named '(\w+)'$")
_LACKING = (
    r"cannot import name '(?P<name>\w+)' from (?:partially initialized module )?'(?P<top>\w+)'",
    r"module '(?P<top>\w+)' (?:from '[^']+' )?has no attribute '(?P<name>\w+)'",
    r"No module named '(?P<top>\w+)\.(?P<name>\w+)",
)
# Ours stands in for the program's: few modules come or go between releases.
_STANDARD = (sysconfig.get_path("stdlib"), f"{sysconfig.get_config_var('DESTSHARED')}")


def judge(failure: Failure, python: PythonEnvironment) -> Finding | None:
    if hidden := _hidden(failure, python):
        return judge_hidden(hidden, failure.message)
    absent = _ABSENT.match(failure.message)
    if not absent or failure.importing:  # What a package imports is told with that package.
        return None
    from firstfault.doctor.records import Records  # Only now: most exceptions are of other kinds.

    return judge_absent(absent[1], python.interpreter, Records(python).installer())


def _hidden(failure: Failure, python: PythonEnvironment) -> HiddenModule | None:
    found = next(filter(None, (re.search(form, failure.message) for form in _LACKING)), None)
    if not (found and failure.files):
        return None
    top, name, script = found["top"], found["name"], failure.files[0]
    if top in sys.builtin_module_names or FrozenImporter.find_spec(top):
        return None  # Those are found before any file.
    is_script = os.path.isfile(script) and os.path.basename(script) != "runpy.py"
    folder = os.path.dirname(os.path.realpath(script)) if is_script else os.getcwd()
    others = [p for p in (*_STANDARD, *python.sites) if os.path.realpath(p) != folder]
    local, other = _file_of(top, [folder]), _file_of(top, others)
    if not (local and other) or tracebacks.site_of(local) or os.path.samefile(local, other):
        return None
    named = re.search(r"\((/.+\.(?:py|so))\)$", failure.message)
    if named and os.path.realpath(named[1]) != os.path.realpath(local):
        return None
    # A module of one's own may share a name on purpose, and lack what is asked for by a slip.
    if not _mentions(other, name):
        return None
    is_standard = top in sys.stdlib_module_names
    return HiddenModule(name=top, asked=name, file=local, hidden=other, is_standard=is_standard)


def _file_of(module: str, folders: list[str]) -> str | None:
    spec = PathFinder.find_spec(module, folders)
    return spec.origin if spec else None


def _mentions(file: str, name: str) -> bool:
    path = Path(file)
    if path.stem == "__init__" and _file_of(name, [str(path.parent)]):
        return True
    for source in (path, path.with_suffix(".pyi")):
        with suppress(OSError):
            if re.search(rb"\b%s\b" % name.encode(), source.read_bytes()):
                return True
    return False
