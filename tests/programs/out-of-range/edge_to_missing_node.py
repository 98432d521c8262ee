"""An edge points at a node that was filtered out."""

import torch
from torch import nn

torch.manual_seed(0)


class Convolution(nn.Linear):
    def forward(self, nodes, edges):
        messages = super().forward(nodes[edges[0]])
        return torch.zeros_like(nodes).scatter_add(
            0, edges[1, :, None].expand_as(messages), messages
        )


model = Convolution(3, 3)
optimizer = torch.optim.Adam(model.parameters(), lr=1e-2)
for step in range(9):
    edges = torch.tensor([[0, 1, 2], [1, 9 if step == 3 else 2, 0]])
    loss = model(torch.randn(6, 3), edges).mean()
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
print(loss.item())
