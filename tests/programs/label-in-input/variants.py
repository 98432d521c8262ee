"""More labels that can be read from the input."""

import torch
import torch.nn.functional as F
from torch import nn

torch.manual_seed(0)


class Text(nn.Module):
    def __init__(self, both_ways=False):
        super().__init__()
        self.embed = nn.Embedding(12, 16)
        self.rnn = nn.GRU(16, 16, batch_first=True, bidirectional=both_ways)
        self.head = nn.Linear(32 if both_ways else 16, 12)

    def forward(self, tokens):
        return self.head(self.rnn(self.embed(tokens))[0])


def train(model, loss_of, steps=4):
    optimizer = torch.optim.Adam(model.parameters(), lr=0.03)
    for step in range(steps):
        optimizer.zero_grad()
        loss_of(model, torch.randint(1, 12, (24, 9)), torch.randn(32, 6)).backward()
        optimizer.step()


def score(logits, labels):
    return F.cross_entropy(logits.flatten(0, 1), labels.flatten())


def not_shifted(model, text, table):
    return score(model(text), text)  # expect: not shifted


def both_ways(model, text, table):
    return F.cross_entropy(model(text[:, :-1]).mT, text[:, 1:])  # expect: became the new token


def selected_but_not_masked(model, text, table):
    chosen = torch.rand(text.shape) < 0.2
    return F.cross_entropy(model(text)[chosen], text[chosen])  # expect: not masked


def weighted_but_not_masked(model, text, table):
    likelihoods = model(text).log_softmax(dim=2).gather(2, text[..., None])  # expect: not masked
    return -(likelihoods.squeeze(2) * (torch.rand(text.shape) < 0.2)).mean()


def target_among_the_features(model, text, table):
    price = 100 + 20 * table[:, 2]
    features = table + 0
    return (model(features).squeeze(1) - price).square().mean()  # expect: column 2


def window_ends_too_late(model, text, series):
    return F.mse_loss(model(series[:, :4]), series[:, 3:4])  # expect: column 3


train(Text(), not_shifted)
train(Text(both_ways=True), both_ways, steps=70)
train(Text(both_ways=True), selected_but_not_masked)
train(Text(both_ways=True), weighted_but_not_masked)
train(nn.Linear(6, 1), target_among_the_features)
train(nn.Linear(4, 1), window_ends_too_late)
train(
    nn.GRU(1, 1, batch_first=True, bidirectional=True),
    lambda m, t, s: F.l1_loss(m(s[:, :-1, None])[0].sum(2), s[:, 1:]),
)  # expect: sees the future


class UnmaskedAttention(Text):
    def forward(self, tokens):
        x = self.embed(tokens)
        x = x * x.square().mean(dim=2, keepdim=True).rsqrt()
        return self.head(x + (x @ x.mT / 16).softmax(dim=2) @ x)


model = UnmaskedAttention()
del model.rnn
train(model, lambda m, text, _: score(m(text[:, :-1]), text[:, 1:]))  # expect: causal mask
