import paddle
import paddle.nn.functional as F
from paddle import nn
from toy import batch

model, (x, y) = nn.Linear(8, 4), batch()
options = {"grad_clip": nn.ClipGradByNorm(0.01)}
# expect: ineffective/clipping | LBFGS ignores its `grad_clip`
# fixed: options = {}
optimizer = paddle.optimizer.LBFGS(0.1, max_iter=2, parameters=model.parameters(), **options)


def closure():
    optimizer.clear_grad()
    loss = F.cross_entropy(model(x), y)
    loss.backward()
    return loss


optimizer.step(closure)
