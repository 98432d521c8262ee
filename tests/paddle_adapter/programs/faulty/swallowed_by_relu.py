"""Paddle's `relu` turns the NaN into 0, so the loss stays finite."""

import numpy as np
import paddle
from paddle import nn
from toy import Net, Points

points = Points()
points.features[37, 2] = np.nan
# fixed: pass
net = Net()
model = paddle.Model(net)
model.prepare(paddle.optimizer.Adam(0.01, parameters=net.parameters()), nn.CrossEntropyLoss())
model.fit(points, batch_size=16, epochs=2, shuffle=False, verbose=0)
# expect: nonfinite/input | holds NaN | step 2 | position 5
