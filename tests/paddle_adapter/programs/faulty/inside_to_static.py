import paddle
from paddle import nn
from toy import batch


def spread(z):
    return paddle.log(z.square().sum(1)).mean()
    # expect: nonfinite/forward | `log` of 0 | step 2


model, compiled = nn.Linear(8, 4, bias_attr=False), paddle.jit.to_static(spread, full_graph=True)
optimizer = paddle.optimizer.SGD(0.01, parameters=model.parameters())
for step in range(4):
    compiled(model(batch()[0] * (step != 2))).backward()
    optimizer.step()
    optimizer.clear_grad()
