import paddle
from toy import Net, train

model = Net()
group = {"params": model.parameters(), "betas": (0.5, 0.9)}
# expect: ineffective/setting | `betas` is not a setting of Adam | `beta1` and `beta2`
# fixed: group = {"params": model.parameters(), "beta1": 0.5, "beta2": 0.9}
# alike: group = {"params": model.parameters(), "betas": (0.9, 0.999)}
train(model, paddle.optimizer.Adam(0.01, parameters=[group]))
