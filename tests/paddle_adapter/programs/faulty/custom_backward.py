import paddle
from toy import Net, batch


class Root(paddle.autograd.PyLayer):
    @staticmethod
    def forward(context, x):
        context.save_for_backward(x)
        return x.sqrt()

    @staticmethod
    def backward(context, gradient):
        return gradient / (2 * context.saved_tensor()[0].sqrt())
        # fixed: return gradient / (2 * context.saved_tensor()[0].sqrt() + 1e-6)


model = Net()
optimizer = paddle.optimizer.SGD(0.01, parameters=model.parameters())
for _ in range(3):
    Root.apply(model(batch()[0]).square() * paddle.to_tensor([1.0, 1, 1, 0])).mean().backward()
    # expect: nonfinite/backward | hand-written backward of `Root`
    optimizer.step()
    optimizer.clear_grad()
