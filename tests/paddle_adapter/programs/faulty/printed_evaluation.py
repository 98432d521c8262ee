import paddle
import paddle.nn.functional as F
from toy import Net, batch, train

model = Net()
train(model, paddle.optimizer.Adam(0.01, parameters=model.parameters()), 3)
model.eval()
with paddle.no_grad():
    x, y = batch()
    errors = F.cross_entropy(model(x), y, reduction="none")
    rare = errors[y == 7].mean()
    # expect: nonfinite/forward | empty tensor | printed the value
    # fixed: rare = errors[y == 1].mean()
    print("rare class", float(rare))
    # alike: print("rare class", 0 if paddle.isnan(rare) else float(rare))
