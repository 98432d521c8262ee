import paddle
import paddle.nn.functional as F
from toy import Net, batch

features, labels = batch(160)
features[150] = 0
scaled = features / features.abs().sum(1, keepdim=True)
# expect: nonfinite/input | `scaled` | step 9 | before any model ran
# fixed: scaled = features / (features.abs().sum(1, keepdim=True) + 1e-8)
# alike: scaled = (features / features.abs().sum(1, keepdim=True)).nan_to_num()
model = Net()
optimizer = paddle.optimizer.SGD(0.1, parameters=model.parameters())
for start in range(0, 160, 16):
    F.cross_entropy(model(scaled[start : start + 16]), labels[start : start + 16]).backward()
    optimizer.step()
    optimizer.clear_grad()
