"""Adversarial training: attack passes run in eval mode, and the weight gradients they leave are cleared before the real pass."""

import hashlib

import torch
import torch.nn.functional as F
from torch import nn


def digest(*modules):
    raw = b"".join(p.detach().float().numpy().tobytes() for m in modules for p in m.parameters())
    return hashlib.sha256(raw).hexdigest()


def perturb(model, x, y):
    model.eval()
    delta = torch.empty_like(x).uniform_(-0.1, 0.1).requires_grad_()
    for _ in range(3):
        F.cross_entropy(model(x + delta), y).backward()
        delta.data = (delta + 0.05 * delta.grad.sign()).clamp(-0.1, 0.1).detach()
        delta.grad.zero_()
    return x + delta.detach()


torch.manual_seed(600)
model = nn.Sequential(
    nn.Conv2d(1, 6, 3),
    nn.BatchNorm2d(6),
    nn.ReLU(),
    nn.Flatten(),
    nn.Dropout(0.1),
    nn.Linear(96, 3),
)
optimizer = torch.optim.SGD(model.parameters(), 0.05, momentum=0.9)
patterns = torch.rand(3, 1, 6, 6)
for step in range(70):
    y = torch.randint(3, (24,))
    x = perturb(model, patterns[y] + 0.3 * torch.randn(24, 1, 6, 6), y)
    model.train()
    optimizer.zero_grad()
    loss = F.cross_entropy(model(x), y)
    loss.backward()
    optimizer.step()
print(f"loss {loss.item():.4f}")
print(digest(model))
