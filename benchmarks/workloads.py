"""Three training steps: a tiny MLP, a recurrent loop outside any module, and a small GPT-2."""

import torch
import torch.nn.functional as F
from torch import nn


def mlp():
    layers = [nn.Linear(64, 128), nn.ReLU(), nn.Linear(128, 128), nn.ReLU(), nn.Linear(128, 10)]
    model = nn.Sequential(*layers)
    return model, lambda: F.cross_entropy(model(torch.randn(64, 64)), torch.randint(10, (64,)))


def gru():
    embed, cell, readout = nn.Embedding(500, 128), nn.GRUCell(128, 128), nn.Linear(128, 500)

    def loss():
        tokens, state, total = torch.randint(500, (21, 32)), torch.zeros(32, 128), 0.0
        for now, following in zip(tokens, tokens[1:], strict=False):  # noqa: RUF007
            state = cell(embed(now), state)
            total = total + F.cross_entropy(readout(state), following)
        return total / 20

    return nn.ModuleList([embed, cell, readout]), loss


def gpt():
    from transformers import GPT2Config, GPT2LMHeadModel, logging

    logging.set_verbosity_error()
    model = GPT2LMHeadModel(GPT2Config(n_layer=4, n_embd=256, n_head=4, vocab_size=2000))

    def loss():
        tokens = torch.randint(2000, (4, 128))
        return model(tokens, labels=tokens).loss

    return model, loss


WORKLOADS = {"mlp": mlp, "gru": gru, "gpt": gpt}
