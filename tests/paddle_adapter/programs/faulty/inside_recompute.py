import paddle
from paddle.distributed.fleet.utils import recompute
from toy import Net, batch, train


def block(hidden):
    return (model.head(hidden) * paddle.to_tensor([1.0, 1, 1, 0])).square().sqrt()
    # expect: nonfinite/backward | `sqrt` has no finite gradient at 0 | Verified
    # fixed: return model.head(hidden).abs()


model = Net()
optimizer = paddle.optimizer.SGD(0.01, parameters=model.parameters())
train(model, optimizer, 2, lambda model: recompute(block, model.body(batch()[0])).mean())
