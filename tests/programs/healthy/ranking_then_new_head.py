"""Pairwise broadcasting is meant, the pooler is never used, and the checkpoint is meant to lack the new head.

The second model is built on the meta device and takes its weights by assignment; it is then pickled whole.
"""

import hashlib

import torch
from torch import nn

torch.manual_seed(209)


class Net(nn.Module):
    def __init__(self, **heads):
        super().__init__()
        self.embed = nn.Embedding(6 * 8, 4)  # Six fields of eight values.
        self.body = nn.Sequential(nn.Flatten(), nn.Linear(24, 16), nn.ReLU())
        self.pooler = nn.Linear(16, 16)
        self.heads = nn.ModuleDict({name: nn.Linear(16, width) for name, width in heads.items()})

    def forward(self, x, head):
        return self.heads[head](self.body(self.embed(x + 8 * torch.arange(6))))


def fit(model, head, criterion):
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-2)
    for _ in range(50):
        kind = torch.randint(0, 5, (32,))
        loss = criterion(model(kind[:, None] + torch.randint(0, 4, (32, 6)), head), kind)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
    print(f"{head} loss {loss.item():.4f}")


def ranking_loss(score, kind):
    ahead = kind[:, None] > kind  # (32, 1) against (32,): every pair.
    return nn.functional.softplus(score.squeeze(1) - score)[ahead].mean()


first = Net(rank=1)
fit(first, "rank", ranking_loss)
torch.save(first.state_dict(), "pretrained.pt")

with torch.device("meta"):
    second = Net(classes=5)
    print("dry run:", second(torch.zeros(1, 6, dtype=torch.long), "classes").shape)
print(second.load_state_dict(torch.load("pretrained.pt", mmap=True), strict=False, assign=True))
second.heads.to_empty(device="cpu")["classes"].reset_parameters()
fit(second, "classes", nn.functional.cross_entropy)

torch.save(second, "whole.pt")
restored = torch.load("whole.pt", weights_only=False)
print("attributes", len(vars(restored)), [vars(p) for p in restored.heads.parameters()])
raw = b"".join(p.detach().numpy().tobytes() for p in restored.parameters())
print(hashlib.sha256(raw).hexdigest())
