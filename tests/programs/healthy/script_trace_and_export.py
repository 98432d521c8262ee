"""TorchScript, torch.fx, torch.export and a compiled function capture a model; each graph must hold only it."""

import hashlib

import torch
from torch import nn

torch.manual_seed(204)


class Ranker(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed = nn.Embedding(25, 12)
        self.mix = nn.Sequential(nn.Linear(12, 24), nn.GELU(), nn.Dropout(0.1), nn.Linear(24, 5))

    def forward(self, ids, slot):
        scores = self.mix(self.embed(ids).mean(dim=1))
        return scores.gather(1, slot).squeeze(1)


def batch(count):
    ids, slot = torch.randint(0, 25, (count, 6)), torch.randint(0, 5, (count, 1))
    return ids, slot, (ids % 5 == slot).float().mean(dim=1)


model = Ranker()
scripted = torch.jit.script(model)  # Shares its parameters with the model.
optimizer = torch.optim.Adam(scripted.parameters(), lr=1e-2)
for step in range(61):
    ids, slot, target = batch(32)
    loss = nn.functional.mse_loss(scripted(ids, slot), target)
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    if step % 20 == 0:
        print(f"step {step} loss {loss.item():.5f}")

model.eval()
example = batch(4)[:2]
traced = torch.jit.trace(model, example)
traced.save("ranker.pt")
symbolic = torch.fx.symbolic_trace(model)
rows = torch.export.Dim("rows")
exported = torch.export.export(model, example, dynamic_shapes=({0: rows}, {0: rows}), strict=True)
print(
    "traced:",
    [node.kind() for node in traced.inlined_graph.nodes() if node.kind().startswith("aten")],
)
print("fx:", [node.name for node in symbolic.graph.nodes])
print("exported:", [node.name for node in exported.graph.nodes])

compiled = torch.compile(
    lambda ids, slot: model(ids, slot).clamp(0, 1), backend="eager", fullgraph=True
)

ids, slot, _ = batch(50)
with torch.no_grad():
    outputs = [
        run(ids, slot)
        for run in (model, torch.jit.load("ranker.pt"), symbolic, exported.module(), compiled)
    ]
print(hashlib.sha256(torch.stack(outputs).numpy().tobytes()).hexdigest())
