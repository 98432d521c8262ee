"""A framework of plain floats, as JAX is: no optimizer, no module, no update in place."""

import math
import sys
import weakref
from contextlib import contextmanager

from firstfault.findings import Finding, Location, Severity
from firstfault.training.adapter import Adapter, Weights
from firstfault.training.diagnosis import Diagnosis, Symptom
from firstfault.training.history import Attempt, History, Reading
from firstfault.training.reporter import Gravity
from firstfault.training.ruins import Ruins
from firstfault.training.run import Run
from firstfault.training.updates import Updates
from firstfault.watched import events, sites
from firstfault.watched.process import Process
from firstfault.watched.settings import Settings

RULES = {
    Symptom.GRADIENTS: "nonfinite/backward",
    Symptom.WEIGHTS: "nonfinite/optimizer",
    Symptom.BUFFERS: "nonfinite/buffer",
}


class Array:
    """Never changed once it is made."""

    def __init__(self, value):
        self.value = value


def kinds_in(array):
    return () if math.isfinite(array.value) else (str(array.value),)


class NoCheckpoints:
    draft = every = None

    def __init__(self, training):
        self._training = training

    def last_clean(self, *, together):
        self._training.saved.append(self._training.weight.value)
        return "saved"

    def finish(self):
        pass


class Training(Adapter):
    """One weight, trained by `weight -= gradient`."""

    def __init__(self, folder, on_fault="continue", repair=None):
        process = Process(Settings(str(folder), str(folder), on_fault=on_fault, in_process=True))
        self.events, self.diagnosed, self.saved, self.outcomes = [], [], [], []
        process.channel.listeners.append(self.events.append)
        self.run, self.weight, self.history = Run(process), Array(1.0), History("fake")
        self.buffers_mended, self._repair, self._gradient = [], repair, 0.0
        weights = Weights(
            kinds_in=kinds_in,
            norm=lambda array: abs(array.value),
            size=lambda array: 1,
            is_trained=lambda array: True,
            now=lambda: self.run.updates,
            was_set_since=lambda array, time: False,
        )
        self.core = Updates(self.run, self, weights, Ruins(self.run, weights), NoCheckpoints(self))

    def step(self, gradient=0.1, *, loss=1.0, writes=None, trusted=True, backs_up=False, **more):
        """`writes` is what the update leaves, if that is not the weight less its gradient."""
        self.run.count_model_call(None)
        self.run.count_backward()
        update, self._gradient = Attempt(self.history, sites.here()), gradient
        update.trusted, update.backup = trusted, self.weight if backs_up else None
        self.core.begin(update)
        self.run.summarise(update, loss, abs(gradient))
        bad = [] if math.isfinite(gradient) else [self.weight]
        self.core.judge_gradients(update, Reading(bad, not math.isfinite(loss), **more))
        if not (update.dropped or update.skipped):
            self.weight = Array(self.weight.value - self._gradient if writes is None else writes)
            if kinds_in(self.weight) and not self.history.ruined:
                self.core.judge_weights(update, [self.weight])
        self.core.look_for_recovery(update)
        self.core.advance(update)
        self.run.count_update()
        self.core.end_step()

    def read(self, value):
        """As `tensor.item()`."""
        self._last = Array(value)
        if str(value) in ("nan", "inf"):  # `isfinite` would pass for a test by the program.

            def look():
                self.core.nans.hold("read", lambda: self.diagnose(Symptom.VALUE), Gravity.GRAVE)

            self.core.nans.on_bad_read(weakref.ref(self._last), value, sys._getframe(1), look)
        return value

    def told(self, kind):
        return [event for event in self.events if isinstance(event, kind)]

    @property
    def findings(self):
        """Each as the report would have it."""
        told = self.told(events.Found | events.Revised)
        return list({e.finding["id"]: Finding.from_json(e.finding) for e in told}.values())

    def weights(self, update):
        return [self.weight]

    def back_up(self, update):
        return self.weight

    def restore(self, update):
        self.weight = update.backup or self.weight

    def diagnose(self, symptom, subject=None, update=None):
        self.diagnosed.append(symptom)
        finding = Finding(
            rule=RULES.get(symptom, "nonfinite/forward"),
            severity=Severity.ERROR,
            title=symptom.name,
            cause="",
            step=self.history.step,
            location=Location("train.py", 1),
        )
        return Diagnosis(finding, repair=self._repair)

    def repair(self, update, repair, *, redo):
        self._gradient = repair.how
        return math.isfinite(repair.how)

    @contextmanager
    def as_before(self, update, *, has_moved):
        now = self.weight
        self.restore(update)
        yield
        self.weight = now

    def follows_ruin(self, update):
        return False

    def conclude(self, update, outcome):
        self.outcomes.append(outcome)

    def is_result(self, value):
        return True

    def after_bad_buffers(self, update, buffers, *, mend):
        self.buffers_mended.append(mend)
