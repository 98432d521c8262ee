"""A model that is right in float32 and wrong in float16, and a port of it with one slip."""

import torch
from torch import nn


class RMSNorm(nn.Module):
    def forward(self, x):
        return x * torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + 1e-6)


class Net(nn.Module):
    def __init__(self, slope):
        super().__init__()
        torch.manual_seed(0)
        self.embed, self.norm, self.head = nn.Linear(8, 16), RMSNorm(), nn.Linear(16, 4)
        self.activation = nn.LeakyReLU(slope)

    def forward(self, x):
        return self.head(self.activation(self.norm(self.embed(x))))


def original():
    return Net(slope=0.2).eval(), (torch.randn(32, 8) * 500,)


def port():
    return Net(slope=0.01).eval(), (torch.randn(32, 8) * 500,)
