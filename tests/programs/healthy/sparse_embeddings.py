"""Sparse gradients with their own optimizer; most table rows, and the padding row, never change."""

import hashlib

import torch
from torch import nn

torch.manual_seed(113)
TABLE, SEEN = 5000, 120
polarity = torch.randn(TABLE)
polarity[0] = 0.0


class BagModel(nn.Module):
    def __init__(self):
        super().__init__()
        self.table = nn.Embedding(TABLE, 8, padding_idx=0, sparse=True)
        self.head = nn.Linear(8, 1)

    def forward(self, ids):
        return self.head(self.table(ids).sum(dim=1)).squeeze(1)


model = BagModel()
sparse_opt = torch.optim.SparseAdam(model.table.parameters(), lr=5e-2)
dense_opt = torch.optim.Adam(model.head.parameters(), lr=1e-2)

for step in range(201):
    ids = torch.randint(1, SEEN, (64, 6)) * (torch.rand(64, 6) > 0.2)
    positive = (polarity[ids].sum(dim=1) > 0).float()
    loss = nn.functional.binary_cross_entropy_with_logits(model(ids), positive)
    model.zero_grad()
    loss.backward()
    nn.utils.clip_grad_norm_(model.head.parameters(), 1.0)
    sparse_opt.step()
    dense_opt.step()
    if step % 50 == 0:
        print(f"step {step} loss {loss.item():.4f}")

raw = b"".join(p.detach().numpy().tobytes() for p in model.parameters())
print(hashlib.sha256(raw).hexdigest())
