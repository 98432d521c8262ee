"""Small models for half precision. Each takes `fixed`, which gives its healthy twin."""

import math

import torch
from torch import nn
from torch.nn import functional as F

WIDTH = 32


class Formula(nn.Module):
    def __init__(self, function, **buffers):
        super().__init__()
        self.function = function
        for name, tensor in buffers.items():
            self.register_buffer(name, tensor)

    def forward(self, x):
        return self.function(x, *self.buffers())


def around(function, *, shift=0.0, scale=1.0, length=24, **buffers):
    """The function between two layers, as the module `core`."""
    torch.manual_seed(0)
    model = nn.Sequential()
    model.entry, model.core = nn.Linear(WIDTH, WIDTH), Formula(function, **buffers)
    model.exit = nn.Linear(WIDTH, WIDTH)
    with torch.no_grad():
        model.entry.weight *= scale
        model.entry.bias.mul_(scale).add_(shift)
    return model.eval(), (torch.randn(2, length, WIDTH),)


def variance_by_moments(fixed):
    def norm(x):
        mean = x.mean(-1, keepdim=True)
        if fixed:
            variance = (x - mean).square().mean(-1, keepdim=True)
        else:
            variance = x.square().mean(-1, keepdim=True) - mean.square()
        return (x - mean) * variance.clamp_min(1e-3).rsqrt()

    return around(norm, shift=8.0)


def softmax_by_hand(fixed):
    def softmax(x):
        weights = (x - x.amax(-1, keepdim=True) if fixed else x).exp()
        return weights / weights.sum(-1, keepdim=True)

    return around(softmax, scale=8.0)


def scores_scaled_late(fixed):
    def attend(x):
        scores = (x / 4096) @ x.mT if fixed else x @ x.mT / 4096
        return scores.softmax(-1) @ x

    return around(attend, scale=90.0)


def mask_constant(fixed):
    def attend(x):
        future = torch.ones(x.shape[1], x.shape[1], dtype=torch.bool).triu(1)
        lowest = torch.finfo(x.dtype).min if fixed else -1e9
        return (x @ x.mT).masked_fill(future, lowest).softmax(-1) @ x

    return around(attend, scale=0.5)


def quiet_signal(fixed):
    def norm(x):
        wide = x.float() if fixed else x
        return (wide / (wide.square().mean(-1, keepdim=True) + 1e-12).sqrt()).to(x.dtype)

    return around(norm, scale=3e-4)


def running_sum(fixed):
    def average(x):
        total = torch.zeros_like(x[:, 0], dtype=torch.float32 if fixed else x.dtype)
        for frame in x.unbind(1):
            total += frame
        return (total / x.shape[1]).to(x.dtype)

    return around(average, shift=1.0, scale=0.1, length=600)


def frequencies_in_buffer(fixed):
    def speeds():
        return torch.exp(-math.log(100.0) * torch.arange(WIDTH) / WIDTH)

    def encode(x, stored):
        angles = torch.outer(
            torch.arange(x.shape[1]).float(), speeds() if fixed else stored.float()
        )
        return x + angles.sin().to(x.dtype)

    return around(encode, length=800, speeds=speeds())


def large_statistics(fixed):
    def standardise(x, spread):
        return x / (spread if fixed else spread.sqrt())

    return around(standardise, scale=500.0, spread=torch.full((WIDTH,), 300.0 if fixed else 9e4))


def decay_near_one(fixed):
    def decay(x):
        rate = torch.full((x.shape[1], 1), 0.001, dtype=torch.float32 if fixed else x.dtype)
        return x * (1 - rate).cumprod(0).to(x.dtype)

    return around(decay, length=500)


def epsilon_of_the_type(fixed):
    def norm(x):
        eps = 1e-6 if fixed else torch.finfo(x.dtype).eps
        return x * (x.square().mean(-1, keepdim=True) + eps).rsqrt()

    return around(norm, scale=0.05)


def steep_gradient(fixed):
    """Its forward pass is sound. In float16 the `eps` is 0, where the root's slope is infinite."""

    def distance(x):
        return (
            (x - x[:, :1]).square().sum(-1, keepdim=True) + (1e-2 if fixed else 1e-8)
        ).sqrt() * x

    return around(distance)


def residual_sum(stream, branch):
    """One channel of each operand is this large, and fits."""

    class Block(nn.Module):
        def __init__(self):
            super().__init__()
            self.stream, self.branch = nn.Linear(WIDTH, WIDTH), nn.Linear(WIDTH, WIDTH)
            self.stream.bias.data[0], self.branch.bias.data[0] = stream, branch

        def forward(self, x):
            return F.normalize((self.stream(x) + self.branch(x)).float(), dim=-1)

    torch.manual_seed(0)
    return Block().eval(), (torch.randn(4, WIDTH),)


# Healthy look-alikes.


def mask_overflows_harmlessly():
    def attend(x):
        future = torch.ones(x.shape[1], x.shape[1], dtype=x.dtype).triu(1)
        return (x @ x.mT + future * -1e9).softmax(-1) @ x

    return around(attend, scale=0.5)


def large_values_that_fit():
    return around(lambda x: F.layer_norm(x, (WIDTH,)), scale=1e4)


def short_count():
    return around(lambda x: x + torch.arange(x.shape[1], dtype=x.dtype)[:, None].sin(), length=200)


def routed_experts():
    class Experts(nn.Module):
        def __init__(self):
            super().__init__()
            self.router = nn.Linear(WIDTH, 8)
            self.experts = nn.ModuleList(nn.Linear(WIDTH, WIDTH) for _ in range(8))

        def forward(self, x):
            weights, chosen = self.router(x).softmax(-1).topk(1)
            out = torch.zeros_like(x)
            for n, expert in enumerate(self.experts):
                rows = (chosen[:, 0] == n).nonzero()[:, 0]
                out[rows] += (expert(x[rows]) * weights[rows] * 8).to(x.dtype)
            return x + out

    torch.manual_seed(0)
    return nn.Sequential(Experts(), Experts()).eval(), (torch.randn(512, WIDTH),)


def sharp_similarity():
    def match(x):
        unit = F.normalize(x, dim=-1)
        return (100 * unit[0] @ unit[1].T).softmax(-1) @ x[1]

    return around(match, length=64)


def library_layers():
    torch.manual_seed(0)
    layer = nn.TransformerEncoderLayer(WIDTH, 4, 64, batch_first=True)
    return nn.TransformerEncoder(layer, 3).eval(), (torch.randn(2, 20, WIDTH),)


def convolutions_in_place():
    torch.manual_seed(0)
    blocks = [(nn.Conv2d(8, 8, 3), nn.BatchNorm2d(8), nn.ReLU(inplace=True)) for _ in range(3)]
    layers = [layer for block in blocks for layer in block]
    head = [nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(8, 1)]
    return nn.Sequential(*layers, *head).eval(), (torch.randn(1, 8, 16, 16),)


def recurrent():
    torch.manual_seed(0)
    return nn.GRU(WIDTH, WIDTH, 2).eval(), (torch.randn(50, 2, WIDTH),)
