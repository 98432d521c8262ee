"""A 48-layer encoder on a padded batch."""

import torch
from torch import nn

VOCABULARY, WIDTH, HEADS, DEPTH, LENGTH = 200, 64, 4, 48, 24


class Layer(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm1, self.norm2 = nn.LayerNorm(WIDTH), nn.LayerNorm(WIDTH)
        self.qkv, self.out = nn.Linear(WIDTH, 3 * WIDTH), nn.Linear(WIDTH, WIDTH)
        self.mlp = nn.Sequential(
            nn.Linear(WIDTH, 2 * WIDTH), nn.GELU(), nn.Linear(2 * WIDTH, WIDTH)
        )

    def forward(self, x, padding_bias):
        q, k, v = self.qkv(self.norm1(x)).unflatten(-1, (3, HEADS, -1)).permute(2, 0, 3, 1, 4)
        scores = q @ k.transpose(-1, -2) * q.shape[-1] ** -0.5 + padding_bias
        x = x + self.out((scores.softmax(-1) @ v).transpose(1, 2).flatten(2))
        return x + self.mlp(self.norm2(x))


class Encoder(nn.Module):
    def __init__(self):
        super().__init__()
        self.words, self.places = nn.Embedding(VOCABULARY, WIDTH), nn.Embedding(LENGTH, WIDTH)
        self.layers = nn.ModuleList(Layer() for _ in range(DEPTH))
        self.final_norm = nn.LayerNorm(WIDTH)
        self.head = nn.Linear(WIDTH, VOCABULARY)

    def forward(self, tokens, is_padding):
        x = self.words(tokens) + self.places.weight[: tokens.shape[1]]
        padding_bias = x.new_zeros(tokens.shape).masked_fill(is_padding, torch.finfo(x.dtype).min)
        for layer in self.layers:
            x = layer(x, padding_bias[:, None, None])
        return self.head(self.final_norm(x))


def build():
    torch.manual_seed(0)
    is_padding = torch.arange(LENGTH) >= torch.tensor([[24], [17], [9]])
    return Encoder().eval(), {
        "tokens": torch.randint(VOCABULARY, (3, LENGTH)),
        "is_padding": is_padding,
    }
