"""A text classifier whose answer changes with padding, and a network with one loud feature."""

import torch
from torch import nn
from torch.nn import functional as F

TOKENS = torch.tensor([[5, 17, 33, 8, 21]])


class Classifier(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.words, self.head = nn.Embedding(40, 16, padding_idx=0), nn.Linear(16, 4)

    def forward(self, tokens):
        return self.head(self.words(tokens).tanh().mean(1))


def alone():
    return Classifier().eval(), (TOKENS,)


def padded():
    return Classifier().eval(), (F.pad(TOKENS, (0, 3)),)


def loud():
    torch.manual_seed(0)
    model, x = nn.Sequential(nn.Linear(32, 32), nn.ReLU(), nn.Linear(32, 10)), torch.randn(16, 32)
    x[:, 7] *= 100
    model[0].weight.data[:, 7] /= 100
    return model.eval(), (x,)
