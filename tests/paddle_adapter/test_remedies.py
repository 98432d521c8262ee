"""The public remedies, on Paddle's layers and tensors. Paddle stays out of pytest's own process."""

from support.harness import warm_plain

PROGRAM = """
    import collections, math
    import paddle
    import pytest
    from paddle import nn
    import firstfault

    def gradient(layer):
        x = paddle.ones([3]).requires_grad_()
        (layer(x * 1) * paddle.to_tensor([-9.0, 0.25, math.inf])).sum().backward()
        return x.grad.tolist()

    layer = nn.Identity()
    handle = firstfault.clip_error(layer, 0.5)
    assert gradient(layer) == [-0.5, 0.25, 0.5]
    handle.remove()
    assert gradient(layer) == [-9, 0.25, math.inf]

    for kind in (nn.SimpleRNN, nn.GRU, nn.LSTM):
        for time_major in (False, True):
            layer, x, results = kind(2, 4, 2, time_major=time_major), paddle.randn([19, 11, 2]), []
            for _ in range(2):
                output, _ = layer(x)
                output.square().sum().backward()
                results.append([output, *(p.grad.clone() for p in layer.parameters())])
                layer.clear_gradients()
                firstfault.clip_error(layer, 1e9)
            assert all(paddle.allclose(*pair, rtol=1e-3, atol=1e-4) for pair in zip(*results))

    x = paddle.to_tensor([[1.0, math.nan], [2.0, 3.0], [9e5, 1.0]])
    batch = {"x": x, "pair": (paddle.arange(3), "a")}
    assert firstfault.drop_bad_samples(batch)["pair"][0].tolist() == [1, 2]
    assert firstfault.drop_bad_samples(batch, limit=100)["x"].tolist() == [[2.0, 3.0]]
    assert len(firstfault.drop_bad_samples(collections.namedtuple("Batch", "x")(x)).x) == 2

    with pytest.raises(TypeError, match="expected a paddle.nn.Layer"):
        firstfault.clip_error(x, 1)
    with pytest.raises(TypeError, match="is for PyTorch"):
        firstfault.run_in_float32(layer)
    print("done")
"""


def test_remedies_accept_paddle(tmp_path):
    run = warm_plain(tmp_path, PROGRAM)

    assert run.stdout == "done\n", run.stderr
