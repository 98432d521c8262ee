"""Start watching this interpreter, before any of the program has run."""

from __future__ import annotations

import importlib
import os
from functools import partial

from firstfault.watch import sites
from firstfault.watch.endings import Endings
from firstfault.watch.imports import when_imported
from firstfault.watch.process import Process
from firstfault.watch.settings import VARIABLE, Settings

ADAPTERS = {"torch": "firstfault.frameworks.torch"}


def start() -> None:
    settings = Settings.decode(os.environ[VARIABLE])
    if not os.path.isdir(settings.events):
        return  # Started by a process that outlived the run.
    sites.configure(settings.root)
    process = Process(settings)
    if hasattr(os, "register_at_fork"):
        os.register_at_fork(after_in_child=process.after_fork)
    Endings(process).install()
    for framework, adapter in ADAPTERS.items():
        when_imported(framework, partial(_attach, process, adapter))


def _attach(process: Process, adapter: str) -> None:
    with process.shield:
        importlib.import_module(adapter).attach(process)
