"""A worker reads a null pointer."""

import ctypes

import torch
from torch import nn
from torch.utils.data import DataLoader, Dataset

torch.manual_seed(0)


class Decoded(Dataset):
    def __len__(self):
        return 64

    def __getitem__(self, index):
        if index == 50:
            ctypes.string_at(8)
        return torch.ones(4)


model = nn.Linear(4, 1)
optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
for batch in DataLoader(Decoded(), batch_size=4, num_workers=1):
    optimizer.zero_grad()
    model(batch).mean().backward()
    optimizer.step()
