import paddle
from toy import Net, train

model = Net()
body = {"params": model.body.parameters(), "learning_rate": 1e-4}
# expect: ineffective/schedule | trains at a rate of 1e-07 | "learning_rate": 0.1
# fixed: body = {"params": model.body.parameters(), "learning_rate": 0.1}
# alike: body = {"params": model.body.parameters(), "learning_rate": 0.0}
train(model, paddle.optimizer.Adam(1e-3, parameters=[body, {"params": model.head.parameters()}]))
