"""Masks of minus infinity, batches that are dropped, and gradients that are cleaned."""

import math

import numpy as np
import paddle
import paddle.nn.functional as F
from paddle import nn
from toy import batch

paddle.seed(0)
model = nn.TransformerEncoderLayer(8, 2, 16)
forbidden = model.create_parameter([4])
forbidden.set_value(np.array([0, -np.inf, 0, 0], "float32"))
model.add_parameter("forbidden", forbidden)
mask = paddle.triu(paddle.full([4, 4], float("-inf")), 1)
optimizer = paddle.optimizer.AdamW(1e-3, parameters=model.parameters())
for step in range(9):
    x = batch()[0].reshape([4, 4, 8])
    if step in (2, 4, 6):
        x[0, 0, 0] = math.nan
    loss = F.softmax(model(x, mask)[..., :4] + forbidden).square().mean() + 0 * x.sum()
    if step == 2 and math.isnan(float(loss)):
        continue
    loss.backward()
    if step == 4 and paddle.isnan(loss):
        optimizer.clear_grad()
        continue
    if paddle.isnan(loss):
        for parameter in model.parameters():
            parameter.grad = parameter.grad.nan_to_num()
    optimizer.step()
    optimizer.clear_grad()
    print("step", step)
print("precision", float(paddle.zeros([]) / paddle.zeros([])))
