"""Worker processes, accumulation, an evaluation, a warm-up, and settings that exempt by design."""

import numpy as np
import paddle
from paddle import nn
from toy import Net, Points

np.random.seed(0)
points = Points()
exempt = paddle.ParamAttr(need_clip=False, regularizer=paddle.regularizer.L1Decay(1e-3))
net = nn.Sequential(nn.Linear(8, 8, weight_attr=exempt), nn.BatchNorm1D(8), Net())
schedule = paddle.optimizer.lr.LinearWarmup(0.1, 4, 0.0, 0.1)
clip = nn.ClipGradByGlobalNorm(0.5)
model = paddle.Model(net)
model.prepare(
    paddle.optimizer.Momentum(
        schedule, parameters=net.parameters(), weight_decay=0.01, grad_clip=clip
    ),
    nn.CrossEntropyLoss(),
    paddle.metric.Accuracy(),
)
model.fit(points, batch_size=8, epochs=2, verbose=0, num_workers=1, accumulate_grad_batches=2)
print(model.evaluate(points, batch_size=32, verbose=0))
