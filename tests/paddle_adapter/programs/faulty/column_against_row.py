import paddle
import paddle.nn.functional as F
from toy import Net, batch, train


def loss_of(model):
    x, y = batch()
    return F.mse_loss(model(x), y.astype("float32"))
    # expect: misuse/broadcast | [16, 1] against [16]
    # fixed: return F.mse_loss(model(x)[:, 0], y.astype("float32"))
    # alike: return (model(x) - y.astype("float32")).square().min(1).mean()


model = Net(1)
train(model, paddle.optimizer.SGD(0.01, parameters=model.parameters()), loss_of=loss_of)
