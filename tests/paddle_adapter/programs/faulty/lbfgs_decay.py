import paddle
import paddle.nn.functional as F
from paddle import nn
from toy import batch

model, (x, y) = nn.Linear(8, 4), batch()
optimizer = paddle.optimizer.LBFGS(0.1, 2, parameters=model.parameters(), weight_decay=0.1)
# expect: ineffective/decay | LBFGS accepts a weight decay of 0.1
# fixed: optimizer = paddle.optimizer.LBFGS(0.1, 2, parameters=model.parameters())


def closure():
    optimizer.clear_grad()
    loss = F.cross_entropy(model(x), y)
    loss.backward()
    return loss


optimizer.step(closure)
