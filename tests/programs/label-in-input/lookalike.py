"""Causal models, autoencoders, copy tasks and easy tasks."""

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


class SentenceAutoencoder(Text):
    def forward(self, tokens):
        words = self.embed(tokens)
        return self.head(self.rnn(words[:, :-1], self.rnn(words)[1])[0])


class Copier(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.head = nn.Embedding(12, 8), nn.Linear(8, 12)
        self.transformer = nn.Transformer(8, 1, 1, 1, 8, batch_first=True)

    def forward(self, source, previous):
        mask = nn.Transformer.generate_square_subsequent_mask(previous.shape[1])
        return self.head(self.transformer(self.embed(source), self.embed(previous), tgt_mask=mask))


class MasksInside(Text):
    def forward(self, tokens, chosen):
        return super().forward(tokens.masked_fill(chosen, 0))


def masked_inside(model, text, table):
    chosen = torch.rand(text.shape) < 0.2
    return score(model(text, chosen), text.masked_fill(~chosen, -100))


def by_column(model, text, table):
    rebuilt = model(table)
    return sum(F.mse_loss(rebuilt[:, n], table[:, n]) for n in range(6))


train(Text(), lambda model, text, _: score(model(text[:, :-1]), text[:, 1:]))
train(Text(), lambda model, text, _: score(model(text)[:, 2:], text[:, :-2]))
train(Text(both_ways=True), lambda model, text, _: score(model(text), text))
train(SentenceAutoencoder(), lambda model, text, _: score(model(text), text[:, 1:]))
train(Copier(), lambda model, text, _: score(model(text, text[:, :-1]), text[:, 1:]))
train(MasksInside(both_ways=True), masked_inside)
train(nn.Linear(6, 6), lambda model, _, table: F.mse_loss(model(table), table))
train(nn.Linear(6, 6), by_column)
train(nn.Linear(6, 1), lambda model, _, table: F.mse_loss(model(table), 3 * table[:, :1] + 1))
train(
    nn.Linear(6, 2), lambda model, _, table: F.cross_entropy(model(table), (table[:, 0] > 0).long())
)
train(
    nn.GRU(1, 1, batch_first=True),
    lambda m, _, s: F.l1_loss(m(s[:, :-1, None])[0].sum(2), s[:, 1:]),
)
