import paddle
from paddle import nn
from toy import Net, train

model = Net(10)
optimizer = paddle.optimizer.SGD(0.1, parameters=model.parameters())
model.head = nn.Linear(16, 4)
# expect: ineffective/no-optimizer | `head.weight` | after the optimizer
# fixed: model.head = nn.Linear(16, 4)
# fixed: optimizer = paddle.optimizer.SGD(0.1, parameters=model.parameters())
# alike: model.head = nn.Linear(16, 4)
# alike: model.head.weight.stop_gradient = model.head.bias.stop_gradient = True
train(model, optimizer)
