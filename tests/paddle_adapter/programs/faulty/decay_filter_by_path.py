import paddle
from toy import Net, train

model = Net()
decayed = {name for name, _ in model.named_parameters() if name.endswith("weight")}
# fixed: decayed = {p.name for name, p in model.named_parameters() if name.endswith("weight")}
options = {"apply_decay_param_fun": lambda name: name in decayed}
# expect: ineffective/decay | exempts all 4 parameters | `linear_0.w_0` for `body.weight`
# alike: options = {"apply_decay_param_fun": lambda name: False}
train(model, paddle.optimizer.AdamW(0.01, parameters=model.parameters(), **options))
