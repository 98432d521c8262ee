"""Seeds that give every epoch and worker numbers of its own."""

import numpy as np
import torch
from torch import nn
from torch.utils.data import DataLoader, Dataset

torch.manual_seed(0)


class Noisy(Dataset):
    def __init__(self, draw):
        self.rng, self.draw = np.random.default_rng(0), draw

    def __len__(self):
        return 64

    def __getitem__(self, index):
        return torch.tensor(self.draw(self, index), dtype=torch.float32)


def fit(loader, each_epoch=lambda epoch: None):
    model = nn.Sequential(nn.Linear(4, 4), nn.Dropout(0.1))
    optimizer = torch.optim.Adam(model.parameters())
    for epoch in range(3):
        each_epoch(epoch)
        for x in loader:
            optimizer.zero_grad()
            model(x).square().mean().backward()
            optimizer.step()


def by_sample(self, index):
    np.random.seed(index)
    return np.random.rand(4)


def validate(epoch):
    with torch.random.fork_rng():
        torch.manual_seed(1)
        print(sum(DataLoader(Noisy(lambda self, index: self.rng.normal(size=4)), num_workers=2)))


fixed = torch.randn(64, 4)
fit(DataLoader(Noisy(lambda self, index: np.random.rand(4)), batch_size=8, num_workers=2))
fit(DataLoader(Noisy(by_sample), batch_size=8, num_workers=2))
fit(DataLoader(fixed, batch_size=8, shuffle=True), torch.manual_seed)
fit(DataLoader(fixed, batch_size=8), validate)
for repetition in range(2):
    torch.manual_seed(3)
    fit(DataLoader(fixed, batch_size=8, shuffle=True))
