import paddle
import paddle.nn.functional as F
from toy import Net, batch

model = Net(1)
optimizer = paddle.optimizer.SGD(0.01, parameters=model.parameters())
for step in range(8):
    x, y = batch()
    target = (y > 1).astype("float32")
    p = F.sigmoid(model(x * (3000 if step == 5 else 1))[:, 0])
    hits = target * paddle.log(p)
    # expect: nonfinite/forward | `log` of 0 | step 5 | in 2 places | Verified
    # fixed: hits = target * paddle.log(p + 1e-7)
    # alike: hits = target * paddle.log(p).clip(min=-50).detach()
    misses = (1 - target) * (1 - p).log()
    # fixed: misses = (1 - target) * (1 - p + 1e-7).log()
    # alike: misses = (1 - target) * p
    loss = -(hits + misses).mean()
    loss.backward()
    optimizer.minimize(loss)
    optimizer.clear_grad()
print(float(loss))
