import paddle
from toy import Net, batch

model = Net(1)
optimizer = paddle.optimizer.Adam(0.01, parameters=model.parameters())
for size in (8, 8, 1):
    # fixed: for size in (8, 8, 2):
    loss = model(batch(size)[0]).std()
    # expect: nonfinite/forward | `std` of a single element | float32[1, 1] | unbiased=False
    loss.backward()
    optimizer.step()
    optimizer.clear_grad()
