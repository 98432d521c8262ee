import paddle
from paddle import nn
from toy import Net, train

model = Net()
optimizer = paddle.optimizer.SGD(0.1, parameters=model.parameters())
optimizer.grad_clip = nn.ClipGradByGlobalNorm(0.1)
# expect: ineffective/clipping | `optimizer.grad_clip` | grad_clip=
# fixed: optimizer._grad_clip = nn.ClipGradByGlobalNorm(0.1)
# alike: optimizer._grad_clip = nn.ClipGradByGlobalNorm(0.1)
# alike: for parameter in model.parameters():
# alike:     parameter.need_clip = False
train(model, optimizer)
