"""Inside a program that `firstfault diff` runs. None of the checks of `run` is on."""

from __future__ import annotations

import os
import sys

from firstfault.frameworks import torch as adapter
from firstfault.training.diffing import entropy
from firstfault.training.diffing.log import Log
from firstfault.training.diffing.plan import Plan, move_imports
from firstfault.training.diffing.statements import Statements
from firstfault.watched import imports, sites
from firstfault.watched.settings import Settings


def start(settings: Settings) -> None:
    sites.configure(settings.root)
    plan, log = Plan(**settings.plan or {}), Log(settings.events)
    statements = Statements(log)
    if plan.moved:
        move_imports(*plan.moved)

    def attach() -> None:
        with log.busy():
            torch = sys.modules["torch"]
            try:
                adapter.check_version(str(torch.__version__))
            except ImportError as error:
                log.tell(f"torch {torch.__version__} is not supported ({error})")
                return
            sites.treat_as_plumbing(os.path.dirname(torch.__file__ or ""))
            from firstfault.frameworks.torch.diffing import hooks

            hooks.install(settings, plan, log, statements, is_traced)

    def on_entropy() -> None:
        if statements.is_on:
            log.write("entropy", statement=statements.current)

    is_traced = bool(plan.traced) and int(os.environ.get("RANK", plan.rank)) == plan.rank
    if is_traced:
        entropy.listen(on_entropy)
        statements.start()
    imports.when_imported("torch", attach)
