"""Paddle switches a GradScaler off on the CPU, though its kernels run there. This keeps it on."""

import types

import paddle
from toy import Net, cross_entropy

module = paddle.amp.grad_scaler
real, place = module._dygraph_tracer, types.SimpleNamespace(is_gpu_place=lambda: True)
module._dygraph_tracer = lambda: types.SimpleNamespace(_expected_place=place)
scaler = paddle.amp.GradScaler(use_dynamic_loss_scaling=False)
module._dygraph_tracer = real
module.amp_global_state().amp_dtype = "float16"

model = Net()
optimizer = paddle.optimizer.SGD(1e-4, parameters=model.parameters())
skips = 0
for step in range(10):
    scaler.set_init_loss_scaling(2.0 ** (127 - 4 * step))
    before = model.head.bias.numpy()
    scaled = scaler.scale(1000 * cross_entropy(model))
    scaled.backward()
    print(float(model.head.weight.grad.norm()))
    if step % 2:
        scaler.minimize(optimizer, scaled)
    else:
        scaler.step(optimizer)
        scaler.update()
    optimizer.clear_grad()
    skips += (model.head.bias.numpy() == before).all()
assert 0 < skips < 10
