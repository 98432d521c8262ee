"""Both translators, and a model that is exported and loaded again."""

import paddle
from paddle import matmul, to_tensor
from toy import Net, batch, train

for full_graph in (True, False):
    model = paddle.jit.to_static(Net(), full_graph=full_graph)
    train(model, paddle.optimizer.Adam(0.01, parameters=model.parameters()), 3)


@paddle.jit.to_static
def with_a_break(x):
    """Its names were bound to our wrappers, which the translator now meets."""
    gram = matmul(x, x.T) * to_tensor(2.0)
    return gram.sum() if gram.numpy()[0, 0] > 0 else gram.mean()


print(with_a_break(batch()[0]).item())
exported = Net()
paddle.jit.save(exported, "exported", [paddle.static.InputSpec([None, 8])])
print(paddle.jit.load("exported")(batch()[0]).numpy())
