"""An exception ended the program: ask each explainer what lies behind it."""

from __future__ import annotations

import re
import weakref
from collections.abc import Callable

from torch import nn

from firstfault.findings import Finding
from firstfault.frameworks.torch.base import values
from firstfault.frameworks.torch.base.operations import GRADIENT_KINDS
from firstfault.frameworks.torch.diagnose import (
    backward,
    collate,
    columns,
    copying,
    custom_gradients,
    index,
    inference,
    misfits,
    optimizer_state,
)
from firstfault.frameworks.torch.diagnose.failure import Failure
from firstfault.frameworks.torch.diagnose.loading import inquiry as loading
from firstfault.frameworks.torch.diagnose.nonfinite import Investigation, bad_locals, investigate
from firstfault.frameworks.torch.program.optimizers import Update
from firstfault.frameworks.torch.program.records import Program
from firstfault.frameworks.torch.record.recorder import Recorder
from firstfault.frameworks.torch.record.tape import Call, dependencies
from firstfault.frameworks.torch.replay.replayer import Replayer
from firstfault.frameworks.torch.trace.graph import Trace
from firstfault.observations.common import Maker
from firstfault.observations.misuse import UnboundedScores
from firstfault.rules.index import judge_sentinel
from firstfault.rules.misuse import judge_unbounded
from firstfault.training.diagnosis import Diagnosis
from firstfault.training.unconfirmed import UnconfirmedNans
from firstfault.watched import sites
from firstfault.watched.endings import causes, message_of

_BCE = "binary_cross_entropy"
# These only say where to look. A finding needs the bad value or index itself.
# No fault of the data set's. The launcher has doctor measure these.
_OF_LIMITS = re.compile(r"file </torch_|Too many open files")
_OF_INDEX = re.compile(
    r"index|indices|out of (range|bounds)|class values|must match|invalid for input of size", re.I
)
_OF_VALUES = re.compile(
    r"\bnans?\b|\binf\b|infinit|finite|invalid (values|numeric|multinomial)|between 0 and 1|"
    r"probabilit|converge|definite",
    re.IGNORECASE,
)


class PostMortem:
    def __init__(
        self,
        replayer: Replayer,
        program: Program,
        nans: UnconfirmedNans[Update],
        audited: Trace | None,
        error: BaseException,
    ) -> None:
        """`audited` is the trace that an audit was taking down."""
        self._audited = audited
        self._replayer = replayer
        self._program = program
        self._nans = nans
        self._error = error
        self._run, self._aftermath = replayer.run, replayer.process.ending(error)

    def examine(self) -> None:
        """Each cause gets each explainer, in their order, until one accounts for it."""
        explainers = (
            self._bad_index,
            self._sentinel,
            self._unbounded_scores,
            self._bad_value,
            self._data,
            self._ordinary,
        )
        for cause in causes(self._error):
            call = _failed_call(self._replayer.recorders.current, cause)
            failure = Failure(self._replayer, self._program, cause, call)
            if any(explain(failure) for explain in explainers):
                return

    def examine_without_tape(self) -> bool:
        """A standby copy may never meet such an error: it cannot write the file that is loaded."""
        errors = (cause for cause in causes(self._error) if not isinstance(cause, IndexError))
        return any(self._data(Failure(self._replayer, self._program, e, None)) for e in errors)

    def _say(self, finding: Finding | None, origin: object = None) -> bool:
        if finding:
            self._run.reporter.publish(finding, self._aftermath, origin)
        return finding is not None

    def _investigate(
        self, error: BaseException, inquire: Callable[[Investigation], Diagnosis | None]
    ) -> Diagnosis | None:
        return investigate(self._replayer, self._program, inquire, error=error)

    def _bad_index(self, failure: Failure) -> bool:
        error, call = failure.error, failure.call
        if not (isinstance(error, IndexError) or _OF_INDEX.search(failure.message)):
            return False
        bad = index.diagnose_exception(failure)
        # A NaN that is cast to an integer makes a wild index; the NaN is the first fault.
        cast = call if bad and bad.cast_from_nonfinite else None
        if found := cast and self._investigate(error, lambda i: i.failure(cast, is_cast=True)):
            aftermath = "The value was cast to an integer and used as an index, which raised."
            self._run.reporter.publish(found.finding, aftermath)
            return True
        return self._say(bad.finding if bad else None)

    def _sentinel(self, failure: Failure) -> bool:
        use = index.diagnose_sentinel(self._run.step, failure.error)
        return self._say(judge_sentinel(use) if use else None)

    def _unbounded_scores(self, failure: Failure) -> bool:
        """Binary cross-entropy raised, and still holds numbers that are not probabilities."""
        frames = failure.frames
        own = (f for f in frames if f.f_globals is vars(nn.functional) and f.f_code.co_name == _BCE)
        frame = next((frame for frame in own if not sites.is_relay(frame.f_code)), None)
        if frame is None or "between 0 and 1" not in failure.message:
            return False
        loss = Maker(_BCE, next(iter(failure.lines), None))
        for name in ("input", "target"):
            numbers = values.floats(frame.f_locals[name])
            if numbers is not None and numbers.numel():
                low, high = map(float, numbers.detach().aminmax())
                if low < 0 or high > 1:
                    scores = UnboundedScores(
                        step=self._run.step, loss=loss, is_target=name == "target", span=(low, high)
                    )
                    return self._say(judge_unbounded(scores))
        return False

    def _data(self, failure: Failure) -> bool:
        """A dropped column shows in a collator too, and is the earlier fault."""
        if _OF_LIMITS.search(failure.message):
            return False
        replayer, program, error = self._replayer, self._program, failure.error
        return self._say(
            columns.diagnose(replayer, error)
            or collate.diagnose(replayer, program, error)
            or loading.diagnose(replayer, program, error)
        )

    def _ordinary(self, failure: Failure) -> bool:
        if not failure.frames:  # A cause that was built, and never raised.
            return False
        return self._say(
            copying.explain(failure)
            or custom_gradients.explain(failure)
            or inference.explain(failure)
            or optimizer_state.explain(failure)
            or backward.explain(failure, self._audited)
            or misfits.explain(failure)
        )

    def _bad_value(self, failure: Failure) -> bool:
        found = self._diagnose_value(failure.error, failure.call)
        return found is not None and self._say(found.finding, found.origin)

    def _diagnose_value(self, error: BaseException, call: Call | None) -> Diagnosis | None:
        entries = sites.traceback_entries(error.__traceback__)
        inheritance, tape = self._program.inheritance, self._replayer.tape
        last = [call] if call else tape.calls[-1:]
        if not entries or inheritance.is_in(dependencies(tape.everything(), last, [])):
            return None
        frames = [entry.tb_frame for entry in entries]
        is_of_values = _OF_VALUES.search(message_of(error)) or isinstance(error, FloatingPointError)
        if not (is_of_values or self._nans.is_refusal(error)):
            return None
        if call and call.function.kind in GRADIENT_KINDS:  # Anomaly mode, or strict clipping.
            found = self._investigate(error, lambda i: i.gradients(None))
            return found if found and found.origin else None
        if call and (found := self._investigate(error, lambda i: i.failure(call))):
            return found
        ref = self._nans.last_noticed()
        if ref is None and is_of_values:
            users = next((n for n, frame in enumerate(frames) if sites.is_users(frame)), 0)
            ref = next(map(weakref.ref, bad_locals(frames[: users + 1])), None)
            if ref is None:
                self._run.reporter.publish_held(self._run.process.ending(error))
        if ref is None:
            self._run.reporter.publish_tested(self._run.process.ending(error))
        if ref is None or inheritance.follows_ruin(tape, [ref]):
            return None
        return self._investigate(error, lambda i: i.value(ref))


def _failed_call(recorder: Recorder, error: BaseException) -> Call | None:
    call = recorder.failed
    if call is None or call.error_id != id(error) or call not in recorder.tape.calls:
        return None
    # The address of an exception that was handled may have been used again.
    lines = {
        (id(e.tb_frame.f_code), e.tb_lineno) for e in sites.traceback_entries(error.__traceback__)
    }
    return call if call.site is None or (id(call.site.code), call.site.line) in lines else None
