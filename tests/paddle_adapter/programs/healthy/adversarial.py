"""Two optimizers, a graph that spans an update, a gradient penalty and weights clipped by hand."""

import paddle
from paddle import nn
from toy import batch

maker = nn.Sequential(nn.Linear(4, 16), nn.BatchNorm1D(16), nn.Tanh(), nn.Linear(16, 8))
critic = nn.Sequential(nn.Linear(8, 16), nn.Tanh(), nn.Dropout(0.1), nn.Linear(16, 1))
for_maker = paddle.optimizer.Adam(1e-3, parameters=maker.parameters())
for_critic = paddle.optimizer.RMSProp(1e-3, parameters=critic.parameters())
for _ in range(10):
    real, fake = batch()[0], maker(paddle.randn([16, 4]))
    real.stop_gradient = False
    (slope,) = paddle.grad(critic[:2](real).sum(), real, create_graph=True)
    for_critic.clear_grad()
    (critic(fake.detach()).mean() - critic(real).mean() + slope.square().mean()).backward()
    for_critic.step()
    for parameter in critic.parameters():
        parameter.set_value(parameter.clip(-0.5, 0.5))
    loss = -critic(fake).mean()
    for_maker.clear_grad()
    loss.backward()
    for_maker.step()
    print(float(loss))
