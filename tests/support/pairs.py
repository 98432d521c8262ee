"""Two versions of a program, and the diff between them, in warm interpreters."""

import os
import sys
from unittest import mock

from firstfault.diff import results, session
from firstfault.diff.sides import Side
from firstfault.diff.turns import Runner
from firstfault.watched import sites
from support.harness import environment, place, warm_python_for

MARK = "# <<"

PROGRAM = """
import random

import numpy as np
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, Dataset

torch.manual_seed(0)  # seed
np.random.seed(0)  # numpy_seed
random.seed(0)  # python_seed
WIDTH = 16  # width


class Readings(Dataset):
    def __init__(self, count):
        raw = np.random.randint(0, 256, (count, 8))
        self.labels = (raw[:, 0] > 127).astype(np.int64) + (raw[:, 1] > 127)
        self.rows = (raw / 255.0).astype(np.float32)  # scale
        self.noisy = False

    def __len__(self):
        return len(self.rows)

    def __getitem__(self, index):
        row = self.rows[index]
        pass  # augment
        return torch.from_numpy(row), self.labels[index]  # sample


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.first = nn.Linear(8, WIDTH)  # first
        self.norm = nn.LayerNorm(WIDTH)  # norm
        self.drop = nn.Dropout(0.1)  # dropout
        self.inner = nn.Linear(WIDTH, WIDTH)
        self.head = nn.Linear(WIDTH, 3)  # head

    def forward(self, x):
        h = self.norm(self.first(x))  # stem
        h = h + F.gelu(self.inner(h))  # block
        return self.head(self.drop(h))  # out


data = Readings(48)  # data
loader = DataLoader(data, batch_size=8, shuffle=True)  # loader
model = Net()
pass  # prepare
optimizer = torch.optim.AdamW(model.parameters(), lr=1e-2, weight_decay=0.0)  # optimizer
scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 2, gamma=0.5)  # scheduler
step = 0
for epoch in range(3):
    model.train()  # train
    pass  # begin
    for x, y in loader:
        pass  # batch
        loss = F.cross_entropy(model(x), y)  # loss
        optimizer.zero_grad()  # zero
        loss.backward()  # backward
        nn.utils.clip_grad_norm_(model.parameters(), 100.0)  # clip
        optimizer.step()  # update
        step += 1
        pass  # after
    scheduler.step()  # schedule
    model.eval()
    pass  # end
print(loss.item())
"""


def diff(folder, before, after, most=sys.maxsize):
    """The report, as JSON."""
    sides = []
    for name, text in (("before", before), ("after", after)):
        place(folder / name, text)
        sides.append(Side(name, [str(warm_python_for(text)), f"{name}/train.py"], str(folder)))
    for name in ("scratch", "out"):
        (folder / name).mkdir()
    sites.configure(str(folder))
    with mock.patch.dict(os.environ, environment(PYTHONHASHSEED="0")):
        runner = Runner(sides, folder / "scratch", folder / "out", lambda text: None)
        return results.report_of(session.diff(runner, most), {}).to_json()


def marked(program):
    return {number for number, line in enumerate(program.split("\n"), 1) if MARK in line}


def lines_shown(finding):
    places = [finding["location"], *finding["related"][:2]]
    return [place["line"] for place in places if place and place["file"] == "after/train.py"]
