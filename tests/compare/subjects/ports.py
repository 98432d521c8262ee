"""A small decoder, and a port of it that fuses, folds and reorders. `mistake` plants one fault."""

import torch
from torch import nn
from torch.nn import functional as F

WIDTH, HEADS, LENGTH, DEPTH, WORDS = 32, 4, 12, 3, 50
SIZE = WIDTH // HEADS


def angles(base):
    return torch.outer(torch.arange(LENGTH), base ** -(torch.arange(0, SIZE, 2) / SIZE))


def rotate(x, turn):
    a, b = x.chunk(2, -1)
    return torch.cat((a * turn.cos() - b * turn.sin(), a * turn.sin() + b * turn.cos()), -1)


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm1, self.norm2 = nn.LayerNorm(WIDTH), nn.LayerNorm(WIDTH)
        self.q, self.k, self.v, self.o = (nn.Linear(WIDTH, WIDTH) for _ in range(4))
        self.up, self.down = nn.Linear(WIDTH, 2 * WIDTH), nn.Linear(2 * WIDTH, WIDTH)
        nn.init.normal_(self.norm2.weight, 1, 0.2)

    def forward(self, x):
        h = self.norm1(x)
        q, k, v = (
            f(h).unflatten(-1, (HEADS, SIZE)).transpose(1, 2) for f in (self.q, self.k, self.v)
        )
        scores = rotate(q, angles(1e4)) @ rotate(k, angles(1e4)).transpose(2, 3) / SIZE**0.5
        future = torch.ones(LENGTH, LENGTH, dtype=torch.bool).triu(1)
        mixed = scores.masked_fill(future, -torch.inf).softmax(-1) @ v
        x = x + self.o(mixed.transpose(1, 2).flatten(2))
        return x + self.down(F.gelu(self.up(self.norm2(x))))


class Layer(nn.Module):
    """One product for q, k and v, with the scale folded into q and the second gain into `grow`."""

    def __init__(self, block, mistake):
        super().__init__()
        self.mistake, self.before = (
            mistake,
            nn.LayerNorm(WIDTH, eps=0.1 if mistake == "eps" else 1e-5),
        )
        self.qkv, self.merge = nn.Linear(WIDTH, 3 * WIDTH), nn.Linear(WIDTH, WIDTH)
        self.grow, self.shrink = nn.Linear(WIDTH, 2 * WIDTH), nn.Linear(2 * WIDTH, WIDTH)
        for name in ("weight", "bias"):
            q, k, v = (getattr(f, name).data for f in (block.q, block.k, block.v))
            order = (q / SIZE**0.5, v, k) if mistake == "order" else (q / SIZE**0.5, k, v)
            getattr(self.qkv, name).data = torch.cat(order)
        self.merge.load_state_dict(block.o.state_dict())
        self.shrink.load_state_dict(block.down.state_dict())
        self.grow.weight.data, self.grow.bias.data = (
            block.up.weight * block.norm2.weight,
            block.up.bias,
        )
        if mistake == "bias":
            self.shrink.bias.data.zero_()

    def forward(self, x):
        q, k, v = self.qkv(self.before(x)).unflatten(-1, (3, HEADS, SIZE)).permute(2, 0, 3, 1, 4)
        turn = angles(5e5 if self.mistake == "base" else 1e4)
        mixed = F.scaled_dot_product_attention(
            rotate(q, turn), rotate(k, turn), v, is_causal=self.mistake != "mask", scale=1.0
        )
        mixed = mixed if self.mistake == "heads" else mixed.transpose(1, 2)
        x = x + self.merge(mixed.reshape(x.shape))
        hidden = self.grow(F.layer_norm(x, (WIDTH,)))
        if self.mistake != "no activation":
            hidden = F.gelu(hidden, approximate="tanh" if self.mistake == "gelu" else "none")
        return x + self.shrink(hidden * 2 if self.mistake == "extra step" else hidden)


def original():
    torch.manual_seed(0)
    blocks = [Block() for _ in range(DEPTH)]
    model = nn.Sequential(nn.Embedding(WORDS, WIDTH), *blocks, nn.Linear(WIDTH, WORDS))
    return model.eval(), (torch.randint(WORDS, (2, LENGTH)),)


def port(mistake=None, layers=range(DEPTH)):
    source, inputs = original()
    model = nn.Sequential()
    model.words = source[0]
    model.layers = nn.Sequential(
        *(Layer(source[1 + n], mistake if n in layers else None) for n in range(DEPTH))
    )
    model.head = source[-1]
    return model.eval(), inputs
