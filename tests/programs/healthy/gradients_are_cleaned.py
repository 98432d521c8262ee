"""Non-finite gradients that never reach a weight."""

import torch
from torch import nn

torch.manual_seed(0)


class CleaningAdam(torch.optim.Adam):
    def step(self):
        for parameter in self.param_groups[0]["params"]:
            parameter.grad.nan_to_num_(0.0, 0.0, 0.0)
        super().step()


class Skipping(torch.optim.Optimizer):
    def __init__(self, parameters):
        super().__init__(parameters, {})

    @torch.no_grad()
    def step(self):
        for parameter in self.param_groups[0]["params"]:
            if parameter.grad.isfinite().all():
                parameter -= 0.1 * parameter.grad


def clean(optimizer, *_):
    for parameter in optimizer.param_groups[0]["params"]:
        parameter.grad.nan_to_num_(0.0, 0.0, 0.0)


def hooked(parameters):
    optimizer = torch.optim.SGD(parameters, lr=0.1)
    optimizer.register_step_pre_hook(clean)
    return optimizer


models = nn.ModuleList(nn.Linear(4, 1, bias=False) for _ in range(5))
for model, build in zip(models, [CleaningAdam, Skipping, hooked, torch.optim.Rprop]):
    optimizer = build(model.parameters())
    for step in range(5):
        optimizer.zero_grad()
        model(torch.randn(8, 4) * (step != 2)).square().mean().sqrt().backward()
        optimizer.step()
    print(model.weight.tolist())

model = models[4]
optimizer = torch.optim.AdamW(model.parameters(), fused=True)
scaler = torch.amp.GradScaler("cpu", init_scale=2.0**30)
for step in range(24):
    optimizer.zero_grad()
    with torch.autocast("cpu", dtype=torch.float16):
        loss = model(torch.randn(8, 4)).float().square().mean()
    scaler.scale(loss).backward()
    scaler.unscale_(optimizer)
    print(nn.utils.clip_grad_norm_(model.parameters(), 1.0).item())
    scaler.step(optimizer)
    scaler.update()
