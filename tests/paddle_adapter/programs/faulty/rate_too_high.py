import paddle
from toy import Net, batch, train

model = Net(1)
optimizer = paddle.optimizer.SGD(0.9, parameters=model.parameters())
# expect: nonfinite/explosion | diverges | learning rate was 0.9
# fixed: optimizer = paddle.optimizer.SGD(0.01, parameters=model.parameters())
train(model, optimizer, 30, lambda model: (model(batch()[0]) - 5).square().mean())
