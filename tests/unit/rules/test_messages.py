"""`explain` on the messages that the frameworks really raise."""

import copy
import re
import string
import textwrap
import traceback

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st
from support.harness import firstfault, warm_plain
from torch import nn, ones
from torch.utils.data import DataLoader, default_collate

from firstfault.findings.catalogue import RULES
from firstfault.rules.messages import meanings, tensors, training


def leaf():
    return ones(2, requires_grad=True)


def twice():
    loss = leaf().exp().sum()
    loss.backward()
    loss.backward()


def load(state, model=None):
    (model or nn.Sequential(nn.Linear(2, 3))).load_state_dict(state)


def adam(count):
    return torch.optim.Adam([leaf() for _ in range(count)])


LOG = st.text(string.printable)
STATE = nn.Sequential(nn.Linear(2, 3)).state_dict()
RAISED = {
    "exception/shape": {
        "built for 4 features got 8 .* 8 is 2 x 4": lambda: nn.Linear(4, 3)(ones(2, 7, 8)),
        "channels come last": lambda: nn.Conv2d(3, 4, 3)(ones(8, 32, 32, 3)),
        "for 1 channels got 8 .*unsqueeze": lambda: nn.Conv2d(1, 4, 3)(ones(8, 32, 32)),
        "number of axes": lambda: nn.Conv2d(3, 4, 3)(ones(8, 3)),
        "bare `squeeze": lambda: torch.cat([ones(2, 3), ones(3)], 1),
        "smaller than the kernel": lambda: nn.Conv2d(3, 4, 5)(ones(8, 3, 2, 2)),
        "sizes 3 and 4 meet on axis 0": lambda: ones(3) + ones(4),
        r"\[2, 3\] does not fit into \[3\]": lambda: ones(3).add_(ones(2, 3)),
        "axis of 3 cannot be expanded to 4": lambda: ones(3).expand(4),
        r"3 elements cannot take the shape \[2, 2\]": lambda: ones(3).view(2, 2),
        "not contiguous": lambda: ones(3, 2).t().view(6),
        "sizes 2 and 3 cannot be joined": lambda: torch.cat([ones(2, 3), ones(3, 4)], 1),
        "4 predictions and 5 labels": lambda: F.cross_entropy(ones(4, 3), ones(5).long()),
        "labels' shape": lambda: F.cross_entropy(ones(4, 3), ones(4, 1).long()),
        r"target is \[4\] and the prediction \[4, 1\]": lambda: nn.BCELoss()(ones(4, 1), ones(4)),
        r"target is \[3\]": lambda: nn.BCEWithLogitsLoss()(ones(3, 1), ones(3)),
        "batch of one": lambda: nn.BatchNorm1d(3)(ones(1, 3)),
        "BatchNorm built for 3 channels got 4": lambda: nn.BatchNorm1d(3)(ones(2, 4)),
        r"LayerNorm built for \[3\] got \[2, 4\]": lambda: nn.LayerNorm(3)(ones(2, 4)),
        "GroupNorm": lambda: nn.GroupNorm(1, 3)(ones(2, 4)),
        "RNN built for 3 features got 5": lambda: nn.LSTM(3, 4)(ones(2, 2, 5)),
        r"state of \(1, 2, 4\)": lambda: nn.GRU(3, 4)(ones(2, 2, 3), ones(1, 5, 4)),
        "attention built for 4": lambda: nn.MultiheadAttention(4, 2)(*[ones(2, 2, 3)] * 3),
        r"needs \[2, 4\] and got \[2, 5\]": lambda: ones(2, 3, 4).bmm(ones(2, 5, 3)),
        r"mask of \[4\]": lambda: ones(3)[ones(4).bool()],
        "one number": lambda: leaf().exp().backward(),
    },
    "exception/type": {
        "float64 meets float32 .*NumPy": lambda: nn.Linear(5, 3)(ones(2, 5).double()),
        "float32 meets bfloat16 .*autocast": lambda: ones(2, 2) @ ones(2, 2).bfloat16(),
        "float32 got an input of float64": lambda: nn.Conv1d(3, 4, 3)(ones(8, 3, 5).double()),
        "uint8": lambda: nn.Conv1d(3, 4, 3, bias=False)(ones(8, 3, 5).byte()),
        "input of float64": lambda: nn.LSTM(3, 4)(ones(2, 2, 3).double()),
        "float64 meets": lambda: F.binary_cross_entropy(ones(4), ones(4).double()),
        "normalization": lambda: nn.LayerNorm(3)(ones(2, 3).double()),
        "written into int64": lambda: nn.BCEWithLogitsLoss()(ones(4), ones(4).long()),
        "indices are float32": lambda: nn.Embedding(3, 3)(ones(2)),
        "float32": lambda: F.cross_entropy(ones(4, 3), ones(4)),
        "does not take int64": lambda: ones(2).long().mean(),
        "no kernel": lambda: ones(2).long().softmax(0),
    },
    "exception/device": {
        "two devices": lambda: ones(2) + ones(2, device="meta"),
        "tensor on meta": lambda: ones(2, device="meta").numpy(),
    },
    "exception/in-place": {
        r"shape \[2\] .*from 0 to 1": lambda: leaf().exp().add_(1).sum().backward(),
        "a parameter was written": lambda: leaf().add_(1),
    },
    "exception/freed-graph": {"detach": twice},
    "exception/no-graph": {"not connected": lambda: ones(1).backward()},
    "exception/inference-mode": {"used outside": lambda: leaf() * torch.inference_mode()(ones)(1)},
    "exception/deepcopy": {"attribute": lambda: copy.deepcopy(leaf() * 2)},
    "exception/collate": {
        r"shapes \[2\] and \[3\]": lambda: default_collate([ones(2), ones(3)]),
        "differ in size": lambda: default_collate([[1], [1, 2]]),
        "`NoneType`": lambda: default_collate([None]),
    },
    "exception/data-set": {
        "ValueError in a worker": lambda: list(
            DataLoader(["a"], None, num_workers=1, collate_fn=int)
        )
    },
    "exception/state-dict": {
        "prefix `module.`": lambda: load({f"module.{k}": v for k, v in STATE.items()}),
        "before you wrap": lambda: load(STATE, nn.DataParallel(nn.Sequential(nn.Linear(2, 3)))),
        "dict around": lambda: load({"model": STATE}),
        "only one of": lambda: load({}),
        r"\[4, 2\] in the model and \[3, 2\]": lambda: load(STATE, nn.Sequential(nn.Linear(2, 4))),
        "given a `str`": lambda: load("model.pt"),
        "by position": lambda: adam(1).load_state_dict(adam(2).state_dict()),
    },
    "crash/out-of-memory": {
        "4 PiB": lambda: torch.empty(2**50),
        "NumPy array of 8.00 PiB": lambda: np.empty(2**50),
    },
    "index/vocabulary": {"embedding": lambda: nn.Embedding(3, 3)(torch.tensor(3))},
    "index/label": {"label 3": lambda: F.cross_entropy(ones(1, 3), torch.tensor([3]))},
}
# What needs a GPU or a Trainer, as their source has it.
QUOTED = {
    "Expected all tensors to be on the same device, but found at least two devices, cuda:0 and "
    "cpu!": "exception/device: tensors on cuda:0 and cpu",
    "Input type (torch.FloatTensor) and weight type (torch.cuda.FloatTensor) should be the "
    "same": "exception/device",
    "Input type (torch.cuda.HalfTensor) and weight type (torch.cuda.FloatTensor) should be the "
    "same": "exception/type: a layer of float32 got an input of float16",
    "CUDA out of memory. Tried to allocate 20.00 MiB. GPU 0 has a total capacity of 7.79 GiB of "
    "which 3.19 MiB is free.": "crash/out-of-memory: the device had no room for 20.00 MiB",
    "The model did not return a loss from the inputs, only the following keys: logits.": (
        "exception/dropped-column"
    ),
    "The batch received was empty, your model won't be able to train on it.": (
        "exception/dropped-column"
    ),
}
PADDLE = {
    "paddle.nn.Linear(5, 3)(ones([2, 4]))": "built for 5 features got 4",
    "paddle.nn.Linear(5, 3)(ones([2, 5], 'float64'))": "float32 meets float64",
    "paddle.nn.Conv2D(3, 3, 3)(ones([2, 5, 5, 3]))": "channels come last",
    "ones([2, 3]) + ones([4, 5])": "[2, 3] and [4, 5] do not broadcast",
    "ones([2, 3]).reshape([4, 5])": "6 elements cannot take the shape [4, 5]",
    "paddle.concat([ones([2, 3]), ones([4, 5])])": "cannot be joined",
    "F.cross_entropy(ones([2, 3]), ones([3], 'int64'))": "labels' shape",
    "paddle.nn.Embedding(3, 3)(ones([2]))": "indices are float32",
    "F.softmax(ones([2], 'int64'))": "does not take int64",
    "paddle.empty([2**50])": "4 PiB",
    "(y := (x * x).sum()).backward(), y.backward()": "earlier backward",
    "(z := (y := x * 2) * y), y.add_(x), z.backward()": "overwritten",
}


def traceback_of(work):
    with pytest.raises(Exception) as caught:
        work()
    return "".join(traceback.format_exception(caught.value))


@pytest.mark.parametrize(("rule", "words"), [(r, w) for r, table in RAISED.items() for w in table])
def test_a_real_traceback_is_read_also_when_a_terminal_has_wrapped_it(rule, words):
    text = traceback_of(RAISED[rule][words])

    (found,) = meanings(text)

    assert found.rule == rule and re.search(words, " ".join(found))
    assert meanings(textwrap.fill(text, 60, break_long_words=False, break_on_hyphens=False)) == [
        found
    ]


@pytest.mark.parametrize("text", QUOTED)
def test_a_quoted_message_is_read(text):
    (found,) = meanings(text)

    assert f"{found.rule}: {found.title}".startswith(QUOTED[text])


def test_paddles_messages_are_read(tmp_path):
    program = f"""
        import paddle
        import paddle.nn.functional as F
        from paddle import ones
        x = paddle.to_tensor([1.0], stop_gradient=False)
        for code in {list(PADDLE)}:
            try:
                eval(code)
            except Exception as error:
                print(error, "=====")
        """

    texts = warm_plain(tmp_path, program).stdout.split("=====")[:-1]

    for text, words in zip(texts, PADDLE.values(), strict=True):
        assert [words in " ".join(found) for found in meanings(text)] == [True], text


def test_each_message_names_a_rule_and_each_rule_of_exceptions_has_one():
    named = {entry.rule for entry in (*tensors.ENTRIES, *training.ENTRIES, *training.IN_WORKER)}

    assert {rule for rule in RULES if rule.startswith("exception/")} <= named <= set(RULES)


@given(st.lists(st.integers(0, 10**20 - 1), min_size=4, max_size=4), LOG, LOG)
def test_any_sizes_are_read_back_from_any_log(sizes, before, after):
    message = "mat1 and mat2 shapes cannot be multiplied ({}x{} and {}x{})".format(*sizes)

    titles = [found.title for found in meanings(f"{before} {message}{after}")]

    assert f"a layer built for {sizes[2]} features got {sizes[1]}" in titles


def test_death_of_a_worker_is_explained_only_where_nothing_says_why():
    death = "RuntimeError: DataLoader worker (pid(s) 7, 8) exited unexpectedly"
    reason = "DataLoader worker (pid 7) is killed by signal: Killed."

    assert [found.rule for found in meanings(death)] == ["crash/signal"]
    assert [found.rule for found in meanings(f"{reason} {death}")] == ["crash/out-of-memory"]


def test_an_ordinary_log_means_nothing():
    assert meanings("epoch 3: loss 0.25, shape [4, 3], size mismatch 0, out of memory: no") == []


def test_the_command_says_what_it_means_and_what_to_run(tmp_path):
    log = traceback_of(twice) + next(text for text in QUOTED if "CUDA out" in text)

    run = firstfault(tmp_path, "explain", "-", input=log)

    said = " ".join(run.stdout.split())
    assert run.status == 0 and said.startswith("exception/freed-graph: backward reached")
    assert "3.19 MiB was free" in said and "`firstfault run train.py`" in said
    assert "cudaError" not in said
