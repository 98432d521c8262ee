import paddle
from paddle import nn
from toy import batch

model = nn.Sequential(nn.BatchNorm1D(8), nn.Linear(8, 4))
# alike: model = nn.Sequential(nn.LayerNorm(8), nn.Linear(8, 4))
optimizer = paddle.optimizer.SGD(0.1, parameters=model.parameters())
for step in range(5):
    x, _ = batch()
    x = x.log() if step == 2 else x
    # expect: nonfinite/buffer | _mean | running statistics
    # fixed: pass
    loss = model(x).square().mean()
    if not paddle.isfinite(loss):
        continue
    loss.backward()
    optimizer.step()
    optimizer.clear_grad()
