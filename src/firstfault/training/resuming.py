"""`firstfault.restore`: find the checkpoint and its framework, and go on counting from it."""

from __future__ import annotations

import importlib
import os
import sys
from collections.abc import Mapping
from typing import Any

from firstfault.storage.checkpoint_folder import latest, read_summary
from firstfault.training.saving import savers
from firstfault.training.state.restoring import Restorer
from firstfault.watched import bootstrap


def resume(folder: str, objects: Mapping[str, Any]) -> tuple[int, int]:
    """Returns the epochs and the updates that were done."""
    entry = latest(folder)
    if entry is None:
        own = bootstrap.current and bootstrap.current.settings.checkpoint_dir
        if own and os.path.realpath(own) == os.path.realpath(folder):
            return 0, 0
        problem = "holds no checkpoint" if os.path.isdir(folder) else "is not a folder"
        raise FileNotFoundError(f"{folder} {problem}")
    summary = read_summary(entry)
    name = "paddle" if os.path.exists(os.path.join(entry, "state.pdopt")) else "torch"
    if name not in sys.modules:
        raise ValueError(f"{entry} was saved from {name}, which this program has not imported")
    framework = importlib.import_module(f"{bootstrap.ADAPTERS[name]}.checkpoint.state").FRAMEWORK
    Restorer(framework, entry, summary).restore(objects)
    if saver := savers.get(name):
        saver.resume(summary["epochs"], summary["updates"])
    return summary["epochs"] or 0, summary["updates"]
