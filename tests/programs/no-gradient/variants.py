"""More places at which a gradient stops."""

import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

torch.manual_seed(0)


class Pair(nn.Module):
    def __init__(self, between):
        super().__init__()
        self.encoder, self.head, self.between = nn.Linear(4, 8), nn.Linear(8, 1), between

    def forward(self, x):
        return self.head(self.between(self.encoder, x))


def fit(model, parameters=None, steps=12):
    optimizer = torch.optim.Adam(parameters or model.parameters())
    for step in range(steps):
        x = torch.randn(16, 4)
        optimizer.zero_grad()
        F.mse_loss(model(x), x.sum(dim=1, keepdim=True)).backward()
        optimizer.step()


def when_detached():
    fit(Pair(lambda encoder, x: encoder(x).detach()))  # expect: `detach`


def when_rounded():
    fit(Pair(lambda encoder, x: encoder(x).round()))  # expect: straight-through


def when_wrapped_again():
    fit(Pair(lambda encoder, x: torch.tensor(encoder(x), requires_grad=True)))  # expect: `tensor`


def when_checkpointed():
    fit(Pair(lambda encoder, x: checkpoint(encoder, x, use_reentrant=True)))  # expect: reentrant


def when_under_no_grad_with_a_rate_of_its_own():
    model = Pair(torch.no_grad()(lambda encoder, x: encoder(x)))  # expect: no_grad
    fit(
        model,
        [{"params": model.encoder.parameters(), "lr": 1e-5}, {"params": model.head.parameters()}],
    )


def when_the_result_is_dropped():
    def between(encoder, x):
        encoder(x)  # expect: neither used nor returned
        return x.repeat(1, 2)

    fit(Pair(between))


when_detached()
when_rounded()
when_wrapped_again()
when_checkpointed()
when_under_no_grad_with_a_rate_of_its_own()
when_the_result_is_dropped()
