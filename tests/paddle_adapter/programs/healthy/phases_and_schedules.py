"""Phases, accumulation, and schedules that are swapped, resumed or counted in epochs."""

import paddle
import paddle.nn.functional as F
from paddle import nn
from paddle.optimizer import SGD, lr
from toy import Net, batch, cross_entropy


def fit(model, optimizer, steps, schedule=None, every=1, passes=1, loss_of=cross_entropy):
    for step in range(1, steps + 1):
        for _ in range(passes):
            loss = loss_of(model)
            loss.backward()
        optimizer.step()
        optimizer.clear_grad()
        if schedule and step % every == 0:
            schedule.step()
    print(float(loss))


def head_only(model):
    x, y = batch()
    return F.cross_entropy(model.head(model.body(x).detach()), y)


model = Net()
optimizer = SGD(0.1, parameters=model.parameters(), grad_clip=nn.ClipGradByGlobalNorm(0.1))
fit(model, optimizer, 11, loss_of=head_only)
fit(model, optimizer, 9, passes=3)

first, second = lr.PolynomialDecay(0.1, 4, end_lr=0.0), lr.ExponentialDecay(0.1, 0.99)
optimizer = SGD(first, parameters=model.parameters())
fit(model, optimizer, 4, first)
optimizer.set_lr_scheduler(second)
fit(model, optimizer, 30, second)

by_epoch = lr.LambdaDecay(0.1, lambda epoch: print("factor of", epoch) or 1 - epoch / 4)
fit(model, SGD(by_epoch, parameters=model.parameters()), 24, by_epoch, every=6)

resumed = lr.CosineAnnealingDecay(0.1, T_max=24, last_epoch=10)
fit(model, SGD(resumed, parameters=model.parameters()), 24, resumed, every=8)
print(paddle.rand([2]).tolist())
