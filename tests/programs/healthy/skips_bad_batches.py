"""Online learning from a dirty feed. The loop catches IndexError, a NaN loss and NaN gradients itself,
and drops those batches, so nothing bad reaches the weights. An empty lookup is legal too."""

import collections
import hashlib

import torch
from torch import nn

torch.manual_seed(206)
SHOPS = 12
shops = nn.Embedding(SHOPS, 4)
net = nn.Sequential(nn.Linear(7, 24), nn.Tanh(), nn.Linear(24, 1))
parameters = [*shops.parameters(), *net.parameters()]
optimizer = torch.optim.Adam(parameters, lr=1e-2)


def feed(count):
    for number in range(count):
        shop, readings = torch.randint(0, SHOPS, (24,)), torch.randn(24, 3)
        sales = readings.sum(dim=1) + shop / SHOPS
        if number % 23 == 2:
            shop[5] = SHOPS + 3  # A shop that is not in the register yet.
        elif number % 29 == 1:
            sales[9] = torch.nan
        elif number % 31 == 4:
            readings[0, 1] = torch.inf  # Tanh hides it from the loss, but not from the gradient.
        yield shop, readings, sales


dropped = collections.Counter()
for number, (shop, readings, sales) in enumerate(feed(150)):
    optimizer.zero_grad()
    try:
        loss = nn.functional.smooth_l1_loss(
            net(torch.cat([shops(shop), readings], dim=1)).squeeze(1), sales
        )
    except IndexError as error:
        dropped[f"unknown shop ({error})"] += 1
        continue
    if not torch.isfinite(loss):
        print(f"batch {number} dropped: loss {loss.item()}")
        dropped["loss"] += 1
        continue
    flagship = shops(shop[shop == 0])  # Often has no rows.
    (loss + 1e-3 * flagship.square().sum()).backward()
    norm = nn.utils.clip_grad_norm_(parameters, 1.0)
    if not norm.isfinite():
        print(f"batch {number} dropped: gradient norm {norm:.2f}")
        dropped["gradient"] += 1
        continue
    optimizer.step()

print(f"last loss {loss.item():.4f}, dropped {sorted(dropped.items())}")
raw = b"".join(p.detach().numpy().tobytes() for p in parameters)
print(hashlib.sha256(raw).hexdigest())
