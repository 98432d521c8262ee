"""A language model that stores weights as (in, out), and its port to nn.Linear."""

import torch
from torch import nn
from torch.nn import functional as F

VOCABULARY, WIDTH, HEADS, DEPTH, LENGTH = 200, 48, 4, 3, 20


class Dense(nn.Module):
    def __init__(self, inputs, outputs):
        super().__init__()
        self.weight = nn.Parameter(torch.randn(inputs, outputs) * inputs**-0.5)
        self.bias = nn.Parameter(torch.randn(outputs) * 0.1)

    def forward(self, x):
        return x @ self.weight + self.bias


class OriginalBlock(nn.Module):
    def __init__(self):
        super().__init__()
        self.ln_1, self.ln_2 = nn.LayerNorm(WIDTH), nn.LayerNorm(WIDTH)
        self.c_attn, self.c_proj = Dense(WIDTH, 3 * WIDTH), Dense(WIDTH, WIDTH)
        self.c_fc, self.c_out = Dense(WIDTH, 4 * WIDTH), Dense(4 * WIDTH, WIDTH)

    def forward(self, x):
        q, k, v = (
            t.unflatten(-1, (HEADS, -1)).transpose(1, 2)
            for t in self.c_attn(self.ln_1(x)).chunk(3, -1)
        )
        scores = q @ k.transpose(-1, -2) / q.shape[-1] ** 0.5
        future = torch.ones(scores.shape[-2:], dtype=torch.bool, device=x.device).triu(1)
        mixed = scores.masked_fill(future, float("-inf")).softmax(-1) @ v
        x = x + self.c_proj(mixed.transpose(1, 2).flatten(2))
        return x + self.c_out(F.gelu(self.c_fc(self.ln_2(x))))


class Original(nn.Module):
    def __init__(self):
        super().__init__()
        self.wte, self.wpe = nn.Embedding(VOCABULARY, WIDTH), nn.Embedding(LENGTH, WIDTH)
        self.h = nn.Sequential(*(OriginalBlock() for _ in range(DEPTH)))
        self.ln_f = nn.LayerNorm(WIDTH)

    def forward(self, tokens):
        x = self.wte(tokens) + self.wpe.weight[: tokens.shape[1]]
        return self.ln_f(self.h(x)) @ self.wte.weight.T


class Mixer(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm = nn.LayerNorm(WIDTH)
        self.qkv, self.merge = nn.Linear(WIDTH, 3 * WIDTH), nn.Linear(WIDTH, WIDTH)

    def forward(self, x):
        q, k, v = self.qkv(self.norm(x)).unflatten(-1, (3, HEADS, -1)).permute(2, 0, 3, 1, 4)
        return self.merge(
            F.scaled_dot_product_attention(q, k, v, is_causal=True).transpose(1, 2).flatten(2)
        )


class PortLayer(nn.Module):
    def __init__(self):
        super().__init__()
        self.mixer = Mixer()
        self.ffn = nn.Sequential(
            nn.LayerNorm(WIDTH), nn.Linear(WIDTH, 4 * WIDTH), nn.GELU(), nn.Linear(4 * WIDTH, WIDTH)
        )

    def forward(self, x):
        x = x + self.mixer(x)
        return x + self.ffn(x)


class Port(nn.Module):
    def __init__(self):
        super().__init__()
        self.words, self.places = nn.Embedding(VOCABULARY, WIDTH), nn.Embedding(LENGTH, WIDTH)
        self.layers = nn.Sequential(*(PortLayer() for _ in range(DEPTH)))
        self.last_norm = nn.LayerNorm(WIDTH)

    def forward(self, tokens):
        x = self.words(tokens) + self.places(torch.arange(tokens.shape[1], device=tokens.device))
        return F.linear(self.last_norm(self.layers(x)), self.words.weight)


NEW_NAMES = {
    "wte": "words",
    "wpe": "places",
    "ln_f": "last_norm",
    "h": "layers",
    "ln_1": "mixer.norm",
    "c_attn": "mixer.qkv",
    "c_proj": "mixer.merge",
    "ln_2": "ffn.0",
    "c_fc": "ffn.1",
    "c_out": "ffn.3",
}


def original():
    torch.manual_seed(0)
    return Original().eval(), (torch.randint(VOCABULARY, (2, LENGTH)),)


def port():
    source, inputs = original()
    model = Port().eval()
    wanted = model.state_dict()
    converted = {}
    for old_name, tensor in source.state_dict().items():
        name = ".".join(NEW_NAMES.get(part, part) for part in old_name.split("."))
        converted[name] = tensor if tensor.shape == wanted[name].shape else tensor.T
    model.load_state_dict(converted)
    return model, inputs
