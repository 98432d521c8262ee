"""Build the adapter's parts, and wire them together. No other file knows them all."""

from __future__ import annotations

from functools import partial

from firstfault.frameworks.torch.audit.auditor import Auditor
from firstfault.frameworks.torch.base import device, private
from firstfault.frameworks.torch.base.patching import patches, undoing
from firstfault.frameworks.torch.checkpoint.writer import TorchWriter
from firstfault.frameworks.torch.guard.adapter import TorchAdapter, weights_of
from firstfault.frameworks.torch.guard.deferred import DeferredUpdateCheck
from firstfault.frameworks.torch.guard.fingerprints import TorchSource
from firstfault.frameworks.torch.guard.index_guard import IndexGuard
from firstfault.frameworks.torch.guard.manual_updates import ManualUpdates
from firstfault.frameworks.torch.guard.measuring import Measurer
from firstfault.frameworks.torch.guard.nans import NanWatch
from firstfault.frameworks.torch.guard.probability_guard import ProbabilityGuard
from firstfault.frameworks.torch.guard.steady import SteadyUpdates
from firstfault.frameworks.torch.guard.updates import UpdateGuard
from firstfault.frameworks.torch.guard.weight_checks import WeightChecks
from firstfault.frameworks.torch.hooks import (
    audit,
    calls,
    compiled,
    gradients,
    graphs,
    loaders,
    optimizers,
    parameters,
)
from firstfault.frameworks.torch.hooks import ranks as rank_hooks
from firstfault.frameworks.torch.hooks.paused import PausedTape
from firstfault.frameworks.torch.program.clipping import TorchClippings
from firstfault.frameworks.torch.program.inheritance import Inheritance
from firstfault.frameworks.torch.program.loaders import Loaders
from firstfault.frameworks.torch.program.meter import Meters
from firstfault.frameworks.torch.program.optimizers import Optimizers
from firstfault.frameworks.torch.program.parameters import Parameters
from firstfault.frameworks.torch.program.records import Program
from firstfault.frameworks.torch.program.set_up import SetUp
from firstfault.frameworks.torch.ranks.ranks import Ranks
from firstfault.frameworks.torch.record.pending_reads import PendingReads, Topic
from firstfault.frameworks.torch.record.recorders import Recorders
from firstfault.frameworks.torch.replay.replayer import Replayer
from firstfault.training.pauses import Pauses
from firstfault.training.ruins import Ruins
from firstfault.training.run import Run
from firstfault.training.saving import Checkpoints
from firstfault.training.updates import Updates
from firstfault.watched.events import Runtime
from firstfault.watched.numpy_errors import ShownWarnings
from firstfault.watched.process import Process


def attach(process: Process) -> None:
    run = Run(process, device.allocated_bytes)
    recorders = Recorders(run)
    written = Parameters()
    reads = PendingReads(run, recorders)
    replayer = Replayer(recorders)
    weights = weights_of(recorders, written)
    clippings = TorchClippings(run, recorders)
    ruins = Ruins(run, weights)
    program = Program(
        written,
        Optimizers(written),
        Loaders(run.epochs),
        Inheritance(ruins, written),
        SetUp(),
        ShownWarnings(),
    )
    undoing.callback(program.numpy_warnings.remove)
    run.memory.meter = Meters(recorders, program.optimizers)
    ranks = Ranks(recorders, program, reads)
    auditor = Auditor(replayer, program)
    writer = TorchWriter(recorders, program.optimizers, reads, ranks)
    checkpoints = Checkpoints(run, ruins, writer)
    pauses = Pauses(run)
    adapter = TorchAdapter(replayer, program, ranks, auditor, pauses)
    source = TorchSource(recorders, program, auditor)
    core = Updates(run, adapter, weights, ruins, checkpoints, source)
    measurer = Measurer(run, written, clippings, ranks)
    weight_checks = WeightChecks(recorders, reads, ranks, core)
    deferred = DeferredUpdateCheck(recorders, reads, measurer, checkpoints, core)
    guard = UpdateGuard(
        replayer,
        program.optimizers,
        reads,
        measurer,
        weight_checks,
        deferred,
        auditor,
        core,
        pauses,
    )
    manual = ManualUpdates(run, program.optimizers, reads, measurer, guard, auditor, core)
    nans = NanWatch(replayer, program, reads, core.nans, pauses)
    pauses.tape = PausedTape(replayer, program, auditor, nans, ruins, pauses)
    indices = IndexGuard(replayer, program, reads)
    probabilities = ProbabilityGuard(replayer, program, reads)

    events = recorders.events
    events.model_call = (ranks.on_model_call, replayer.on_model_call)
    events.trained_module = (ranks.on_trained_module, auditor.on_model_call)
    events.no_grad_result = (nans.on_result,)
    events.untaped_result = (nans.on_untaped_result,)
    events.untaped_call = (partial(_tend_memory, recorders), pauses.check)
    events.compiling = (pauses.give_up,)
    events.tape_wanted = (pauses.resume,)
    events.after_model_call = (indices.flush_if_full, partial(_after_call, recorders, pauses))
    events.examined_operation = (nans.on_operation,)
    events.before_read = (reads.send_ahead,)
    events.before_release = (reads.before_release,)
    events.after_read = (nans.after_read,)
    events.before_backward = (ranks.before_backward, auditor.before_backward)
    events.after_backward = (auditor.after_backward,)
    events.parameter_write = (manual.before_write, written.on_write)
    events.unfreezing = (auditor.on_unfreezing, written.on_unfreezing)
    events.freezing = (written.on_freezing,)
    events.weights_used = (manual.finish,)
    events.weights_loaded = (writer.on_load,)
    events.side_effects_changed = (recorders.clear_caches,)
    holders = (program, reads, replayer.reruns, auditor, core)
    events.forget_tensors = tuple(holder.forget_tensors for holder in holders)
    run.epochs.on_exhausted.append(checkpoints.expect_end_of_epoch)
    run.epochs.on_closed += [lambda: manual.finish(recorders.current), core.end_epoch]

    def retire() -> None:
        """Do nothing more in this process."""
        run.retire()
        source.listen(None)
        pauses.finish()
        ranks.leave()
        recorders.current.stop()
        auditor.retire()
        if replayer.deep:
            replayer.deep.stop()
        recorders.forget_tensors()
        checkpoints.let_go()

    def on_exception(error: BaseException) -> None:
        from firstfault.frameworks.torch.diagnose.exceptions import PostMortem

        reads.wait_at_end()
        if run.active and not run.reporter.stopped:
            reads.flush(Topic.INDICES, may_raise=False)
            reads.flush(Topic.WEIGHTS, may_raise=False)
            with recorders.unrecorded():
                inquest = PostMortem(replayer, program, core.nans, auditor.trace, error)
                if not (pauses.has_gap and inquest.examine_without_tape()):
                    pauses.findings_of(type(error).__name__, inquest.examine)

    def on_shortage(error: BaseException) -> None:
        with run.memory.shield:
            from firstfault.frameworks.torch.diagnose.shortage import TorchScene
            from firstfault.training.memory.shortage import explain

            explain(run.memory, error, partial(TorchScene, recorders, program))

    def finish() -> None:
        if not run.active:
            return
        if not run.reporter.stopped:
            reads.wait_at_end()
        if not run.reporter.stopped:
            if recorders.current.hand_update and recorders.current.hand_update.dropped:
                manual.finish(recorders.current)
            for topic in (Topic.INDICES, Topic.WEIGHTS, Topic.RESULTS):
                reads.flush(topic, may_raise=False)
            auditor.finish(ended_well=not process.failed)
            run.memory.finish()
        ranks.finish()
        core.finish()
        _say_what_was_missed(replayer, program.optimizers)
        retire()

    process.on_exception.append(on_exception)
    process.on_failure.append(partial(pauses.findings_of, "exit", core.nans.before_failing_exit))
    process.on_shortage.append(on_shortage)
    process.on_end.append(finish)
    process.on_detach.append(retire)
    process.on_fork.append(recorders.forget_tensors)
    undoing.callback(patches.undo)
    undoing.callback(retire)

    calls.install(recorders, replayer)
    compiled.install(recorders, indices)
    steady = SteadyUpdates(program, clippings, auditor)
    optimizers.install(recorders, program.optimizers, guard, steady, auditor)
    gradients.install(recorders, clippings, guard, auditor)
    parameters.install(recorders, written, reads)
    loaders.install(recorders, program.loaders, checkpoints, auditor, retire)
    audit.install(auditor, ruins, pauses)
    rank_hooks.install(recorders, ranks)
    graphs.install(replayer, program, ruins)
    process.channel.send(Runtime(device.versions()))
    device.when_started(partial(_on_device, run, indices, probabilities))
    recorders.current.start()
    replayer.begin_step()


def _tend_memory(recorders: Recorders) -> None:
    """In a pause. A fast leak would fill the memory between a few of its usual checks."""
    recorders.run.tend_memory()
    if recorders.run.memory.is_alert:
        recorders.current.next_check = 0


def _after_call(recorders: Recorders, pauses: Pauses) -> None:
    main = recorders.main
    with main.process.shield:
        if recorders.current is main and not main.depth:
            step = main.step
            pauses.after_call(
                may_cut=not (step.model_calls or step.last_backward or step.has_scores)
            )


def _on_device(
    run: Run, indices: IndexGuard, probabilities: ProbabilityGuard, backend: str
) -> None:
    """Runs as the device starts, so before any index can reach it."""
    if run.active:
        with run.process.shield:
            indices.install(backend)
            probabilities.install()
            if cards := device.cards():
                run.process.channel.send(Runtime({"devices": cards}))


def _say_what_was_missed(replayer: Replayer, known: Optimizers) -> None:
    run, recorder, missed = replayer.run, replayer.recorders.current, replayer.process.not_checked
    has_unseen_steps = (
        optimizer.state and not history.step for optimizer, history in known.items()
    )
    if replayer.recorders.has_compiled and any(has_unseen_steps):
        missed("updates made inside compiled code")
    if recorder.has_mode and not recorder.depth and not private.function_modes():
        missed("operations between modules, once the program removed our mode")
    if run.settings.deep_from and not replayer.deep and run.updates:
        missed(f"every operation, as step {run.settings.deep_from} of --deep-from was not reached")
