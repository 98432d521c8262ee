"""When checkpoints are written and epochs counted, with a writer that has no tensors."""

import json
import os
import sys

import pytest

from firstfault.training.epochs import EpochCounter, Next
from firstfault.training.history import History
from firstfault.training.ruins import Ruins
from firstfault.training.run import Run
from firstfault.training.saving import Checkpoints
from firstfault.training.writer import Holdings, Scope, Unsavable, Writer, Written
from firstfault.watched import events
from firstfault.watched.process import Process
from firstfault.watched.settings import Settings

TRAIN, VALID = ("Data", 1), ("Data", 2)


class Program(Writer):
    """A training whose weights and schedule are numbers, and the writer of its state."""

    name, keeps_its_place = "numbers", True

    def __init__(self, folder, **settings):
        self.folder, self.weights, self.rate = folder / "saved", 0, 0
        self.history, self.scopes, self.said, self.problem = History("SGD"), [], [], None
        self.draws, self.randoms = 0, {}
        settings = {"checkpoint_dir": str(self.folder), "out": str(folder / "out"), **settings}
        self.run = Run(Process(Settings(str(folder), str(folder), in_process=True, **settings)))
        self.run.process.channel.listeners.append(self.hear)
        self.checkpoints = Checkpoints(self.run, Ruins(self.run, None), self)
        self.run.epochs.on_exhausted.append(self.checkpoints.expect_end_of_epoch)
        self.run.epochs.on_closed.append(self.checkpoints.after_epoch)

    def hear(self, event):
        if isinstance(event, events.Message | events.NotChecked):
            self.said.append(event.text)

    def take(self):
        return Holdings(
            [self.history], self.newest(), has_followers=True, keeps_its_place=self.keeps_its_place
        )

    def newest(self):
        return self.history.created_as

    def has_nan(self, holdings):
        return self.weights != self.weights

    def checksums(self, holdings):
        return [self.weights]

    def random_state(self, holdings):
        return self.draws

    def write(self, holdings, folder, request):
        if self.problem:
            raise self.problem
        self.scopes.append(request.scope)
        self.randoms[request.name] = request.random
        state = json.dumps([request.epochs, request.updates, self.rate]).encode()
        files = {"state": lambda file: file.write(state)}
        return Written(folder.add(request.name, files, replacing=request.replacing), [], ["load()"])

    def update(self):
        self.checkpoints.before_update()
        self.weights, self.run.latest = self.weights + 1, self.history
        self.run.count_update()
        self.checkpoints.after_update()

    def loop(self, data=TRAIN, batches=2):
        self.checkpoints.before_pass(data)
        epoch = self.run.epochs.begin(data, batches, lambda: self)
        for _ in range(batches):
            self.checkpoints.before_batch()
            self.run.epochs.count_batch(epoch)
            if data == TRAIN:
                self.update()
        self.run.epochs.end(epoch, is_trained_on=True)

    def saved(self):
        names = os.listdir(self.folder) if self.folder.exists() else []
        return {name: json.loads((self.folder / name / "state").read_text()) for name in names}


def test_epoch_is_saved_with_what_follows_its_loader_and_validation_is_no_epoch(tmp_path):
    program = Program(tmp_path)

    for _ in range(2):
        program.loop()
        program.loop(VALID)
        program.rate += 1
    assert program.saved().keys() == {"epoch-0001", "draft-epoch-0002"}
    program.checkpoints.finish()

    assert program.saved() == {"epoch-0001": [1, 2, 1], "epoch-0002": [2, 4, 2]}
    assert not program.said


@pytest.mark.skipif(sys.gettrace() is not None, reason="a debugger or coverage goes first")
def test_random_state_is_that_at_the_top_of_the_loop(tmp_path):
    program = Program(tmp_path)
    program.keeps_its_place = False

    for _ in range(3):
        program.draws += 1  # As when each epoch samples its data.
        program.loop()
    program.checkpoints.finish()

    assert (program.randoms["epoch-0001"], program.randoms["epoch-0002"]) == (1, 2)
    assert sys.gettrace() is None


@pytest.mark.parametrize(("change", "scope"), [(0, Scope.WHOLE), (5, Scope.AFTERMATH)])
def test_weights_that_change_after_the_training_are_not_its_last_epochs(tmp_path, change, scope):
    program = Program(tmp_path)

    program.loop()
    program.weights += change
    program.checkpoints.finish()

    assert program.scopes == [Scope.WHOLE, scope]


def test_epoch_of_a_crashed_run_stays_a_draft(tmp_path):
    program = Program(tmp_path)

    program.loop()
    program.run.process.note_failure()
    program.checkpoints.finish()

    assert list(program.saved()) == ["draft-epoch-0001"]


def test_steps_count_on_from_a_resumed_run_and_take_in_the_schedule(tmp_path):
    program = Program(tmp_path, checkpoint_every=3, keep=2)
    program.checkpoints.resume(None, 10)
    foreseen = []

    for _ in range(8):
        program.checkpoints.before_batch()
        foreseen.append(program.checkpoints.saves_next_update)
        program.update()
        program.rate += 1
    program.checkpoints.finish()

    assert program.saved() == {"step-000015": [None, 15, 5], "step-000018": [None, 18, 8]}
    assert program.scopes == [Scope.UPDATE, Scope.FOLLOWERS] * 3
    assert [place for place, saves in enumerate(foreseen, 11) if saves] == [12, 15, 18]


def test_ruined_weights_push_out_no_sound_checkpoint(tmp_path):
    program = Program(tmp_path, checkpoint_every=1, keep=1)

    program.update()
    program.history.ruined = True
    program.update()

    assert list(program.saved()) == ["step-000001"]
    assert program.said == ["checkpoints, once the weights were ruined"]


def test_failure_costs_one_checkpoint_and_a_warning(tmp_path):
    program = Program(tmp_path, checkpoint_every=1)

    program.problem = Unsavable("no room")
    program.update()
    program.problem = None
    program.update()

    assert list(program.saved()) == ["step-000002"]
    assert program.said == [
        "warning: the checkpoint step-000001 was not saved (no room); the program goes on"
    ]


def test_run_that_saved_nothing_says_why(tmp_path):
    program = Program(tmp_path, checkpoint_every=5)

    program.update()
    program.checkpoints.finish()

    assert program.said == ["warning: no checkpoint was saved: the run made only 1 updates"]


def test_last_clean_state_is_saved_only_if_it_is_clean(tmp_path):
    program = Program(tmp_path, checkpoint_dir=None)

    told = program.checkpoints.last_clean(together=False)
    program.weights = float("nan")

    assert told.endswith("To load them:\n    load()")
    assert program.checkpoints.last_clean(together=False).startswith("Nothing: the weights held")
    assert os.listdir(tmp_path / "out") == ["last-clean"]


class Work:
    done = 0

    def __call__(self):
        return self.done


def test_zipped_loaders_make_one_epoch():
    counter = EpochCounter(work := Work())

    for _ in range(3):
        passes = [counter.begin(data, 2, lambda: work) for data in (TRAIN, VALID)]
        for _ in range(2):
            for epoch in passes:
                counter.count_batch(epoch)
            work.done += 1
    counter.settle()

    assert (counter.number, counter.counts) == (3, {TRAIN: 3, VALID: 3})


def test_pass_that_was_left_early_ends_when_its_data_come_again():
    counter = EpochCounter(work := Work())
    counter.announce(TRAIN, "line 5")
    epoch = counter.begin(TRAIN, 100, lambda: work)
    for _ in range(2):
        counter.count_batch(epoch)
        work.done += 1

    counter.settle()
    assert counter.number == 0
    assert counter.announce(VALID, "line 9") is Next.NO
    assert counter.announce(TRAIN, "line 9") is Next.MAYBE
    assert counter.announce(TRAIN, "line 5") is Next.YES
    counter.make_way(TRAIN)
    assert counter.number == 1
