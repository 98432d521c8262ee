import paddle
from toy import Net, train

model = Net()
schedule = paddle.optimizer.lr.CosineAnnealingDecay(0.1, T_max=20)
optimizer = paddle.optimizer.SGD(schedule.get_lr(), parameters=model.parameters())
# expect: ineffective/schedule | drives no optimizer | learning_rate=scheduler
# fixed: optimizer = paddle.optimizer.SGD(schedule, parameters=model.parameters())
for _ in range(20):
    train(model, optimizer, 1)
    schedule.step()
    # alike: schedule.step()
    # alike: optimizer.set_lr(schedule.get_lr())
