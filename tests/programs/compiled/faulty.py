"""A compiler backend expands softplus into a formula that overflows."""

import torch
from torch import nn


def expand_softplus(graph, example_inputs):
    for node in graph.graph.nodes:
        if node.target is nn.functional.softplus:
            node.target, node.args = softplus, node.args[:1]
    graph.recompile()
    return graph


def softplus(x):
    return (1 + x.exp()).log()


torch.manual_seed(0)
net = nn.Sequential(nn.Linear(4, 16), nn.Softplus(), nn.Dropout(0.1), nn.Linear(16, 1))
model = torch.compile(net, backend=expand_softplus)
optimizer = torch.optim.Adam(net.parameters(), lr=0.01)
for step in range(6):
    x = torch.randn(8, 4) * (1000 if step == 3 else 1)
    optimizer.zero_grad()
    model(x).square().mean().backward()
    optimizer.step()
