"""Build the adapter's parts, and wire them together. No other file knows them all."""

from __future__ import annotations

from _thread import get_ident
from collections.abc import Callable
from functools import partial
from typing import Any

import paddle
from paddle import Tensor

from firstfault.findings.catalogue import RULES, Needs
from firstfault.frameworks.paddle.audit.auditor import Auditor
from firstfault.frameworks.paddle.base import private
from firstfault.frameworks.paddle.base.kernels import Kernel, Kind
from firstfault.frameworks.paddle.checkpoint.writer import PaddleWriter
from firstfault.frameworks.paddle.diagnose.lookups import SILENT, Lookups
from firstfault.frameworks.paddle.guard.adapter import PaddleAdapter, weights_of
from firstfault.frameworks.paddle.guard.fingerprints import PaddleSource
from firstfault.frameworks.paddle.guard.nans import DECISIONS, TESTS, NanWatch
from firstfault.frameworks.paddle.guard.updates import UpdateGuard
from firstfault.frameworks.paddle.hooks import calls
from firstfault.frameworks.paddle.hooks.calls import Hooks, Observer
from firstfault.frameworks.paddle.program.clipping import PaddleClippings
from firstfault.frameworks.paddle.program.meter import PaddleMeter
from firstfault.frameworks.paddle.program.records import Program
from firstfault.frameworks.paddle.record.recorder import Recorder
from firstfault.frameworks.paddle.record.tape import Call, LayerCall
from firstfault.training.ruins import Ruins
from firstfault.training.run import Run
from firstfault.training.saving import Checkpoints
from firstfault.training.updates import Updates
from firstfault.watched import sites
from firstfault.watched.endings import causes
from firstfault.watched.events import Unchecked
from firstfault.watched.isolation import can_fork
from firstfault.watched.patches import Patches
from firstfault.watched.process import Process

_INDEX_RULES = (
    "index/label",
    "index/out-of-range",
    "index/position",
    "index/token-type",
    "index/vocabulary",
)
_MISFIT_RULES = {"exception/shape", "exception/type"}


def attach(process: Process) -> Callable[[], None]:
    """Returns what takes every patch off again."""
    run = Run(process)
    recorder = Recorder(process)
    program = Program(recorder, run.epochs)
    run.memory.meter = lambda: PaddleMeter(recorder)
    clippings = PaddleClippings(run)
    weights = weights_of(recorder, program)
    lookups = Lookups(run, recorder, program)
    ruins = Ruins(run, weights)
    auditor = Auditor(run, recorder, program)
    checkpoints = Checkpoints(run, ruins, PaddleWriter(run, recorder, program))
    adapter = PaddleAdapter(run, recorder, program, ruins, lookups)
    source = PaddleSource(recorder, program)
    core = Updates(run, adapter, weights, ruins, checkpoints, source)
    nans = NanWatch(run, recorder, program, adapter, core.nans)
    guard = UpdateGuard(run, recorder, program, clippings, nans, auditor, core)

    def before_backward(call: Call, args: Any) -> None:
        process.mark(call.site)
        run.count_backward()
        recorder.step.before_backward(call, args[0][0])
        recorder.tape.now.passes.append(call)
        auditor.before_backward(call)

    def before_model_call(call: LayerCall, args: Any) -> None:
        passes = recorder.tape.now.passes
        if passes and recorder.last_write > passes[-1].serial:
            recorder.tape.turn()  # An update was written by hand.
        run.count_model_call(call.site)
        source.on_model_call(call.layer, args)
        recorder.step.on_model_call(args)
        if run.model_calls == 1:
            auditor.checked(*_INDEX_RULES)

    def observer_of(kernel: Kernel) -> Observer | None:
        if kernel.kind is Kind.BACKWARD:
            return before_backward
        if kernel.kind is Kind.COMPILED:
            return lambda *_: process.not_checked("the lookups and updates inside `to_static` code")
        if "batch_norm" in kernel.name:
            return lambda call, args: recorder.step.before_batch_norm(args)
        by_name = {**dict.fromkeys(SILENT, lookups.check), **dict.fromkeys(TESTS, nans.before_test)}
        by_name |= dict.fromkeys(DECISIONS, nans.before_decision)
        return by_name.get(
            kernel.name, auditor.before_subtraction if kernel.neutral == "sub" else None
        )

    def on_optimizer(args: Any, kwargs: Any, result: None) -> None:
        program.add_optimizer(args[0], sites.here())
        auditor.on_optimizer(args[0])

    def on_exception(error: BaseException) -> None:
        if run.active and not run.reporter.stopped:
            failure = recorder.failure
            if failure and not any(id(cause) == failure.error_id for cause in causes(error)):
                failure = None
            with recorder.unrecorded():
                from firstfault.frameworks.paddle.diagnose import misfits

                if finding := misfits.explain(run, recorder, program, error):
                    run.reporter.publish(finding, process.ending(error))
                elif not (failure and lookups.explains(failure, error, process.ending(error))):
                    nans.after_exception(error, failure)

    def on_shortage(error: BaseException) -> None:
        with run.memory.shield:
            from firstfault.training.memory.scene import Scene
            from firstfault.training.memory.shortage import explain

            explain(run.memory, error, partial(Scene, run.latest))

    def after_fork() -> None:
        if run.active:
            recorder.restart(get_ident())

    def retire() -> None:
        """Do nothing more in this process."""
        run.retire()
        recorder.restart(0)

    def finish() -> None:
        if not run.active:
            return
        with recorder.unrecorded():
            if not (run.reporter.stopped or process.failed):
                auditor.finish()
                run.memory.finish()
            core.finish()
        if recorder.tape.calls:
            auditor.checked(*_INDEX_RULES)
            if can_fork() and private.is_on_host():
                auditor.checked(*_MISFIT_RULES)
        if run.backward_passes and not run.latest:
            process.not_checked("updates that no optimizer of Paddle's makes")
        retire()

    def leave() -> None:
        retire()
        hooks.patches.undo()
        program.numpy_warnings.remove()

    run.epochs.on_exhausted.append(checkpoints.expect_end_of_epoch)
    run.epochs.on_closed.append(core.end_epoch)
    process.on_exception.append(on_exception)
    process.on_failure.append(core.nans.before_failing_exit)
    process.on_shortage.append(on_shortage)
    process.on_end.append(finish)
    process.on_detach.append(retire)
    process.on_fork.append(after_fork)
    _say_what_is_missed(process, auditor.rules)

    hooks = Hooks(Patches(), recorder, observer_of)
    hooks.tape_operations()
    calls.watch_layers(hooks, before_model_call)
    calls.watch_updates(hooks, guard)
    calls.watch_loaders(hooks, program.loaders, checkpoints)
    calls.watch_clipping(hooks, clippings)
    calls.watch_signals(hooks, retire)
    hooks.listen(private.Parameter, "__init__", program.on_parameter)
    hooks.listen(Tensor, "numpy", nans.after_read)
    hooks.listen(Tensor, private.READ_ELEMENT, nans.after_read)
    hooks.listen(Tensor, "clear_gradient", program.on_clear)
    hooks.listen(paddle.static.Executor, "run", lambda *_: process.not_checked("the static graph"))
    hooks.listen(private.Scaler, "scale", lambda *told: recorder.step.on_scale(*told))
    for name in ("set_state_dict", "set_dict", "load_dict"):
        hooks.listen(paddle.nn.Layer, name, lambda *_: ruins.refresh())
    for kind in (paddle.optimizer.Optimizer, paddle.optimizer.AdamW):  # That skips its base.
        hooks.listen(kind, "__init__", on_optimizer)
    for listening in auditor.listeners():
        hooks.listen(*listening)
    return leave


def _say_what_is_missed(process: Process, audited: set[str]) -> None:
    audits = {rule.id for rule in RULES.values() if rule.needs is Needs.AUDIT}
    exceptions = {rule.id for rule in RULES.values() if rule.family == "exception"}
    exceptions.remove("exception/uncaught")  # The launcher makes that one.
    others = {"index/length-sentinel", "nonfinite/compiled", *exceptions - _MISFIT_RULES}
    excuses = {
        "not checked in Paddle programs": (audits | others) - audited,
        "no operation of the dynamic graph was seen": set(_INDEX_RULES),
        "in Paddle it takes the dynamic graph, the CPU and Linux": _MISFIT_RULES,
    }
    for reason, rules in excuses.items():
        process.channel.send(Unchecked("paddle", [*rules], reason))
    if process.settings.deep_from is not None:
        process.not_checked("every Paddle operation, as --deep is for PyTorch")
