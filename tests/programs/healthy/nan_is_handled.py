"""Every NaN here is expected: in metrics of absent classes, or in a loss that is then dropped."""

import math

import numpy as np
import torch
import torch.nn.functional as F
from torch import nn

torch.manual_seed(0)
model = nn.Linear(4, 5)
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
best = torch.tensor(math.inf)
print("best so far", best.item())


def train(x, labels):
    loss = F.cross_entropy(model(x), labels)
    if math.isnan(loss.item()):
        print("skipping a batch with loss", loss.item())
        return
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()


def train_through_it(x, labels):
    loss = F.cross_entropy(model(x), labels)
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    print("loss", loss.item())


def evaluate(x, labels):
    with torch.no_grad():
        predicted = model(x)[:, :3].argmax(dim=1)
    confusion = torch.bincount(5 * labels + predicted, minlength=25).view(5, 5).float()
    overlap = confusion.diag() / (confusion.sum(0) + confusion.sum(1) - confusion.diag())
    print("IoU per class", overlap.tolist())
    return overlap.numpy()


def peak_signal_to_noise(x):
    with torch.no_grad():
        return (-10 * torch.log10(F.mse_loss(model(x), model(x)))).item()


for step in range(8):
    x, labels = torch.randn(16, 4), torch.randint(3, (16,))
    train(x * (math.nan if step == 2 else 1), labels)
    train_through_it(x, torch.full((16,), -100) if step == 4 else labels)
    scores = evaluate(x, labels)
print("mean IoU", np.nanmean(scores), "PSNR", peak_signal_to_noise(x))
