"""An encoder that is sound in float32 and not in bfloat16.

firstfault compare examples/rotary.py:build --candidate bfloat16
"""

import torch
from torch import nn
from torch.nn import functional as F

VOCABULARY, WIDTH, HEADS = 200, 64, 2


class Rotary(nn.Module):
    def forward(self, x):
        pairs = WIDTH // HEADS // 2
        speeds = 10000.0 ** -torch.linspace(
            0, 1 - 1 / pairs, pairs, dtype=torch.float32, device=x.device
        )
        positions = torch.arange(x.shape[1], dtype=x.dtype, device=x.device)
        angles = torch.outer(positions.float(), speeds)
        return angles.cos().to(x.dtype), angles.sin().to(x.dtype)


def rotate(x, cos, sin):
    first, second = x.chunk(2, dim=-1)
    return torch.cat((first * cos - second * sin, first * sin + second * cos), dim=-1)


class Layer(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm1, self.norm2 = nn.LayerNorm(WIDTH), nn.LayerNorm(WIDTH)
        self.qkv = nn.Linear(WIDTH, 3 * WIDTH)
        self.out = nn.Linear(WIDTH, WIDTH)
        self.mlp = nn.Sequential(
            nn.Linear(WIDTH, 2 * WIDTH), nn.GELU(), nn.Linear(2 * WIDTH, WIDTH)
        )
        nn.init.normal_(self.qkv.weight, std=0.2)

    def forward(self, x, cos, sin):
        q, k, v = self.qkv(self.norm1(x)).unflatten(-1, (3, HEADS, -1)).permute(2, 0, 3, 1, 4)
        mixed = F.scaled_dot_product_attention(rotate(q, cos, sin), rotate(k, cos, sin), v)
        x = x + self.out(mixed.transpose(1, 2).flatten(2))
        return x + self.mlp(self.norm2(x))


class Encoder(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed = nn.Embedding(VOCABULARY, WIDTH)
        self.phase_table = Rotary()
        self.layers = nn.ModuleList(Layer() for _ in range(3))
        self.head = nn.Linear(WIDTH, VOCABULARY)

    def forward(self, tokens):
        x = self.embed(tokens)
        cos, sin = self.phase_table(x)
        for layer in self.layers:
            x = layer(x, cos, sin)
        return self.head(x)


def build():
    torch.manual_seed(0)
    return Encoder().eval(), {"tokens": torch.randint(VOCABULARY, (1, 900))}
