"""Seeded data and a small model, for the programs that need no special ones."""

import numpy as np
import paddle
from paddle import nn

paddle.seed(0)
rng = np.random.default_rng(0)
CENTRES = rng.normal(size=(4, 8))


def batch(size=16):
    labels = rng.integers(0, 4, size)
    features = CENTRES[labels] + rng.normal(size=(size, 8))
    return paddle.to_tensor(features, "float32"), paddle.to_tensor(labels)


class Net(nn.Layer):
    def __init__(self, outputs=4):
        super().__init__()
        self.body = nn.Linear(8, 16)
        self.drop = nn.Dropout(0.1)
        self.head = nn.Linear(16, outputs)

    def forward(self, x):
        return self.head(self.drop(nn.functional.relu(self.body(x))))


class Points(paddle.io.Dataset):
    def __init__(self, size=64):
        self.features, self.labels = (tensor.numpy() for tensor in batch(size))

    def __len__(self):
        return len(self.labels)

    def __getitem__(self, index):
        return self.features[index], self.labels[index]


def cross_entropy(model):
    x, y = batch()
    return nn.functional.cross_entropy(model(x), y)


def train(model, optimizer, steps=12, loss_of=cross_entropy):
    for _ in range(steps):
        loss = loss_of(model)
        loss.backward()
        optimizer.step()
        optimizer.clear_grad()
    print(f"loss {float(loss):.4f}")
