"""What a program leaves to the interpreter's end still happens, and its tracebacks are its own."""

import pytest
from support.harness import files_in, plain, warm_plain, warm_watch, watch

LEFT_OPEN = """
import bz2, os
log, packed = open("log", "w"), bz2.open("packed", "wt")
class Last:
    def __del__(self):
        print("last words", os.sep)
last = Last()
"""
TRAININGS = {
    "torch": """
import torch
class Net(torch.nn.Linear):
    def forward(self, x):
        (y := super().forward(x)).register_hook(lambda gradient: gradient)
        return y
model = Net(4, 1)
model.log = open("inner", "w")
optimizer = torch.optim.SGD(model.parameters(), 0.1)
schedule = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda _: 1.0)
loader = torch.utils.data.DataLoader([torch.ones(4)] * 8, 2, collate_fn=lambda b: torch.stack(b))
for epoch in range(4):
    for x in loader:
        optimizer.zero_grad()
        (model(x) * (epoch < 3)).square().sum().sqrt().backward()
        optimizer.step()
        schedule.step()
        for file in (log, packed, model.log):
            print(epoch, file=file)
""",
    "paddle": """
import paddle
class Net(paddle.nn.Linear):
    def forward(self, x):
        return super().forward(x)
model = Net(4, 1)
optimizer = paddle.optimizer.SGD(0.1, parameters=model.parameters())
for step in range(6):
    (model(paddle.ones([2, 4])) * (step < 4)).square().sum().sqrt().backward()
    optimizer.step()
    optimizer.clear_grad()
    print(step, file=log)
    print(step, file=packed)
""",
}


@pytest.mark.parametrize("framework", TRAININGS)
def test_files_that_are_never_closed_are_whole(tmp_path, framework):
    source = LEFT_OPEN + TRAININGS[framework]
    expected = plain(tmp_path / "plain", source)

    run = watch(tmp_path / "watched", source, "--checkpoint-dir", "out/saved")

    assert (run.status, run.stdout, run.finding["op"]) == (0, expected.stdout, "sqrt")
    assert files_in(run.folder) == files_in(expected.folder)
    assert all(files_in(run.folder).values())


def test_traceback_that_the_program_prints_has_none_of_our_frames(tmp_path):
    source = """
        import logging, sys, traceback, torch
        logging.basicConfig(stream=sys.stdout)
        for fails in (torch.nn.Linear(3, 1), lambda x: torch.nn.functional.relu(x @ x[:1])):
            try:
                fails(torch.ones(2, 2))
            except RuntimeError as error:
                logging.exception("failed")
                print([frame.name for frame in traceback.extract_tb(error.__traceback__)])
    """
    expected = warm_plain(tmp_path, source)

    assert warm_watch(tmp_path, source).stdout == expected.stdout != ""
