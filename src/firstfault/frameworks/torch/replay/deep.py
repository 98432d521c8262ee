"""--deep: trace the program's own operations as they run, for faults that do not replay."""

from __future__ import annotations

import sys

import torch
from torch import nn

from firstfault.frameworks.torch.base import private, structure
from firstfault.frameworks.torch.base.names import Names
from firstfault.frameworks.torch.base.patching import undoing
from firstfault.frameworks.torch.record.recorders import Recorders
from firstfault.frameworks.torch.replay.tracer import Tracer
from firstfault.watched import sites

_CALLS_PER_CLEAN_UP = 256  # A cap on memory, in a loop with no update.


class Deep:
    """Keeps a tracer on in the program's own thread."""

    def __init__(self, recorders: Recorders) -> None:
        self._names: Names | None = None
        self._calls = 0
        self._recorder, self.tracer = recorders.current, Tracer(self._names_with, None, lasts=True)
        self._recorder.trace_everything(self.tracer)
        recorders.want_calls(self)
        private.insert_function_mode(self.tracer.naming, private.place_under_users_modes())
        private.insert_lowest_dispatch_mode(self.tracer.dispatch)
        if "torch._dynamo" in sys.modules:
            self.keep_eager()

    def keep_eager(self) -> None:
        undoing.enter_context(torch.compiler.set_stance("force_eager"))

    def _names_with(self, module: nn.Module | None) -> Names:
        """Finding names takes a walk over the heap, so do it again only for a new model."""
        if self._names is None or (
            module is not None
            and not self._names.knows(module)
            and structure.has_parameters(module)
        ):
            self._names = Names(sites.frames_from(sys._getframe()))
        return self._names

    def before_model_call(self, module: nn.Module | None) -> None:
        self._names_with(module)
        self._calls += 1
        if self._calls % _CALLS_PER_CLEAN_UP == 0:
            self.tracer.taint.forget_dead()
            if not torch.is_grad_enabled():
                self.tracer.end_step()

    def end_step(self) -> None:
        self._calls = 0
        self.tracer.end_step()

    def stop(self) -> None:
        private.lift_function_mode(self.tracer.naming)
        private.remove_dispatch_mode(self.tracer.dispatch)
        self._recorder.trace_everything(None)
