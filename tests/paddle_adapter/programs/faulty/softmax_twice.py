import paddle
import paddle.nn.functional as F
from toy import Net, batch, train


def loss_of(model):
    x, y = batch()
    scores = F.softmax(model(x))
    # expect: misuse/probabilities | a second time
    # fixed: scores = model(x)
    return F.cross_entropy(scores, y)
    # alike: return F.cross_entropy(scores, y, use_softmax=False)


model = Net()
train(model, paddle.optimizer.SGD(0.1, parameters=model.parameters()), loss_of=loss_of)
