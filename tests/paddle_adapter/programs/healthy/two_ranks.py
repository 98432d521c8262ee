"""DataParallel on gloo, over the loopback interface."""

import os
import socket
import sys

import paddle
from toy import Net, batch, train

with socket.socket() as probe:
    probe.bind(("127.0.0.1", 0))
    port = probe.getsockname()[1]
child = os.fork()
rank, endpoints = int(not child), [f"127.0.0.1:{port}", f"127.0.0.1:{port + 1}"]
os.environ.update(
    PADDLE_TRAINER_ID=str(rank),
    PADDLE_TRAINERS_NUM="2",
    PADDLE_TRAINER_ENDPOINTS=",".join(endpoints),
    PADDLE_CURRENT_ENDPOINT=endpoints[rank],
    PADDLE_MASTER=endpoints[0],
    PADDLE_DISTRI_BACKEND="gloo",
    GLOO_SOCKET_IFNAME="lo",
)
if rank:
    sys.stdout = open(os.devnull, "w")  # noqa: SIM115
    batch()  # So that the ranks see different data.
paddle.distributed.init_parallel_env()
model = paddle.DataParallel(Net())
train(model, paddle.optimizer.Adam(0.01, parameters=model.parameters()), 8)
if rank:
    sys.exit()
assert os.waitpid(child, 0)[1] == 0
