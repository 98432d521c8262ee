"""What `forward` does besides computing happens as often as it would without firstfault."""

import pytest
from support.harness import assert_ends_as_alone, warm_watch

EVERYWHERE = pytest.mark.parametrize("options", [[], ["--like-cuda"]], ids=["fork", "no fork"])

# It is a language model, so that the leak checks run their experiments on it.
PROGRAM = """\
import itertools, mmap, os, socket, subprocess
import numpy as np, torch, torch.nn.functional as F
from torch import nn
torch.manual_seed(0)
calls, seen = itertools.count(1), []
log, text = open("kept-open.log", "w", buffering=1), open(__file__, "rb", buffering=0)
stored, shared = np.memmap("stored.bin", "f4", "w+", shape=(64,)), mmap.mmap(-1, 64)
counter, (near, far) = torch.zeros(1).share_memory_(), socket.socketpair()
class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.mix, self.head = nn.Embedding(50, 16), nn.GRU(16, 16, batch_first=True, bidirectional={leaks}), nn.Linear(16, 50)
    def forward(self, tokens, scale):
        number = next(calls)
        seen.append(text.read(1))
        log.write(f"{{number}}\\n")
        stored[number] = shared[number] = number
        counter.add_(1)
        near.send(b".")
        with open("opened.log", "a") as file:
            file.write(f"{{number}}\\n")
        torch.save(number, f"saved-{{number}}.pt")
        os.makedirs(f"folder-{{number}}/inner")
        hidden = self.mix(self.embed(tokens))[0][..., -16:]
        return self.head(hidden / (hidden.norm(dim=-1, keepdim=True) * scale)) / (1 + 1 / number)
model = Model()
optimizer = torch.optim.Adam(model.parameters(), 1e-2)
for step in range(12):
    tokens = torch.randint(50, (4, {length}))
    optimizer.zero_grad()
    scores = model(tokens[:, :-1], torch.tensor(float(step != {bad_step})))
    loss = F.cross_entropy(scores.flatten(0, 1), tokens[:, 1:].flatten())
    loss.backward()
    optimizer.step()
print(loss.item(), next(calls), seen, shared[:], counter, far.recv(99), sorted(set(os.listdir()) - {{"out"}}))
"""


def program(*, leaks=False, bad_step=None, length="13"):
    return PROGRAM.format(leaks=leaks, bad_step=bad_step, length=length)


def state_of_leak_check(run):
    return next(c["state"] for c in run.report["checks"] if c["rule"] == "leak/label-in-input")


@EVERYWHERE
@pytest.mark.parametrize("leaks", [False, True], ids=["healthy", "sees the future"])
def test_experiment_runs_none_of_the_programs_python(tmp_path, options, leaks):
    run = assert_ends_as_alone(tmp_path, program(leaks=leaks), *options)

    assert (state_of_leak_check(run), len(run.alarms)) == ("failed" if leaks else "passed", leaks)
    assert run.report["watched"]["gaps"] == []


@EVERYWHERE
def test_diagnosis_repeats_no_side_effect(tmp_path, options):
    run = assert_ends_as_alone(tmp_path, program(bad_step=9), *options)

    assert (run.finding["op"], run.finding["step"]) == ("div", 9)
    assert run.finding["fix"]["tried"] and run.finding["capsule"]
    assert ("through the operations of step 3" in run.finding["cause"]) == bool(options)


def test_without_a_fork_or_a_fitting_trace_forward_runs_once_more_and_that_is_said(tmp_path):
    run = warm_watch(tmp_path, program(bad_step=9, length="13 + step"), "--like-cuda")

    assert run.stdout.split()[1] == "14"
    assert "run once more in the program" in run.finding["cause"]
    assert run.finding["fix"]["tried"] and run.finding["capsule"]
    assert len((tmp_path / "opened.log").read_text().split()) == 12


def test_child_process_of_a_forked_replay_writes_and_deletes_nothing(tmp_path):
    # Only a replay gets as far as call 11.
    line = 'number > 10 and subprocess.run("echo x > saved-1.pt; rm saved-2.pt", shell=True)'
    source = program(bad_step=9).replace(
        "        hidden = self", f"        {line}\n        hidden = self"
    )

    run = assert_ends_as_alone(tmp_path, source.replace("range(12)", "range(10)"))

    assert run.finding["op"] == "div"


@pytest.mark.parametrize(
    ("line", "reason"),
    [
        (
            "hidden = hidden + torch.from_numpy(np.cumsum(hidden.detach().numpy(), 1))",
            "reads with `numpy`",
        ),
        (
            "hidden = hidden + hidden[:, :, 0].masked_select(hidden[:, :, 0] > 0).mean()",
            "depends on the data",
        ),
        (
            "hidden = hidden + 0; hidden.detach().numpy()[:] *= -1",
            "does not give the program's own result",
        ),
    ],
    ids=["through NumPy", "shape of the data", "unseen write"],
)
def test_question_that_the_trace_cannot_answer_is_not_checked(tmp_path, line, reason):
    source = program(leaks=True).replace(
        "        return self.head(", f"        {line}\n        return self.head("
    )

    run = warm_watch(tmp_path, source)

    assert (run.alarms, state_of_leak_check(run)) == ([], "skipped")
    assert reason in " ".join(run.report["watched"]["gaps"])


WITHOUT_MEMFD = """
    import os, torch
    vars(os).pop("memfd_create", None)  # As in conda's Python.
    log = open("log.txt", "w+")
    class Model(torch.nn.Linear):
        def forward(self, x):
            with open("calls.txt", "a") as file:
                file.write("x")
            return super().forward(x.log())
    model = Model(2, 1)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    print("begun", file=log, flush=True)
    model(-torch.ones(2)).backward()
    optimizer.step()
    print(open("calls.txt").read())
"""


@EVERYWHERE
def test_replay_needs_no_memfd_create_of_pythons(tmp_path, options):
    run = warm_watch(tmp_path, WITHOUT_MEMFD, *options)

    assert (run.finding["op"], run.stdout) == ("log", "x\n")
