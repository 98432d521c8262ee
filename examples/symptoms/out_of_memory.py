"""A model that compares each of a million points with every other."""

import resource

import torch
from torch import nn

resource.setrlimit(resource.RLIMIT_AS, (2**40, 2**40))  # Fail at once, however the OS is set up.
model = nn.Linear(4, 4)
points = model(torch.randn(1_000_000, 4))
similarity = points @ points.T
