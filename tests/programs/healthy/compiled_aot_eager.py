"""A whole-graph torch.compile model whose optimizer was built on the uncompiled module."""

import hashlib

import torch
from torch import nn

torch.manual_seed(115)


class Residual(nn.Module):
    def __init__(self):
        super().__init__()
        self.stem = nn.Linear(10, 24)
        self.block = nn.Sequential(nn.LayerNorm(24), nn.Linear(24, 24), nn.GELU(), nn.Dropout(0.1))
        self.head = nn.Linear(24, 4)

    def forward(self, x):
        x = self.stem(x)
        return self.head(x + self.block(x))


rule = torch.randn(10, 4)
model = Residual()
optimizer = torch.optim.AdamW(model.parameters(), lr=1e-2)
compiled = torch.compile(model, backend="aot_eager", fullgraph=True)

for step in range(121):
    x = torch.randn(48, 10)
    loss = nn.functional.cross_entropy(compiled(x), (x @ rule).argmax(dim=1))
    optimizer.zero_grad()
    loss.backward()
    nn.utils.clip_grad_norm_(compiled.parameters(), 1.0)
    optimizer.step()
    if step % 30 == 0:
        print(f"step {step} loss {loss.item():.4f}")

raw = b"".join(p.detach().numpy().tobytes() for p in model.parameters())
print(hashlib.sha256(raw).hexdigest())
