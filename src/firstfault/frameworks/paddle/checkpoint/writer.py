"""What a Paddle training holds."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager

from firstfault.frameworks.paddle.base import private
from firstfault.frameworks.paddle.checkpoint.state import FRAMEWORK
from firstfault.frameworks.paddle.program.records import Program
from firstfault.frameworks.paddle.record.recorder import Recorder
from firstfault.training.run import Run
from firstfault.training.state.inventory import Training
from firstfault.training.state.writer import StateWriter


class PaddleWriter(StateWriter):
    def __init__(self, run: Run, recorder: Recorder, program: Program) -> None:
        super().__init__(FRAMEWORK, program.optimizers.items)
        self._run, self._recorder = run, recorder

    def _training(self) -> Training:
        layers = {id(call.layer): call.layer for call in self._recorder.tape.calls}
        called = [list(call.outwards())[-1].layer for call in layers.values() if call]
        return Training(self._run.latest, [], called)

    @contextmanager
    def _unrecorded(self) -> Iterator[None]:
        with self._recorder.unrecorded(), private.dynamic_mode():
            yield
