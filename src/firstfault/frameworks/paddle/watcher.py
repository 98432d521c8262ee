"""Ties the parts of the adapter together, one per process."""

from __future__ import annotations

import functools
from _thread import get_ident
from collections.abc import Callable, Iterator
from typing import Any

import paddle
from paddle import Tensor

from firstfault.findings.catalogue import RULES, Needs
from firstfault.frameworks.paddle import lookups, private, suspicions
from firstfault.frameworks.paddle.audit.auditor import Auditor
from firstfault.frameworks.paddle.kernels import Kernel, Kind
from firstfault.frameworks.paddle.loaders import Loaders
from firstfault.frameworks.paddle.policy import Policy
from firstfault.frameworks.paddle.recorder import Recorder
from firstfault.frameworks.paddle.saver import Saver
from firstfault.frameworks.paddle.tape import Call, LayerCall
from firstfault.frameworks.paddle.updates import Updates
from firstfault.storage.metrics import Metrics
from firstfault.watched import pulse, sites
from firstfault.watched.endings import causes
from firstfault.watched.epochs import EpochCounter
from firstfault.watched.identity import IdentityMap
from firstfault.watched.numpy_errors import ShownWarnings
from firstfault.watched.patches import Patches
from firstfault.watched.process import Process
from firstfault.watched.verdicts import Verdicts

_CALLS_PER_MEMORY_SAMPLE = 8  # For loops with no update.
_SENTINEL_RULE = "index/length-sentinel"
_TORCH_RULES = (_SENTINEL_RULE, "nonfinite/compiled")
_INDEX_RULES = {rule.id for rule in RULES.values() if rule.family == "index"} - {_SENTINEL_RULE}


class Watcher:
    def __init__(self, process: Process) -> None:
        self.process = process
        self.patches = Patches()
        self.recorder = Recorder(process)
        self.verdicts = Verdicts(process)
        self.numpy_warnings = ShownWarnings()
        self.creations: IdentityMap[tuple[sites.Site | None, int]] = IdentityMap()  # Site, serial.
        self.policy = Policy(self)
        self.updates = Updates(self)
        self.suspicions = suspicions.Suspicions(self)
        self.lookups = lookups.Lookups(self)
        self.loaders = Loaders(self._new_epochs())
        self.metrics = self._new_metrics()
        self.saver = Saver(self)
        self.audit = Auditor(self)

    @property
    def active(self) -> bool:
        return bool(self.recorder.thread)

    @property
    def step(self) -> int:
        return self.process.pulse.cells[pulse.STEP]

    @property
    def model_calls(self) -> int:
        return self.process.pulse.cells[pulse.MODEL_CALLS]

    def start(self) -> None:
        process = self.process
        process.on_exception.append(self._on_exception)
        process.on_failure.append(self.suspicions.before_failing_exit)
        process.on_end.append(self._finish)
        process.on_detach.append(self.retire)
        process.on_fork.append(self._after_fork)
        audits = {rule.id for rule in RULES.values() if rule.needs is Needs.AUDIT}
        excuses = {
            "not checked in Paddle programs": {*audits, *_TORCH_RULES} - self.audit.rules,
            "no operation of the dynamic graph was seen": _INDEX_RULES,
        }
        for reason, rules in excuses.items():
            process.channel.send("unchecked", framework="paddle", rules=[*rules], reason=reason)
        if process.settings.deep_from is not None:
            process.gap("every Paddle operation, as --deep is for PyTorch")

    def retire(self) -> None:
        """Do nothing more in this process."""
        self.recorder.thread = 0
        self.recorder.forget()
        self.updates.forget_tensors()

    def leave(self) -> None:
        self.retire()
        self.patches.undo()
        self.numpy_warnings.remove()

    def listeners(self) -> Iterator[tuple[Any, str, Callable[[Any, Any, Any], None]]]:
        """Functions that are no operations, and who is told after each has returned."""
        yield private.Parameter, "__init__", self._on_parameter
        yield Tensor, "numpy", self.suspicions.after_read
        yield Tensor, private.READ_ELEMENT, self.suspicions.after_read
        yield Tensor, "clear_gradient", self.updates.on_clear
        yield paddle.static.Executor, "run", lambda *told: self.process.gap("the static graph")
        for name in ("set_state_dict", "set_dict", "load_dict"):
            yield paddle.nn.Layer, name, lambda *told: self.policy.ruins.refresh()
        yield private.Scaler, "scale", self.updates.on_scale
        yield paddle.io.DataLoader, "__iter__", lambda *told: self.loaders.on_start(*told)
        for kind in (paddle.optimizer.Optimizer, paddle.optimizer.AdamW):  # That skips its base.
            yield kind, "__init__", self.updates.on_optimizer
        yield from self.audit.listeners()

    def observer_of(self, kernel: Kernel) -> Callable[[Call, Any], None] | None:
        if kernel.kind is Kind.BACKWARD:
            return self.updates.before_backward
        if kernel.kind is Kind.COMPILED:
            return self._before_compiled
        if kernel.name in lookups.SILENT:
            return self.lookups.check
        if kernel.name in suspicions.TESTS:
            return self.suspicions.before_test
        if kernel.name in suspicions.DECISIONS:
            return self.suspicions.before_decision
        if kernel.neutral == "sub":
            return self.audit.before_subtraction
        return self.updates.before_batch_norm if "batch_norm" in kernel.name else None

    def before_model_call(self, call: LayerCall, args: Any) -> None:
        self.process.mark(call.site)
        passes = self.recorder.tape.now.passes
        if passes and self.recorder.last_write > passes[-1].serial:
            self.recorder.tape.turn()  # An update was written by hand.
        cells = self.process.pulse.cells
        calls = cells[pulse.MODEL_CALLS] = cells[pulse.MODEL_CALLS] + 1
        self.updates.on_model_call(args)
        if calls % _CALLS_PER_MEMORY_SAMPLE == 1:
            self._sample_memory()
            if calls == 1:
                self.process.report_libraries()
                self.audit.checked(*_INDEX_RULES)

    def last_write(self, parameter: Tensor) -> Call | None:
        """Outside an optimizer, and other than by its initialiser."""
        write, creation = self.recorder.writes.get(parameter), self.creations.get(parameter)
        return None if write and creation and write.site is creation[0] else write

    def end_step(self, next_step: int) -> None:
        cells = self.process.pulse.cells
        cells[pulse.STEP] = next_step
        cells[pulse.UPDATES] += 1
        self.verdicts.stopped = False
        self._sample_memory()
        self.recorder.tape.turn()
        self.recorder.failure = None
        self.metrics.after_update()
        self.saver.checkpoints.after_update(cells[pulse.UPDATES])

    def _sample_memory(self) -> None:
        if self.process.pulse.sample_is_due():
            self.process.pulse.sample_memory()

    def _on_parameter(self, args: Any, kwargs: Any, result: None) -> None:
        self.creations.put(args[0], (sites.here(), self.recorder.serial))

    def _before_compiled(self, call: Call, args: Any) -> None:
        self.process.gap("the lookups and updates inside `to_static` code")

    def _on_exception(self, error: BaseException) -> None:
        if not self.active or self.verdicts.stopped:
            return
        failure, aftermath = (
            self.recorder.failure,
            self.process.ending(error),
        )
        if failure and not any(id(cause) == failure.error_id for cause in causes(error)):
            failure = None
        with self.recorder.aside():
            if not (failure and self.lookups.explains(failure, error, aftermath)):
                self.suspicions.after_exception(error, failure, aftermath)

    def _new_epochs(self) -> EpochCounter:
        def work() -> int:
            return self.updates.backward_passes + self.process.pulse.updates

        def after_epoch(epochs: int) -> None:
            self.metrics.end_epoch()
            self.saver.after_epoch(epochs)

        return EpochCounter(work, lambda: self.saver.expect_end_of_epoch(), after_epoch)

    def _new_metrics(self) -> Metrics:
        settings = self.process.settings
        show = functools.partial(self.process.channel.send, "progress")
        return Metrics(settings.out, show if settings.progress else None)

    def _after_fork(self) -> None:
        if self.active:
            self.recorder.thread = get_ident()
            self.recorder.forget()
            self.verdicts, self.loaders = Verdicts(self.process), Loaders(self._new_epochs())
            self.metrics, self.saver = self._new_metrics(), Saver(self)
            self.audit.after_fork()

    def _finish(self) -> None:
        if not self.active:
            return
        stopped = self.verdicts.stopped
        with self.recorder.aside():
            if not (stopped or self.process.failed):
                self.audit.finish()
                self.loaders.counter.settle()
            self.policy.finish()
            self.verdicts.finish()
            self.metrics.flush(showing=True)
            if self.updates.latest and not stopped:
                self.saver.checkpoints.finish()
        if self.recorder.tape.calls:
            self.audit.checked(*_INDEX_RULES)
        if self.updates.backward_passes and not self.updates.latest:
            self.process.gap("updates that no optimizer of Paddle's makes")
        self.retire()
