"""Meets every kind of hook that we put into Paddle."""

import paddle
from paddle import nn
from planting import sabotage

CARRIERS = """
    calls.taped calls.told calls.apply calls.__call__ calls.update calls.__next__
    recorder.run recorder.unrecorded updates.step imports.find_spec
"""


class Double(paddle.autograd.PyLayer):
    forward = staticmethod(lambda context, x: 2 * x)
    backward = staticmethod(lambda context, gradient: 2 * gradient)


def train():
    paddle.seed(0)
    model = nn.Sequential(nn.Embedding(5, 4), nn.BatchNorm1D(4), nn.Linear(4, 3))
    schedule = paddle.optimizer.lr.StepDecay(0.1, 2)
    optimizer = paddle.optimizer.SGD(schedule, model.parameters())
    data = paddle.io.TensorDataset([paddle.randint(5, shape=[12]), paddle.randint(3, shape=[12])])
    for ids, labels in paddle.io.DataLoader(data, batch_size=4, use_buffer_reader=False):
        loss = nn.functional.cross_entropy(Double.apply(model(ids)), labels)
        loss.backward()
        optimizer.step()
        optimizer.clear_grad()
        schedule.step()
    model.eval()
    with paddle.no_grad():
        score = float(model(paddle.to_tensor([0, 1])).sum()) + loss.item()
    return [score, *(parameter.tolist() for parameter in model.parameters())]


sabotage(train, CARRIERS)
