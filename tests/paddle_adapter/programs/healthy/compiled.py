"""Both translators, and a model that is exported and loaded again."""

import paddle
from toy import Net, batch, train

for full_graph in (True, False):
    model = paddle.jit.to_static(Net(), full_graph=full_graph)
    train(model, paddle.optimizer.Adam(0.01, parameters=model.parameters()), 3)
exported = Net()
paddle.jit.save(exported, "exported", [paddle.static.InputSpec([None, 8])])
print(paddle.jit.load("exported")(batch()[0]).numpy())
