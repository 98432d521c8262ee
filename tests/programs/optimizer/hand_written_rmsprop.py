"""A hand-written update has no epsilon, and one gradient is 0."""

import torch

torch.manual_seed(0)
weight = torch.randn(3, requires_grad=True)
for step in range(9):
    x = torch.randn(8, 3) * torch.tensor([1.0, float(step != 4), 1.0])
    (gradient,) = torch.autograd.grad((x @ weight).square().mean(), [weight])
    weight.data -= 0.01 * gradient / gradient.abs()
