"""A worker gets SIGKILL."""

import os
import signal

import torch
from torch.utils.data import DataLoader, Dataset

torch.manual_seed(0)


class Fatal(Dataset):
    def __len__(self):
        return 64

    def __getitem__(self, index):
        if index == 50:
            os.kill(os.getpid(), signal.SIGKILL)
        return torch.ones(4)


for batch in DataLoader(Fatal(), batch_size=4, num_workers=1):
    batch.sum()
