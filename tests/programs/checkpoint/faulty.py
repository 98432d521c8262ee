"""The keys were saved from a wrapper, and `strict=False` hides it."""

import torch
from torch import nn

torch.manual_seed(0)
saved = nn.DataParallel(nn.Sequential(nn.Linear(4, 8), nn.Linear(8, 2))).state_dict()
model = nn.Sequential(nn.Linear(4, 8), nn.Linear(8, 2))
model.load_state_dict(saved, strict=False)  # expect: `module.0.weight`
print(model(torch.ones(4)))
