"""Full-batch L-BFGS: every step calls the closure, and so backward, many times on the same data."""

import hashlib

import torch
from torch import nn

torch.manual_seed(109)
x = torch.linspace(-3, 3, 128).unsqueeze(1)
y = torch.sin(2 * x) + 0.05 * torch.randn_like(x)
model = nn.Sequential(nn.Linear(1, 16), nn.Tanh(), nn.Linear(16, 1))
optimizer = torch.optim.LBFGS(
    model.parameters(), max_iter=15, history_size=10, line_search_fn="strong_wolfe"
)
evaluations = 0


def closure():
    global evaluations
    evaluations += 1
    optimizer.zero_grad()
    loss = nn.functional.mse_loss(model(x), y)
    loss.backward()
    return loss


for step in range(12):
    loss = optimizer.step(closure)
    if step % 3 == 0 or step == 11:
        print(f"step {step} loss {loss.item():.5f} evaluations {evaluations}")

raw = b"".join(p.detach().numpy().tobytes() for p in model.parameters())
print(hashlib.sha256(raw).hexdigest())
