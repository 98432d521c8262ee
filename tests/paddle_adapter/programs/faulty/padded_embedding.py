"""Without gradients, nothing ever raises."""

import paddle
from paddle import nn

paddle.seed(0)
model = nn.Embedding(50, 2, padding_idx=0)
# fixed: model = nn.Embedding(51, 2, padding_idx=0)
# alike: model = nn.Embedding(51, 2, padding_idx=50)
with paddle.no_grad():
    print(model(paddle.to_tensor([[3, 50, 0]])).shape)
    # expect: index/vocabulary | id 50 | 50 rows | does not check
