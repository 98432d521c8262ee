"""The prefix is removed."""

import torch
from torch import nn

torch.manual_seed(0)
saved = nn.DataParallel(nn.Sequential(nn.Linear(4, 8), nn.Linear(8, 2))).state_dict()
saved = {key.removeprefix("module."): value for key, value in saved.items()}
model = nn.Sequential(nn.Linear(4, 8), nn.Linear(8, 2))
model.load_state_dict(saved, strict=False)
print(model(torch.ones(4)))
