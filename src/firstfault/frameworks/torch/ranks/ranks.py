"""The job that this process is a rank of. In a single process, all of this does nothing."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from torch import nn

from firstfault.frameworks.torch.program.optimizers import Update
from firstfault.frameworks.torch.program.records import Program
from firstfault.frameworks.torch.record.pending_reads import PendingReads, Topic
from firstfault.frameworks.torch.record.recorder import Recorder
from firstfault.frameworks.torch.record.recorders import Recorders
from firstfault.frameworks.torch.record.tape import Call
from firstfault.training.adapter import OUT_OF_STEP, Agreement
from firstfault.watched import sites

if TYPE_CHECKING:  # A single process does not load it.
    from firstfault.frameworks.torch.ranks.job import Job


class Ranks:
    def __init__(self, recorders: Recorders, program: Program, reads: PendingReads) -> None:
        self._run = recorders.run
        self._recorders = recorders
        self._program = program
        self._reads = reads
        self.job: Job | None = None
        self._run.process.on_fork.append(self._forget_job)

    def join(self, group: Any) -> Job:
        from firstfault.frameworks.torch.ranks.job import Job

        self.job = Job(self._run, self._program, group)
        self._run.set_rank(self.job.rank)
        self._recorders.want_calls(self)
        for _, history in self._program.optimizers.items():
            history.baseline = None
        return self.job

    def finish(self) -> None:
        if self.job:
            self._reads.flush(Topic.WEIGHTS, may_raise=False)
            self.job.replicas.finish()

    def leave(self) -> None:
        if self.job and not self._run.process.attached:
            self.job.exchange.leave()
        self._forget_job()

    def _forget_job(self) -> None:
        self.job = None
        self._run.set_rank(None)
        self._recorders.want_calls(self, False)

    def on_model_call(self, site: sites.Site | None, module: nn.Module | None) -> None:
        if self.job:
            self.job.collectives.before_model_call(module, site)

    def on_trained_module(self, recorder: Recorder, call: Call, module: nn.Module) -> None:
        if self.job and call.grad:
            self.job.replicas.on_model_call(call)

    def before_backward(self, recorder: Recorder, call: Call, roots: Any) -> None:
        if self.job and call.function.name == "backward":
            self.job.collectives.before_backward(call.site)

    def agree(self, update: Update, reason_to_stop: str | None, diagnoses: bool) -> Agreement:
        if self.job is None:
            return Agreement(reason_to_stop, diagnoses)
        from firstfault.frameworks.torch.ranks.agreement import agree

        if agreement := agree(self.job, update, reason_to_stop, diagnoses):
            return agreement
        is_out_of_step = self._run.intervenes and self.job.sharing(update.parameters())
        if reason_to_stop is None and is_out_of_step:
            reason_to_stop = OUT_OF_STEP
        return Agreement(reason_to_stop, diagnoses)
