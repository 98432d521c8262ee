import paddle
import paddle.nn.functional as F
from toy import Net, batch

model = Net()
optimizer = paddle.optimizer.Adam(0.01, parameters=model.parameters())
# expect: ineffective/no-gradient | the loss is exactly 0 at every step | ignore index
for _step in range(12):
    x, y = batch()
    y[:] = -100
    # fixed: y[:2] = -100
    # alike: y[: len(y) if _step < 9 else 2] = -100
    F.cross_entropy(model(x), y).backward()
    optimizer.step()
    optimizer.clear_grad()
