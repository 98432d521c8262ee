import paddle
from paddle import nn

paddle.seed(0)
model = nn.Linear(48, 1)
weight = paddle.create_parameter(
    [48, 48], "float32", default_initializer=nn.initializer.Normal(0, 2)
)
optimizer = paddle.optimizer.Adam(1e-3, parameters=[weight, *model.parameters()])
for length in (2, 3, 2, 300, 2):
    # alike: for length in (2, 3, 2, 12, 2):
    state = paddle.zeros([4, 48])
    for word in paddle.randn([length, 4, 48]):
        state = paddle.tanh(word + state @ weight)
        # expect: nonfinite/backward | explodes | step 3 | not state.stop_gradient | Verified
        # fixed: state = paddle.tanh(word + state @ weight)
        # fixed: state.register_hook(lambda grad: grad.clip(-1, 1))
    loss = model(state).square().mean()
    loss.backward()
    optimizer.step()
    optimizer.clear_grad()
print(float(loss))
