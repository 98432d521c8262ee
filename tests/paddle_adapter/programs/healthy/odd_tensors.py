"""Sparse gradients, recomputation, writes through views, a carried state, threads and pickles."""

import pickle
import threading

import paddle
import paddle.nn.functional as F
from paddle import nn
from paddle.distributed.fleet.utils import recompute
from toy import Net, batch

table, cell, model = nn.Embedding(9, 8, sparse=True), nn.GRU(8, 8), Net()
parameters = [*table.parameters(), *cell.parameters(), *model.parameters()]
optimizer = paddle.optimizer.Adam(0.01, parameters=parameters, lazy_mode=True)
state, totals = None, paddle.zeros([2, 4])
for _ in range(8):
    ids = batch(12)[1].reshape([4, 3])
    outputs, state = cell(table(ids), state)
    state = state.detach()
    scores = recompute(model, outputs[:, -1])
    scores[0, 0] = 0
    totals[1].add_(scores.detach().sum(0))
    F.cross_entropy(scores[ids[:, 0] >= 0], ids[:, 0]).backward()
    optimizer.step()
    optimizer.clear_grad(set_to_zero=False)
    reader = threading.Thread(target=lambda: print((totals * 2).numpy()))
    reader.start()
    reader.join()
print(pickle.loads(pickle.dumps(paddle.matmul))(totals, totals.T).tolist())
print(paddle.fft.fft(totals).abs().sum().item(), totals.to_sparse_coo(2).to_dense().shape)
