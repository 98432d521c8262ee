"""Compiled functions, a compiled update, and the count of graphs that they make."""

import torch
from torch import nn

torch.manual_seed(0)
model = nn.Sequential(nn.Linear(4, 8), nn.Dropout(0.1), nn.Linear(8, 1))
optimizer = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)
graphs = []


def counting(graph, inputs):
    graphs.append(len(graph.graph.nodes))
    return graph.forward


@torch.compile(backend=counting, fullgraph=True)
def loss_of(x):
    return model(x).square().mean()


@torch.compile(backend="eager")
def whole_step(x):
    optimizer.zero_grad()
    loss = model(x).abs().mean()
    loss.backward()
    nn.utils.clip_grad_norm_(model.parameters(), 1.0)
    optimizer.step()
    return loss


for step in range(4):
    optimizer.zero_grad()
    loss_of(torch.randn(8, 4)).backward()
    optimizer.step()
print(graphs)
for step in range(4):
    print(whole_step(torch.randn(8, 4)).item())
