import paddle
from toy import Net, train

model = Net()
after = paddle.optimizer.lr.PolynomialDecay(0.1, 60, end_lr=0.001)
schedule = paddle.optimizer.lr.LinearWarmup(after, 10, 1e-4, 0.1)
# expect: ineffective/schedule | never stepped | the target is 0.1
optimizer = paddle.optimizer.SGD(schedule, parameters=model.parameters())
for _ in range(60):
    # alike: for _ in range(5):
    train(model, optimizer, 1)
    # fixed: train(model, optimizer, 1)
    # fixed: schedule.step()
