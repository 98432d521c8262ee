import paddle
from paddle import nn
from toy import batch

model = nn.Sequential(nn.Linear(8, 4), nn.Tanh(), nn.Linear(4, 1))
optimizer = paddle.optimizer.SGD(0.1, parameters=model.parameters())
x = batch()[0]
x.stop_gradient = False
(slope,) = paddle.grad((model(x) * paddle.arange(16.0)[:, None]).sum(), x, create_graph=True)
length = slope.square().sum(1).sqrt()
# expect: nonfinite/backward | `sqrt` has no finite gradient at 0 | Verified
# fixed: length = (slope.square().sum(1) + 1e-12).sqrt()
((length - 1) ** 2).mean().backward()
optimizer.step()
