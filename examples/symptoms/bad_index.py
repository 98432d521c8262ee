"""A classifier with five outputs, trained on ratings that run from 1 to 5."""

import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

torch.manual_seed(0)
reviews = TensorDataset(torch.randn(200, 4), torch.randint(1, 6, (200,)))
model = nn.Linear(4, 5)
optimizer = torch.optim.Adam(model.parameters(), lr=1e-2)
for features, stars in DataLoader(reviews, batch_size=32):
    loss = F.cross_entropy(model(features), stars)
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
print(f"loss {loss.item():.3f}")
