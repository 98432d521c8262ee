import paddle
from toy import Net, train

model = Net()
options = {"apply_decay_param_fun": lambda name: "bias" not in name}
# expect: ineffective/decay | misses the biases | `linear_0.b_0`
# fixed: options = {"apply_decay_param_fun": lambda name: "b_0" not in name}
# alike: options = {"apply_decay_param_fun": lambda name: "norm" not in name}
train(model, paddle.optimizer.AdamW(0.01, parameters=model.parameters(), **options))
