import numpy as np
import paddle
from toy import Net, train

model = Net()
saved = {name: value.numpy() for name, value in model.state_dict().items()}
saved["head.weight"][3, 1] = np.nan
# fixed: pass
model.set_state_dict(saved)
# expect: nonfinite/parameter | `head.weight` holds NaN | checkpoint
train(model, paddle.optimizer.Adam(0.01, parameters=model.parameters()))
