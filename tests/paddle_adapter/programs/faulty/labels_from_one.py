import paddle.nn.functional as F
from toy import Net, batch

model = Net()
x, y = batch(64)
F.cross_entropy(model(x), y + 1)
# expect: index/label | labels start at 1
# fixed: F.cross_entropy(model(x), y)
# alike: with __import__("contextlib").suppress(IndexError):
# alike:     F.cross_entropy(model(x), y + 1)
