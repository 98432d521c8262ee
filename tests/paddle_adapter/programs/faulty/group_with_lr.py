import paddle
from toy import Net, train

model = Net()
body = {"params": model.body.parameters(), "lr": 1e-4}
# expect: ineffective/schedule | group["lr"] | multiplies
# fixed: body = {"params": model.body.parameters(), "learning_rate": 0.01}
# alike: body = {"params": model.body.parameters(), "lr": 0.01}
train(model, paddle.optimizer.Adam(0.01, parameters=[body, {"params": model.head.parameters()}]))
