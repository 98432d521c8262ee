import paddle
import paddle.nn.functional as F
from paddle import nn
from toy import batch

model = nn.Linear(8, 8)
optimizer = paddle.optimizer.Adam(0.01, parameters=model.parameters())
for step in range(5):
    x, _ = batch(15)
    hidden = paddle.arange(15)[None] >= paddle.full([15, 1], 0 if step == 3 else 9, "int64")
    # alike: hidden = paddle.arange(15)[None] >= paddle.full([15, 1], 9, "int64")
    scores = model(x) @ x.T + paddle.zeros([15, 15]).masked_fill(hidden, float("-inf"))
    # fixed: scores = (model(x) @ x.T).masked_fill(hidden, -1e9)
    weights = F.softmax(scores)
    # expect: nonfinite/forward | fully masked row | step 3 | scores.clip(min=-1e9) | Verified
    loss = (weights @ x).square().mean()
    loss.backward()
    optimizer.step()
    optimizer.clear_grad()
print(float(loss))
