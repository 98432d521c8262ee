import paddle
from toy import Net, cross_entropy

model = Net()
optimizer = paddle.optimizer.SGD(0.01, parameters=model.parameters())
for step in range(4):
    (cross_entropy(model) * (step != 2)).backward()
    for parameter in model.parameters():
        parameter.grad = parameter.grad / parameter.grad.norm()
        # expect: nonfinite/backward | divides by zero | step 2
        # fixed: parameter.grad = parameter.grad / (parameter.grad.norm() + 1e-9)
    optimizer.step()
    optimizer.clear_grad()
