"""An exception ended the program: see whether a bad index or a non-finite value lies behind it."""

from __future__ import annotations

import re
import weakref
from collections.abc import Callable
from typing import TYPE_CHECKING

from firstfault.frameworks.torch import index_diagnosis, unbounded_scores
from firstfault.frameworks.torch.functions import GRADIENT_KINDS
from firstfault.frameworks.torch.investigation import (
    Diagnosis,
    Investigation,
    bad_locals,
    investigate_aside,
)
from firstfault.frameworks.torch.recorder import Recorder
from firstfault.frameworks.torch.tape import Call, dependencies
from firstfault.rules.index import judge_sentinel
from firstfault.rules.misuse import judge_unbounded
from firstfault.watched import sites
from firstfault.watched.endings import causes, message_of
from firstfault.watched.verdicts import tested_nearby

if TYPE_CHECKING:
    from firstfault.frameworks.torch.watcher import Watcher

# These only say where to look. A finding needs the bad value or index itself.
_OF_INDEX = re.compile(
    r"index|indices|out of (range|bounds)|class values|must match|invalid for input of size", re.I
)
_OF_VALUES = re.compile(
    r"\bnans?\b|\binf\b|infinit|finite|invalid (values|numeric|multinomial)|between 0 and 1|"
    r"probabilit|converge|definite",
    re.IGNORECASE,
)


def examine(watcher: Watcher, error: BaseException) -> None:
    if watcher.verdicts.stopped:
        return
    watcher.guard.settle(raising=False)
    watcher.updates.settle(stopping=False)
    recorder = watcher.local.recorder
    aftermath = watcher.process.ending(error)
    for cause in causes(error):
        call = _failed_call(recorder, cause)
        message = message_of(cause)
        if isinstance(cause, IndexError) or _OF_INDEX.search(message):
            bad_index = index_diagnosis.diagnose_exception(watcher, cause, call)
            if bad_index and not (
                bad_index.cast_from_nonfinite and _nonfinite_index(watcher, cause, call)
            ):
                watcher.verdicts.publish(bad_index.finding, aftermath)
            if bad_index:
                return
        if use := index_diagnosis.diagnose_sentinel(watcher, cause):
            watcher.verdicts.publish(judge_sentinel(use), aftermath)
            return
        if scores := unbounded_scores.behind(cause, watcher.step):
            watcher.verdicts.publish(judge_unbounded(scores), aftermath)
            return
        if found := _diagnose_value(watcher, recorder, cause, call):
            watcher.verdicts.publish(found.finding, aftermath, found.birth)
            return


def _failed_call(recorder: Recorder, error: BaseException) -> Call | None:
    call = recorder.failed
    if call is None or call.error_id != id(error) or call not in recorder.tape.calls:
        return None
    # The address of an exception that was handled may have been used again.
    lines = {
        (id(e.tb_frame.f_code), e.tb_lineno) for e in sites.traceback_entries(error.__traceback__)
    }
    return call if call.site is None or (id(call.site.code), call.site.line) in lines else None


def _investigate(
    watcher: Watcher, error: BaseException, inquire: Callable[[Investigation], Diagnosis | None]
) -> Diagnosis | None:
    return investigate_aside(watcher, watcher.local.recorder, None, inquire, error)


def _nonfinite_index(watcher: Watcher, error: BaseException, call: Call | None) -> bool:
    """A NaN that is cast to an integer makes a wild index; the NaN is the first fault."""
    found = call and _investigate(watcher, error, lambda i: i.cast_to_index(call))
    if found:
        watcher.verdicts.publish(
            found.finding, "The value was cast to an integer and used as an index, which raised."
        )
    return bool(found)


def _diagnose_value(
    watcher: Watcher, recorder: Recorder, error: BaseException, call: Call | None
) -> Diagnosis | None:
    entries = sites.traceback_entries(error.__traceback__)
    inheritance = watcher.policy.inheritance
    last = [call] if call else recorder.tape.calls[-1:]
    if not entries or inheritance.is_in(dependencies(recorder.tape.everything(), last, [])):
        return None
    is_about_values = _OF_VALUES.search(message_of(error)) or isinstance(error, FloatingPointError)
    raised_by_test = sites.is_users(entries[0].tb_frame) and tested_nearby(
        entries[0].tb_frame, entries[0].tb_lineno
    )
    is_verdict = (
        isinstance(error, AssertionError | ValueError | RuntimeError) or type(error) is Exception
    )
    if not is_about_values and not (raised_by_test and is_verdict):
        return None
    if call and call.function.kind in GRADIENT_KINDS:  # Anomaly mode, or strict clipping.
        found = _investigate(watcher, error, lambda i: i.gradients(None))
        return found if found and found.birth else None
    if call and (found_in_call := _investigate(watcher, error, lambda i: i.failure(call))):
        return found_in_call
    ref = watcher.suspicions.last_noticed()
    if ref is None and is_about_values:
        frames = [entry.tb_frame for entry in entries]
        tensors = bad_locals(
            frames[: 1 + next((n for n, f in enumerate(frames) if sites.is_users(f)), 0)]
        )
        ref = weakref.ref(tensors[0]) if tensors else None
    if ref is None:
        if is_about_values:
            watcher.verdicts.publish_held(watcher.process.ending(error))
        return None
    if inheritance.follows_ruin(recorder.tape, [ref]):
        return None
    return _investigate(watcher, error, lambda i: i.value(ref))
