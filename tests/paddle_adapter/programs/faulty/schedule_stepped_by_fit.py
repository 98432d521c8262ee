import paddle
from paddle import nn
from toy import Net, Points

net = Net()
schedule = paddle.optimizer.lr.StepDecay(0.1, step_size=2, gamma=0.1)
# expect: ineffective/schedule | stepped too often
model = paddle.Model(net)
model.prepare(paddle.optimizer.SGD(schedule, parameters=net.parameters()), nn.CrossEntropyLoss())
callbacks = []
# fixed: callbacks = [paddle.callbacks.LRScheduler(by_step=False, by_epoch=True)]
model.fit(Points(), batch_size=8, epochs=5, verbose=0, callbacks=callbacks)
