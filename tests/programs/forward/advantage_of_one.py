"""The last minibatch has one sample, whose deviation is NaN."""

import torch
from torch import nn

torch.manual_seed(0)
model = nn.Linear(4, 2)
optimizer = torch.optim.Adam(model.parameters())
for states, returns in zip(torch.randn(33, 4).split(8), torch.randn(33).split(8)):
    advantage = (returns - returns.mean()) / (returns.std() + 1e-8)
    policy = torch.distributions.Categorical(logits=model(states))
    loss = -(policy.log_prob(policy.sample()) * advantage).mean()
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
