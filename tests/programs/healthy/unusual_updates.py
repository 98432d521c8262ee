"""Updates by hand, inside backward, in a thread, of the input, and with a moving average."""

import threading

import torch
import torch.nn.functional as F
from torch import nn

torch.manual_seed(0)
model = nn.Sequential(nn.Linear(4, 8), nn.BatchNorm1d(8), nn.Tanh(), nn.Linear(8, 1))
average = torch.optim.swa_utils.AveragedModel(model)


def cost():
    x = torch.randn(16, 4)
    return F.mse_loss(model(x), x.sum(dim=1, keepdim=True))


def by_hand():
    for step in range(4):
        model.zero_grad()
        cost().backward()
        with torch.no_grad():
            for parameter in model.parameters():
                parameter -= 0.1 * parameter.grad
                parameter.clamp_(-2, 2)
        average.update_parameters(model)


by_hand()
thread = threading.Thread(target=by_hand)
thread.start()
thread.join()

image = torch.randn(3, 4, requires_grad=True)
search = torch.optim.LBFGS([image], line_search_fn="strong_wolfe", max_iter=5)


def closure():
    search.zero_grad()
    loss = image.exp().sum() - image.sum()
    loss.backward()
    return loss


print(search.step(closure).item())

model.zero_grad()
optimizers = {parameter: torch.optim.Adam([parameter]) for parameter in model.parameters()}


def step_now(parameter):
    optimizers[parameter].step()
    optimizers[parameter].zero_grad()


for parameter in model.parameters():
    parameter.register_post_accumulate_grad_hook(step_now)
for step in range(4):
    cost().backward()
print(cost().item())
