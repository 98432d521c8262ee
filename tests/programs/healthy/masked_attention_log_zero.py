"""Minus infinity in attention scores and in log(0) of a prior, never reaching the loss."""

import hashlib

import torch
from torch import nn

torch.manual_seed(104)
VOCAB, LENGTH, WIDTH = 16, 10, 24
hop = (torch.arange(VOCAB)[None, :] - torch.arange(VOCAB)[:, None]) % VOCAB
allowed = ((hop >= 1) & (hop <= 6)).float()


class CausalModel(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed = nn.Embedding(VOCAB, WIDTH)
        self.qkv = nn.Linear(WIDTH, 3 * WIDTH, bias=False)
        self.out = nn.Linear(WIDTH, VOCAB)

    def forward(self, ids):
        x = self.embed(ids)
        q, k, v = self.qkv(x).chunk(3, dim=-1)
        future = torch.full((LENGTH, LENGTH), float("-inf")).triu(1)
        attention = (q @ k.transpose(1, 2) / WIDTH**0.5 + future).softmax(dim=-1)
        return (self.out(x + attention @ v) + allowed[ids].log()).log_softmax(dim=-1)


model = CausalModel()
optimizer = torch.optim.Adam(model.parameters(), lr=1e-2)

for step in range(121):
    moves = torch.cat([torch.randint(0, VOCAB, (32, 1)), torch.randint(1, 3, (32, LENGTH))], dim=1)
    text = moves.cumsum(dim=1) % VOCAB
    ids, following = text[:, :-1], text[:, 1:]
    log_probs = model(ids)
    entropy = -(log_probs.exp() * log_probs.masked_fill(allowed[ids] == 0, 0.0)).sum(dim=-1).mean()
    loss = nn.functional.nll_loss(log_probs.flatten(0, 1), following.flatten()) - 0.01 * entropy
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    if step % 30 == 0:
        print(f"step {step} loss {loss.item():.4f}")

raw = b"".join(p.detach().numpy().tobytes() for p in model.parameters())
print(hashlib.sha256(raw).hexdigest())
