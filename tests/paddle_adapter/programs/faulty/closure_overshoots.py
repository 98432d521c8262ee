import paddle
from paddle import nn

x = paddle.linspace(0, 4, 32)
scale = paddle.create_parameter([1], "float32", default_initializer=nn.initializer.Constant(-3))
optimizer = paddle.optimizer.LBFGS(parameters=[scale])
# expect: nonfinite/explosion | LBFGS overshoots | strong_wolfe
# fixed: optimizer = paddle.optimizer.LBFGS(0.01, max_iter=1, parameters=[scale])


def closure():
    optimizer.clear_grad()
    loss = ((scale * x).exp() - 30 * scale * x).mean()
    loss.backward()
    return loss


print(float(optimizer.step(closure)))
