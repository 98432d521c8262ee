import paddle
import paddle.nn.functional as F
from toy import Net, batch, train


def loss_of(model):
    x, y = batch()
    hidden = model.body(x).detach()
    # expect: ineffective/no-gradient | `body.weight` | stop_gradient = True
    # fixed: hidden = model.body(x)
    # alike: for parameter in model.body.parameters():
    # alike:     parameter.set_value(0.99 * parameter)
    # alike: hidden = model.body(x).detach()
    return F.cross_entropy(model.head(hidden), y)


model = Net()
train(model, paddle.optimizer.SGD(0.1, parameters=model.parameters()), loss_of=loss_of)
