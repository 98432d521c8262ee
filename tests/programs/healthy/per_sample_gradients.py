"""Private SGD with torch.func: vmap over grad, clipping per sample, and .grad assigned by hand.

There is no backward call, and the tensors inside the transforms have no storage to read.
"""

import hashlib

import torch
from torch import nn
from torch.func import functional_call, grad_and_value, vmap

torch.manual_seed(203)
CLIP, NOISE, BATCH = 1.0, 0.3, 32
model = nn.Sequential(
    nn.Embedding(20, 8),
    nn.Flatten(),
    nn.Linear(32, 32),
    nn.ReLU(),
    nn.Dropout(0.1),
    nn.Linear(32, 2),
)
optimizer = torch.optim.SGD(model.parameters(), lr=0.5, momentum=0.5)
records = torch.randint(0, 20, (512, 4))
outcomes = (records[:, 0] > 9).long()


def sample_loss(weights, record, outcome):
    logits = functional_call(model, weights, (record[None],))
    return nn.functional.cross_entropy(logits, outcome[None])


per_sample = vmap(grad_and_value(sample_loss), in_dims=(None, 0, 0), randomness="different")

for step in range(81):
    chosen = torch.randperm(len(records))[:BATCH]
    weights = {name: p.detach() for name, p in model.named_parameters()}
    gradients, losses = per_sample(weights, records[chosen], outcomes[chosen])
    norms = torch.cat([g.flatten(1) for g in gradients.values()], dim=1).norm(dim=1)
    scale = (CLIP / norms).clamp(
        max=1.0
    )  # A zero norm gives infinity, which the clamp turns into 1.
    for name, p in model.named_parameters():
        total = torch.einsum("b,b...->...", scale, gradients[name])
        p.grad = (total + NOISE * CLIP * torch.randn_like(p)) / BATCH
    optimizer.step()
    if step % 20 == 0:
        print(f"step {step} loss {losses.mean():.4f} clipped {(scale < 1).sum()}")

raw = b"".join(p.detach().numpy().tobytes() for p in model.parameters())
print(hashlib.sha256(raw).hexdigest())
