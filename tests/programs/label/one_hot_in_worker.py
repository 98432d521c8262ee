"""A data set one-hot encodes a label that is too large, in a worker."""

import torch
import torch.nn.functional as F
from torch.utils.data import DataLoader, Dataset

torch.manual_seed(0)


class Encoded(Dataset):
    def __len__(self):
        return 20

    def __getitem__(self, index):
        return F.one_hot(torch.tensor(7 if index == 13 else 1), 3)


dataset = Encoded()
for batch in DataLoader(dataset, batch_size=4, num_workers=1):
    print(batch.sum())
