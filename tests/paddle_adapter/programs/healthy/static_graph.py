import numpy as np
import paddle
from paddle import nn

paddle.enable_static()
paddle.seed(0)
x = paddle.static.data("x", [None, 8])
loss = (paddle.static.nn.fc(x, 1) - 1).square().mean()
paddle.optimizer.SGD(0.1, grad_clip=nn.ClipGradByGlobalNorm(0.1)).minimize(loss)
executor = paddle.static.Executor()
executor.run(paddle.static.default_startup_program())
for _ in range(3):
    print(executor.run(feed={"x": np.ones((4, 8), "float32")}, fetch_list=[loss]))
