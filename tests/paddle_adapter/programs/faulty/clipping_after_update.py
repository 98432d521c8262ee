import paddle
from paddle import nn
from toy import Net, cross_entropy

model = Net()
optimizer = paddle.optimizer.SGD(0.1, parameters=model.parameters())
for _ in range(6):
    cross_entropy(model).backward()
    optimizer.step()
    # fixed: pass
    # alike: nn.utils.clip_grad_norm_(model.parameters(), 0.1)
    # alike: optimizer.step()
    nn.utils.clip_grad_norm_(model.parameters(), 0.1)
    # expect: ineffective/clipping | only after the update
    # fixed: nn.utils.clip_grad_norm_(model.parameters(), 0.1)
    # fixed: optimizer.step()
    # alike: print(float(nn.utils.clip_grad_norm_(model.parameters(), 1e9)))
    optimizer.clear_grad()
