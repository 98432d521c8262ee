"""Ties the parts of the adapter together, one per process."""

from __future__ import annotations

import functools
import threading
import weakref
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from firstfault.frameworks.torch import private
from firstfault.frameworks.torch.audit.auditor import Auditor
from firstfault.frameworks.torch.epochs import Epochs
from firstfault.frameworks.torch.index_guard import IndexGuard
from firstfault.frameworks.torch.latch import Latch
from firstfault.frameworks.torch.loaders import RECENT_BATCHES, Batch
from firstfault.frameworks.torch.manual_updates import ManualUpdates
from firstfault.frameworks.torch.module_habits import Habits
from firstfault.frameworks.torch.policy import Policy
from firstfault.frameworks.torch.provenance import Provenance
from firstfault.frameworks.torch.recorder import Recorder
from firstfault.frameworks.torch.saver import Saver
from firstfault.frameworks.torch.set_up import SetUp
from firstfault.frameworks.torch.suspicions import Suspicions
from firstfault.frameworks.torch.tape import Call
from firstfault.frameworks.torch.updates import Updates
from firstfault.storage.metrics import Metrics
from firstfault.watched import pulse, stack_room
from firstfault.watched.identity import IdentityMap
from firstfault.watched.numpy_errors import ShownWarnings
from firstfault.watched.process import Process
from firstfault.watched.sites import Site
from firstfault.watched.verdicts import Verdicts

if TYPE_CHECKING:
    from firstfault.frameworks.torch.ledger import Update
    from firstfault.frameworks.torch.ranks.peers import Peers

_CALLS_PER_MEMORY_SAMPLE = 8  # For loops with no update.


class _PerThread(threading.local):
    def __init__(self, watcher: Watcher) -> None:
        self.recorder = Recorder(watcher)
        self.mode_remover: _ModeRemover | None = None
        watcher.recorders.add(self.recorder)


class _ModeRemover:
    """Takes the mode off when its thread ends; PyTorch would do so after Python has let go."""

    def __init__(self, recorder: Recorder) -> None:
        self._recorder = recorder

    def __del__(self) -> None:
        self._recorder.stop()


class Watcher:
    def __init__(self, process: Process) -> None:
        self.process = process
        self.active = True
        self.like_cuda = process.settings.like_cuda
        self.verdicts = Verdicts(process)
        self.numpy_warnings = ShownWarnings()
        self.habits: IdentityMap[Habits] = IdentityMap()
        self.parameters = Provenance()
        self.batches: deque[Batch] = deque(maxlen=RECENT_BATCHES)
        self.policy = Policy(self)
        self.updates = Updates(self)
        self.manual = ManualUpdates(self)
        self.suspicions = Suspicions(self)
        self.set_up = SetUp()
        self.guard = IndexGuard(self)
        self.deep: Any = None
        self.peers: Peers | None = None
        self.recorders: weakref.WeakSet[Recorder] = weakref.WeakSet()
        self.local = _PerThread(self)
        self.audit = Auditor(self)
        self.latch = Latch(self)
        self.epochs = Epochs(self)
        self.metrics = self._new_metrics()
        self.saver = Saver(self)
        self.compiled = False
        self._cuda_seen = False
        self._sample_at_call = 0

    @property
    def step(self) -> int:
        return self.process.pulse.cells[pulse.STEP]

    @property
    def model_calls(self) -> int:
        return self.process.pulse.cells[pulse.MODEL_CALLS] + self.local.recorder.uncounted

    def start(self) -> None:
        process = self.process
        process.on_exception.append(self._on_exception)
        process.on_failure.append(self.suspicions.before_failing_exit)
        process.on_end.append(self._finish)
        process.on_detach.append(self.retire)
        process.on_fork.append(self._after_fork)
        process.channel.send("runtime", cuda=torch.version.cuda, hip=torch.version.hip)
        if self.like_cuda:
            self.guard.install("CPU")
        private.when_cuda_starts(self._on_cuda)
        self.adopt_thread(self.local.recorder)
        self.consider_deep()

    def adopt_thread(self, recorder: Recorder) -> None:
        recorder.start()
        if threading.current_thread() is not threading.main_thread():
            self.local.mode_remover = _ModeRemover(recorder)

    def retire(self) -> None:
        """Do nothing more in this process."""
        peers, self.active, self.peers = self.peers, False, None
        if peers and not self.process.attached:
            peers.leave()
        self.local.recorder.stop()
        self.audit.retire()
        if self.deep:
            self.deep.stop()
        self.forget_tensors()

    def break_routines(self) -> None:
        for recorder in list(self.recorders):
            recorder.routines.clear()

    def forget_tensors(self) -> None:
        for recorder in list(self.recorders):
            self._count_calls(recorder)
            recorder.forget()
        self.batches.clear()
        self.parameters.forget_tensors()
        self.policy.forget_tensors()
        self.manual.forget_tensors()
        self.suspicions.forget_tensors()
        self.audit.forget_tensors()
        self.saver.forget_tensors()
        self.latch.forget_tensors()
        self.updates.weights.forget_tensors()

    @contextmanager
    def aside(self) -> Iterator[None]:
        """For our own work: nothing in it is taped, traced or differentiated."""
        recorder = self.local.recorder
        place = recorder.enter()
        tracer, recorder.tracer = recorder.tracer, None
        observer, recorder.observer = recorder.observer, None
        own_modes, recorder.own_dispatch_modes = recorder.own_dispatch_modes, 0
        naming = private.lift_function_mode(tracer.naming) if tracer else -1
        frames = stack_room.lend(stack_room.FOR_OWN_WORK)
        try:
            with private.without_dispatch_modes(), torch.no_grad():
                yield
        finally:
            stack_room.take_back_frames(frames)
            if tracer:
                private.insert_function_mode(tracer.naming, naming)
            recorder.tracer, recorder.own_dispatch_modes = tracer, own_modes
            if observer and observer is self.audit.observer:
                recorder.observer = observer
            recorder.leave(place)

    def before_model_call(
        self, recorder: Recorder, site: Site | None, module: torch.nn.Module | None
    ) -> None:
        if self.manual.in_progress:
            self.manual.finish(recorder)
        self.process.mark(site)
        if self.peers:
            self.peers.collectives.before_model_call(module, site)
        calls = self._count_calls(recorder, 1)
        if calls >= self._sample_at_call:
            self._sample_at_call = calls + _CALLS_PER_MEMORY_SAMPLE
            if self.process.pulse.sample_is_due():
                self._sample_memory()
            if calls == 1:
                self.process.report_libraries()
        if self.deep:
            with self.aside():
                self.deep.before_model_call(module)

    def _count_calls(self, recorder: Recorder, more: int = 0) -> int:
        cells, uncounted, recorder.uncounted = self.process.pulse.cells, recorder.uncounted, 0
        calls = cells[pulse.MODEL_CALLS] = cells[pulse.MODEL_CALLS] + uncounted + more
        return calls

    def before_read(self, tensor: Tensor) -> None:
        """No value reaches the program while an index or an update behind it is unchecked."""
        if self.latch.unchecked:
            waits = True
            with self.process.shield, private.without_torch_function():
                waits = self.like_cuda or not tensor.is_cpu
            (self.latch.settle if waits else self.latch.poll)()
        self.guard.settle()

    def end_step(self, recorder: Recorder) -> None:
        self._count_calls(recorder)
        if self.suspicions.probes:
            self.suspicions.settle_probes(recorder)
        recorder.end_step()
        self.metrics.after_update()
        if self.saver.every:
            self.saver.after_update(self.process.pulse.updates)
        if self.process.settings.deep_from is not None:
            self.consider_deep()

    def after_stop(self, update: Update, is_clean: bool) -> None:
        """The program may catch the exception, and go on with this model or another."""
        self.manual.in_progress = None
        self.audit.forget_tensors()
        if not is_clean:
            self.policy.ruins.add(update.ledger, None)
        if not update.late:
            update.ledger.step = update.step + 1
            self.local.recorder.end_step()

    def _on_cuda(self) -> None:
        """Runs as CUDA starts, so before any index can reach it."""
        if not self.active:
            return
        with self.process.shield:
            self._cuda_seen = True
            self.guard.install("CUDA")
            cards = map(torch.cuda.get_device_properties, range(torch.cuda.device_count()))
            found = [
                {"type": "cuda", "name": c.name, "memory_bytes": c.total_memory} for c in cards
            ]
            self.process.channel.send("runtime", devices=found)

    def before_parameter_write(
        self, recorder: Recorder, call: Call, parameters: list[Tensor], operands: list[Tensor]
    ) -> None:
        if recorder.last_backward:
            self.manual.before_write(recorder, call, parameters, operands)
        for parameter in parameters:
            self.parameters.written(parameter, call)

    def before_parameter_flag(self, call: Call, parameter: Tensor, args: Any, kwargs: Any) -> None:
        wanted = args[1] if len(args) > 1 else kwargs.get("requires_grad", True)
        if (
            call.function.name.startswith("requires_grad")
            and wanted
            and not parameter.requires_grad
        ):
            if self.parameters.unfreezing(parameter) is None:
                self.audit.changed()
            self.parameters.unfrozen(parameter, call)

    def set_step(self, step: int) -> None:
        self.process.pulse.cells[pulse.STEP] = step

    def count_update(self, next_step: int) -> None:
        counters = self.process.pulse
        counters.cells[pulse.STEP] = next_step
        counters.cells[pulse.UPDATES] += 1
        self.verdicts.stopped = False
        if counters.sample_is_due():
            self._sample_memory()

    def _sample_memory(self) -> None:
        self.process.pulse.sample_memory(torch.cuda.memory_allocated() if self._cuda_seen else 0)

    def consider_deep(self) -> None:
        first = self.process.settings.deep_from
        if self.deep:
            self.deep.end_step()
        elif first is not None and self.step >= first:
            from firstfault.frameworks.torch.deep import Deep

            self.deep = Deep(self)
            self.break_routines()

    def after_compile(self) -> None:
        self.compiled = True
        if self.deep:
            self.deep.keep_eager()

    def before_compiled_update(self) -> None:
        """A scheduler's or a clipping's call may have been compiled away."""
        recorder = self.local.recorder
        if self.active and not (
            recorder.update
            or recorder.stands_aside()
            or (recorder.tracer and recorder.tracer.sandbox)
        ):
            self.audit.retire()
            self.process.gap("silent faults, as updates are made inside compiled code")

    def _on_exception(self, error: BaseException) -> None:
        if self.active:
            from firstfault.frameworks.torch.post_mortem import examine

            self.latch.settle_at_end()
            with self.aside():
                examine(self, error)

    def _new_metrics(self) -> Metrics:
        settings, send = self.process.settings, self.process.channel.send
        return Metrics(
            settings.out, functools.partial(send, "progress") if settings.progress else None
        )

    def _after_fork(self) -> None:
        for recorder in list(self.recorders):
            recorder.uncounted = 0
        self.forget_tensors()
        self.verdicts, self.peers = Verdicts(self.process), None
        self.audit.after_fork()
        self.epochs, self.metrics, self.saver = Epochs(self), self._new_metrics(), Saver(self)

    def _finish(self) -> None:
        if not self.active:
            return
        if not self.verdicts.stopped:
            self.latch.settle_at_end()
        if not self.verdicts.stopped:
            if self.manual.in_progress and self.manual.in_progress.dropped:
                self.manual.finish(self.local.recorder)
            self.guard.settle(raising=False)
            self.updates.settle(stopping=False)
            self.suspicions.settle_probes(self.local.recorder)
            self.audit.finish(ended_well=not self.process.failed)
        if self.peers:
            self.peers.replicas.finish()
        with self.aside(), private.without_torch_function():
            self.policy.finish()
        self.verdicts.finish()
        if not (self.verdicts.stopped or self.process.failed):
            self.epochs.settle()
        self.metrics.flush(showing=True)
        self.saver.finish()
        if self.compiled and self.updates.has_unseen_steps():
            self.process.gap("updates made inside compiled code")
        recorder = self.local.recorder
        if recorder.has_mode and not recorder.depth and not private.function_modes():
            self.process.gap("operations between modules, once the program removed our mode")
        first = self.process.settings.deep_from
        if first and not self.deep and self.process.pulse.cells[pulse.UPDATES]:
            self.process.gap(f"every operation, as step {first} of --deep-from was not reached")
        self.retire()
