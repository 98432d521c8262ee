"""Float16 gradients overflow early and again as the scale grows; the scaler skips those steps."""

import hashlib

import torch
from torch import nn

torch.manual_seed(105)
rule = torch.randn(12, 4)
model = nn.Sequential(nn.Linear(12, 32), nn.ReLU(), nn.Linear(32, 4))
optimizer = torch.optim.Adam(model.parameters(), lr=1e-2)
scaler = torch.amp.GradScaler("cpu", init_scale=2.0**22, growth_interval=15)

skipped = []
for step in range(161):
    x = torch.randn(32, 12)
    with torch.autocast("cpu", dtype=torch.float16):
        loss = nn.functional.cross_entropy(model(x), (x @ rule).argmax(dim=1))
    optimizer.zero_grad()
    scaler.scale(loss).backward()
    scaler.unscale_(optimizer)
    nn.utils.clip_grad_norm_(model.parameters(), 1.0)
    scale = scaler.get_scale()
    scaler.step(optimizer)
    scaler.update()
    if scaler.get_scale() < scale:
        skipped.append(step)
    if step % 40 == 0:
        print(f"step {step} loss {loss.item():.4f}")

print(f"skipped steps {skipped}")
raw = b"".join(p.detach().numpy().tobytes() for p in model.parameters())
print(hashlib.sha256(raw).hexdigest())
