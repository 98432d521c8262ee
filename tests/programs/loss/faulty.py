"""The loss is rebuilt from Python numbers."""

import torch
from torch import nn

torch.manual_seed(0)
model = nn.Linear(4, 3)
optimizer = torch.optim.Adam(model.parameters())
for step in range(9):
    policy = torch.distributions.Categorical(logits=model(torch.randn(12, 4)))
    terms = list(-policy.log_prob(policy.sample()))
    loss = torch.tensor([term.item() for term in terms], requires_grad=True)  # expect: `item`
    optimizer.zero_grad()
    loss.mean().backward()
    optimizer.step()
