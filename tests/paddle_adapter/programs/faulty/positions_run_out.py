import paddle
from paddle import nn

paddle.seed(0)
positions = nn.Embedding(16, 4)
# fixed: positions = nn.Embedding(32, 4)
print(positions(paddle.arange(20).unsqueeze(0)).shape)
# expect: index/position | 20 tokens | to 16 tokens
