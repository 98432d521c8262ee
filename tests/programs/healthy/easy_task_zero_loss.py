"""Next-token prediction on counting sequences: the past fixes the answer, so perplexity reaches 1."""

import hashlib
import math

import torch
from torch import nn

torch.manual_seed(110)
VOCAB, LENGTH = 20, 8


class Counter(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed = nn.Embedding(VOCAB, 16)
        self.rnn = nn.GRU(16, 32, batch_first=True)
        self.out = nn.Linear(32, VOCAB)

    def forward(self, ids):
        return self.out(self.rnn(self.embed(ids))[0])


def batch_loss(count):
    text = (torch.randint(0, VOCAB, (count, 1)) + 3 * torch.arange(LENGTH + 1)) % VOCAB
    return nn.functional.cross_entropy(model(text[:, :-1]).flatten(0, 1), text[:, 1:].flatten())


model = Counter()
optimizer = torch.optim.Adam(model.parameters(), lr=3e-2)

for step in range(151):
    loss = batch_loss(24)
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    if step % 30 == 0:
        print(f"step {step} loss {loss.item():.5f}")

model.eval()
with torch.no_grad():
    print(f"evaluation perplexity {math.exp(batch_loss(200).item()):.4f}")
raw = b"".join(p.detach().numpy().tobytes() for p in model.parameters())
print(hashlib.sha256(raw).hexdigest())
