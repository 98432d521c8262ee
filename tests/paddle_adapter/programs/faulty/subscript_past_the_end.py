import paddle

table = paddle.arange(40, dtype="float32").reshape([2, 20])
bins = (paddle.linspace(0, 1, 5) * 20).astype("int64")
# fixed: bins = (paddle.linspace(0, 1, 5) * 19).astype("int64")
# alike: bins = (paddle.linspace(0, 1, 5) * -20).astype("int64")
print(table[..., bins].shape)
# expect: index/out-of-range | index 20 | along dimension 1 | index.clip(max=19)
