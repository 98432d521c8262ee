import paddle
import paddle.nn.functional as F
from toy import Net, batch

model = Net()
optimizer = paddle.optimizer.Adam(0.01, epsilon=0.0, parameters=model.parameters())
# related: nonfinite/optimizer | `body.weight` | epsilon is 0
# fixed: optimizer = paddle.optimizer.Adam(0.01, parameters=model.parameters())
for _ in range(3):
    x, y = batch()
    x[:, 0] = 0
    F.cross_entropy(model(x), y).backward()
    optimizer.step()
    optimizer.clear_grad()
