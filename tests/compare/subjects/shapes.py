"""Small models that run alone, padded, in a batch or with a cache. `mistake` plants one fault."""

import torch
import transformers
from torch import nn
from torch.nn import functional as F

WIDTH, HEADS, WORDS = 24, 2, 40
SIZE = WIDTH // HEADS
TOKENS = torch.tensor([[5, 17, 33, 8, 21, 5, 9]])  # One comes twice.


def tiny(kind, head="AutoModelForCausalLM", **options):
    sizes = {"hidden_size": WIDTH, "num_hidden_layers": 2, "num_attention_heads": HEADS}
    sizes |= {"vocab_size": WORDS, "intermediate_size": 48, "initializer_range": 0.2}
    special = {"bos_token_id": 1, "eos_token_id": 1, "pad_token_id": 0}
    config = transformers.AutoConfig.for_model(kind, **{**sizes, **special, **options})
    torch.manual_seed(0)
    return getattr(transformers, head).from_config(config).eval(), {"input_ids": TOKENS}


class Driven(nn.Module):
    def __init__(self, model, drive):
        super().__init__()
        self.model, self.drive = model, drive

    def forward(self, *inputs):
        return self.drive(self.model, *inputs)


def rotate(x, positions):
    turn = positions[:, None] * 100 ** -(torch.arange(0, SIZE, 2) / SIZE)
    a, b = x.chunk(2, -1)
    return torch.cat((a * turn.cos() - b * turn.sin(), a * turn.sin() + b * turn.cos()), -1)


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm = nn.LayerNorm(WIDTH)
        self.qkv, self.out = nn.Linear(WIDTH, 3 * WIDTH), nn.Linear(WIDTH, WIDTH)

    def forward(self, x, cache, mistake, window):
        q, k, v = self.qkv(self.norm(x)).unflatten(-1, (3, HEADS, SIZE)).permute(2, 0, 3, 1, 4)
        start = cache[self][0].shape[2] if self in cache and mistake != "offset" else 0
        positions = torch.arange(start, start + x.shape[1])
        turned = rotate(k, positions)
        if self in cache:
            turned, v = torch.cat([cache[self][0], turned], 2), torch.cat([cache[self][1], v], 2)
        cache[self] = turned, v
        is_causal = x.shape[1] > 1 or mistake == "causal"
        mask = None
        if window and is_causal:
            back = positions[:, None] - positions
            mask, is_causal = (back >= 0) & (back < window), False
        mixed = F.scaled_dot_product_attention(
            rotate(q, positions), turned, v, mask, is_causal=is_causal
        )
        return x + self.out(mixed.transpose(1, 2).flatten(2))


class Decoder(nn.Module):
    def __init__(self, steps=0, mistake=None, window=None):
        super().__init__()
        self.window = window
        torch.manual_seed(0)
        self.steps, self.mistake, self.words = steps, mistake, nn.Embedding(WORDS, WIDTH)
        self.blocks, self.head = nn.ModuleList([Block(), Block()]), nn.Linear(WIDTH, WORDS)

    def forward(self, ids):
        cache, logits = {}, []
        for part in ids.split([ids.shape[1] - self.steps, *[1] * self.steps], 1):
            x = self.words(part)
            for block in self.blocks:
                x = block(x, cache, self.mistake, self.window)
            logits.append(self.head(x))
        return torch.cat(logits, 1)


class Encoder(nn.Module):
    """Token 0 is padding."""

    def __init__(self, mistake=None):
        super().__init__()
        torch.manual_seed(0)
        self.mistake, self.words = mistake, nn.Embedding(WORDS, WIDTH)
        self.conv, self.query = nn.Conv1d(WIDTH, WIDTH, 3, padding=1), nn.Linear(WIDTH, WIDTH)
        self.head = nn.Linear(WIDTH, 5)

    def forward(self, ids):
        real, x = (ids != 0)[..., None], self.words(ids)
        x = self.conv((x if self.mistake == "conv" else x * real).mT).mT.relu()
        scores = self.query(x) @ x.mT
        if self.mistake != "mask":
            scores = scores.masked_fill(~real.mT, -torch.inf)
        x = x + scores.softmax(-1) @ x
        return self.head(x.mean(1) if self.mistake == "mean" else (x * real).sum(1) / real.sum(1))
