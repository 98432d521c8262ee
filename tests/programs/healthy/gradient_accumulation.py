"""Four micro-batches per update, with a shorter last window in every epoch."""

import hashlib

import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

torch.manual_seed(100)
WINDOW = 4
inputs = torch.randn(480, 12)
labels = (inputs @ torch.randn(12, 3)).argmax(dim=1)
loader = DataLoader(TensorDataset(inputs, labels), batch_size=16, shuffle=True)
model = nn.Sequential(nn.Linear(12, 32), nn.ReLU(), nn.Linear(32, 3))
optimizer = torch.optim.AdamW(model.parameters(), lr=1e-2)

for epoch in range(6):
    running = 0.0
    for index, (x, y) in enumerate(loader):
        window = min(WINDOW, len(loader) - index // WINDOW * WINDOW)
        loss = nn.functional.cross_entropy(model(x), y)
        (loss / window).backward()
        running += loss.item()
        if (index + 1) % WINDOW == 0 or index + 1 == len(loader):
            nn.utils.clip_grad_norm_(model.parameters(), 0.4)
            optimizer.step()
            optimizer.zero_grad(set_to_none=False)
    print(f"epoch {epoch} loss {running / len(loader):.4f}")

raw = b"".join(p.detach().numpy().tobytes() for p in model.parameters())
print(hashlib.sha256(raw).hexdigest())
