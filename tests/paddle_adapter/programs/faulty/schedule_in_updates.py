import paddle
from toy import Net, train

model = Net()
schedule = paddle.optimizer.lr.LambdaDecay(0.1, lambda n: min(n / 8, max(0, 24 - n) / 16))
# expect: ineffective/schedule | once per epoch | 24 steps
optimizer = paddle.optimizer.SGD(schedule, parameters=model.parameters())
for _ in range(3):
    # fixed: for _ in range(24):
    train(model, optimizer, 8)
    # fixed: train(model, optimizer, 1)
    schedule.step()
