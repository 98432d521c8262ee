import paddle
from paddle import nn
from toy import Net, train

model = Net()
clip = nn.ClipGradByValue(0.01)
# expect: ineffective/clipping | reaches no parameter | ClipGradByValue
options = {}
# fixed: options = {"grad_clip": clip}
# alike: options = {"grad_clip": clip if model is None else None}
train(model, paddle.optimizer.Momentum(0.1, parameters=model.parameters(), **options))
