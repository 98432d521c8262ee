"""Start watching this interpreter."""

from __future__ import annotations

import importlib
import os
import sys
from contextlib import ExitStack
from functools import cache, partial

from firstfault.watched import sites
from firstfault.watched.endings import Endings
from firstfault.watched.process import Process
from firstfault.watched.settings import VARIABLE, Settings

ADAPTERS = {"torch": "firstfault.frameworks.torch", "paddle": "firstfault.frameworks.paddle"}


current: Process | None = None


def start() -> None:
    settings = Settings.decode(os.environ[VARIABLE])
    if not os.path.isdir(settings.events):
        return  # Started by a process that outlived the run.
    if settings.plan is None:
        Endings(begin(settings, ExitStack())).install()
    else:
        importlib.import_module("firstfault.frameworks.torch.diffing").start(settings)


def begin(settings: Settings, undo: ExitStack) -> Process:
    """Watch each framework from its import on, until `undo` is closed."""
    global current
    sites.configure(settings.root)
    current = process = Process(settings)
    undo.callback(_forget)
    _follow_forks()
    for name in ADAPTERS:
        undo.callback(process.when_imported(name, partial(attach, process, name, undo)))
    return process


def _forget() -> None:
    global current
    current = None


@cache  # Such a hook cannot be taken off again.
def _follow_forks() -> None:
    if hasattr(os, "register_at_fork"):
        os.register_at_fork(after_in_child=lambda: current.after_fork() if current else None)


def attach(process: Process, name: str, undo: ExitStack) -> None:
    """Once this framework has been imported."""
    framework, adapter = sys.modules[name], importlib.import_module(ADAPTERS[name])
    version = str(getattr(framework, "__version__", "unknown"))
    try:
        adapter.prepare(process, version)
    except (ImportError, AttributeError) as error:
        process.framework_loaded(name, version, f"{name} {version} is not supported ({error})")
        return
    sites.treat_as_plumbing(os.path.dirname(framework.__file__ or ""))
    process.framework_loaded(name, version)
    adapter.attach(process, undo)
