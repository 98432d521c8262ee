"""Two DistributedDataParallel ranks on the CPU. Each option brings in one fault."""

import argparse
import datetime
import tempfile

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--hang", action="store_true", help="reduce the loss on rank 0 only")
parser.add_argument("--drift", action="store_true", help="call the model without its wrapper")
options = parser.parse_args()


def train(rank, folder):
    global wrapped  # Keep it to the end: freeing it can deadlock with gloo's thread.
    dist.init_process_group("gloo", init_method=f"file://{folder}/store", rank=rank, world_size=2)
    torch.manual_seed(rank)
    wrapped = DistributedDataParallel(nn.Linear(4, 1))
    model = wrapped.module if options.drift else wrapped
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    for _ in range(10):
        loss = model(torch.randn(8, 4)).square().mean()
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
    dist.barrier()
    if options.hang:
        dist.group.WORLD.set_timeout(datetime.timedelta(seconds=5))  # In place of 30 minutes.
        if rank == 0:
            dist.all_reduce(loss.detach())
    dist.barrier()
    dist.destroy_process_group()


with tempfile.TemporaryDirectory() as folder:
    torch.multiprocessing.start_processes(train, (folder,), nprocs=2, start_method="fork")
