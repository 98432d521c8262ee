import paddle
from toy import Net, batch

model = Net()
optimizer = paddle.optimizer.Adam(0.01, parameters=model.parameters())
for _ in range(4):
    z = model(batch()[0])
    squares = ((z.unsqueeze(0) - z.unsqueeze(1)) ** 2).sum(-1)
    loss = paddle.sqrt(squares).mean()
    # expect: nonfinite/backward | `sqrt` has no finite gradient at 0 | (squares + 1e-12) | Verified
    # fixed: loss = paddle.sqrt(squares + 1e-9).mean()
    # alike: loss = paddle.sqrt(squares.clip(min=1e-9)).mean()
    loss.backward()
    optimizer.step()
    optimizer.clear_grad()
print(float(loss))
