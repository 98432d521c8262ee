import paddle
from toy import Net, cross_entropy

model = Net()
optimizer = paddle.optimizer.SGD(0.01, parameters=model.parameters())
for _ in range(8):
    cross_entropy(model).backward()
    # expect: misuse/stale-gradients | `clear_grad()`
    optimizer.step()
    # fixed: optimizer.step()
    # fixed: model.clear_gradients()
    # alike: optimizer.step()
    # alike: for parameter in model.parameters():
    # alike:     parameter.grad.detach().zero_()
