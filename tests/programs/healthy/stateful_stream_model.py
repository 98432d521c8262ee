"""Truncated backpropagation with a forward that must run exactly once per batch: it carries state,
counts tokens, and draws from Python's, NumPy's and a private generator. The optimizer is a subclass."""

import hashlib
import random

import numpy as np
import torch
from torch import nn

torch.manual_seed(208)
random.seed(208)
np.random.seed(208)


class Stream(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.rnn, self.out = nn.Embedding(12, 16), nn.LSTM(16, 32), nn.Linear(32, 12)
        self.refine = nn.Linear(32, 32)
        self.state, self.tokens, self.noise = None, 0, torch.Generator().manual_seed(1)

    def forward(self, ids):
        self.tokens += ids.numel()
        x = self.embed(ids) * np.random.uniform(0.9, 1.1)
        y, state = self.rnn(x + 0.05 * torch.randn(x.shape, generator=self.noise), self.state)
        self.state = tuple(part.detach() for part in state)
        if random.random() < 0.6:  # Stochastic depth: on other steps this layer has no gradient.
            y = y + torch.tanh(self.refine(y))
        return self.out(y)


class CenteredAdam(torch.optim.Adam):
    def step(self):
        for group in self.param_groups:
            for p in group["params"]:
                if p.grad is not None and p.dim() > 1:
                    p.grad -= p.grad.mean(dim=1, keepdim=True)
        super().step()


text = (torch.arange(601)[:, None] // 2 + torch.randint(0, 12, (8,))) % 12
for kind in (torch.optim.Adam, CenteredAdam):
    model = Stream()
    optimizer = kind(model.parameters(), lr=1e-2)
    for start in range(0, 600, 15):
        logits = model(text[start : start + 15])
        loss = nn.functional.cross_entropy(
            logits.flatten(0, 1), text[start + 1 : start + 16].flatten()
        )
        optimizer.zero_grad()
        loss.backward()
        nn.utils.clip_grad_norm_(model.parameters(), 0.25)
        optimizer.step()
    print(f"{kind.__name__}: {model.tokens} tokens, loss {loss.item():.4f}")

raw = b"".join(p.detach().numpy().tobytes() for p in model.parameters())
print(hashlib.sha256(raw).hexdigest())
