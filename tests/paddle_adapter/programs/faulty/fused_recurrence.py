import paddle
from paddle import nn

paddle.seed(0)
wide = paddle.ParamAttr(initializer=nn.initializer.Normal(0, 2))
# fixed: wide = None
model = nn.SimpleRNN(4, 48, weight_hh_attr=wide)
optimizer = paddle.optimizer.Adam(1e-3, parameters=model.parameters())
for length in (2, 3, 2, 300, 2):
    outputs, _ = model(paddle.randn([4, length, 4]))
    # expect: nonfinite/backward | explodes | SimpleRNN | weight_hh | clip_error(model, | Verified
    loss = outputs[:, -1].square().mean()
    loss.backward()
    optimizer.step()
    optimizer.clear_grad()
print(float(loss))
