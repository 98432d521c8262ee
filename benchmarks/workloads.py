"""Training steps of several sizes. Each gives a model, and a function that draws a batch's loss."""

import torch
import torch.nn.functional as F
from torch import nn


def mlp(device="cpu"):
    layers = [nn.Linear(64, 128), nn.ReLU(), nn.Linear(128, 128), nn.ReLU(), nn.Linear(128, 10)]
    model = nn.Sequential(*layers).to(device)

    def loss():
        scores = model(torch.randn(64, 64, device=device))
        return F.cross_entropy(scores, torch.randint(10, (64,), device=device))

    return model, loss


def gru(device="cpu"):
    """The loop is outside any module, which is the worst case for a tape."""
    embed, cell, readout = nn.Embedding(500, 128), nn.GRUCell(128, 128), nn.Linear(128, 500)

    def loss():
        tokens = torch.randint(500, (21, 32), device=device)
        state, total = torch.zeros(32, 128, device=device), 0.0
        for now, following in zip(tokens, tokens[1:], strict=False):  # noqa: RUF007
            state = cell(embed(now), state)
            total = total + F.cross_entropy(readout(state), following)
        return total / 20

    return nn.ModuleList([embed, cell, readout]).to(device), loss


def gpt(device="cpu"):
    from transformers import GPT2Config, GPT2LMHeadModel, logging

    logging.set_verbosity_error()
    model = GPT2LMHeadModel(GPT2Config(n_layer=4, n_embd=256, n_head=4, vocab_size=2000)).to(device)

    def loss():
        tokens = torch.randint(2000, (4, 128), device=device)
        return model(tokens, labels=tokens).loss

    return model, loss


def resnet(device="cpu"):
    from transformers import ResNetConfig, ResNetForImageClassification

    shape = {"depths": [2, 2, 2, 2], "hidden_sizes": [64, 128, 256, 512], "layer_type": "basic"}
    model = ResNetForImageClassification(ResNetConfig(**shape, num_labels=10)).to(device)

    def loss():
        images = torch.randn(8, 3, 64, 64, device=device)
        return model(images, labels=torch.randint(10, (8,), device=device)).loss

    return model, loss


WORKLOADS = {"mlp": mlp, "gru": gru, "gpt": gpt, "resnet": resnet, "trainer": gpt}
