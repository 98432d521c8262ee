import paddle
from toy import Net, train

model = Net()
head = {"params": model.head.parameters(), "weight_decay_rate": 0.1}
# expect: ineffective/decay | `weight_decay_rate` is not a setting
# fixed: head = {"params": model.head.parameters(), "weight_decay": 0.1}
# alike: head = {"params": model.head.parameters(), "name": "head", "layer_scale": 0.1}
train(model, paddle.optimizer.Adam(0.01, parameters=[{"params": model.body.parameters()}, head]))
