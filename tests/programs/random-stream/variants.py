"""More streams that come again."""

import numpy as np
import torch
from torch import nn
from torch.utils.data import DataLoader, Dataset, DistributedSampler, IterableDataset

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


class Stream(IterableDataset):
    def __iter__(self):
        return iter(torch.arange(128.0).view(32, 4))


def by_worker(worker):
    np.random.seed(worker)


noisy, fixed = Noisy(lambda self, index: np.random.rand(4)), torch.randn(64, 4)
fit(
    DataLoader(noisy, batch_size=8, num_workers=2, worker_init_fn=by_worker)
)  # expect: in every epoch
fit(DataLoader(Stream(), batch_size=4, num_workers=2))  # expect: same samples
fit(DataLoader(fixed, batch_size=8, sampler=DistributedSampler(fixed, 1, 0)))  # expect: set_epoch
fit(fixed.split(8), lambda epoch: torch.manual_seed(7))  # expect: same states


def seeded_alike(self, index):
    np.random.seed(0)
    return np.random.rand(4)


fit(DataLoader(Noisy(seeded_alike), batch_size=8, num_workers=2))  # expect: 2 workers
