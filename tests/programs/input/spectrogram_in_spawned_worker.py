"""A silent clip has a log-spectrum of -inf."""

import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, Dataset, random_split

torch.manual_seed(0)


class Clips(Dataset):
    def __len__(self):
        return 64

    def __getitem__(self, index):
        wave = torch.randn(32) * (index != 41)
        return torch.fft.rfft(wave).abs().log(), index % 2


if __name__ == "__main__":
    training, _ = random_split(Clips(), [64, 0])
    model = nn.Linear(17, 2)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    for x, y in DataLoader(
        training, batch_size=8, shuffle=True, num_workers=1, multiprocessing_context="spawn"
    ):
        loss = F.cross_entropy(model(x), y)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
