"""Paddle installs handlers for fatal signals. Ours run first, and then its own."""

from paddle_adapter.scenarios import lay_out, watch_all
from support.harness import watch

PROGRAM = """\
import ctypes, multiprocessing, os, signal
import paddle
from toy import Net, Points, train

model = Net()
train(model, paddle.optimizer.SGD(0.1, parameters=model.parameters()), 7)
{}
"""
WORKER = """\
class Fatal(Points):
    def __getitem__(self, index):
        os.kill(os.getpid(), signal.SIGFPE)
batches = iter(paddle.io.DataLoader(Fatal(), num_workers=1))
for worker in multiprocessing.active_children():
    worker.join()
os._exit(1)  # Paddle itself would wait for the batch until its time is up.
"""


def summary(finding):
    return finding["rule"], finding["location"]["line"], finding["step"]


def test_signal_is_reported_with_its_line_and_step(tmp_path):
    programs = {
        "handled": PROGRAM.format("ctypes.string_at(8)"),
        "unhandled": PROGRAM.format("paddle.disable_signal_handler(); os.abort()"),
        "worker": PROGRAM.format(WORKER),
    }

    batch = watch_all(tmp_path, programs, afresh=True)

    assert [summary(f) for f in batch.findings("handled")] == [("crash/signal", 7, 7)]
    assert [summary(f) for f in batch.findings("unhandled")] == [("crash/signal", 7, 7)]
    assert [summary(f) for f in batch.findings("worker")] == [("crash/signal", 9, 7)]
    assert [name for name in programs if "C++ Traceback" in batch.output(name)] == ["handled"]
    assert (batch.status("handled"), batch.status("unhandled")) == (-11, -6)


def test_kill_is_reported_with_its_step(tmp_path):
    lay_out(tmp_path, {})

    run = watch(tmp_path, PROGRAM.format("os.kill(os.getpid(), signal.SIGKILL)"))

    assert (run.finding["rule"], run.finding["step"]) == ("crash/killed", 7)
