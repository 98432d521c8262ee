"""Each worker seeds it afresh."""

import numpy as np
import torch
from torch import nn
from torch.utils.data import DataLoader, Dataset, get_worker_info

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


def reseed(worker):
    get_worker_info().dataset.rng = np.random.default_rng(get_worker_info().seed)


dataset = Noisy(lambda self, index: self.rng.normal(size=4))
fit(DataLoader(dataset, batch_size=8, num_workers=2, worker_init_fn=reseed))
