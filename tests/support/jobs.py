"""One data-parallel training script with named lines to swap, and ways to run it on gloo."""

from support.harness import ROOT, execute, firstfault, swapped, warm_firstfault, warm_python

SCRIPT = """\
import contextlib, datetime, os, sys, time
import torch, torch.distributed as dist, torch.nn.functional as F
from torch import nn
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel as DDP
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset
dist.init_process_group("gloo", timeout=datetime.timedelta(seconds=120))  # init
rank, size = dist.get_rank(), dist.get_world_size()
torch.manual_seed(0)
inputs, labels = torch.rand(48 * size, 6) + 0.1, torch.randint(3, (48 * size,))
pass  # data
dataset = TensorDataset(inputs, labels)
sampler = DistributedSampler(dataset)  # sampler
loader = DataLoader(dataset, batch_size=8, sampler=sampler)  # loader
net = nn.Sequential(nn.Linear(6, 12), nn.Tanh(), nn.Dropout(0.1), nn.Linear(12, 3))  # net
model = DDP(net)  # wrap
optimizer = torch.optim.Adam(model.parameters(), lr=0.01)  # optimizer
step = 0
for epoch in range(2):  # epochs
    sampler.set_epoch(epoch)  # shuffle
    for x, y in loader:  # loop
        optimizer.zero_grad()
        loss = F.cross_entropy(model(x), y)  # forward
        loss.backward()  # backward
        optimizer.step()  # update
        step += 1
        pass  # after
    pass  # between
weights = [getattr(p, "full_tensor", p.detach)() for p in net.parameters()]  # end
os.write(1, f"{os.path.basename(__file__)} {rank} {[w.double().sum().item() for w in weights]}\\n".encode())
dist.barrier()  # leave
dist.destroy_process_group()
"""
SHARD = "fully_shard(net[0]); fully_shard(net[3]); model = fully_shard(net)"
LOOPBACK = {"GLOO_SOCKET_IFNAME": "lo"}


def script(**lines):
    return swapped(SCRIPT, **lines)


def torchrun(ranks, *options):
    where = options or ("--standalone", "--local-addr=127.0.0.1")
    return ["torchrun", *where, f"--nproc-per-node={ranks}", "train.py"]


def watch_torchrun(folder, text, ranks, *options):
    (folder / "train.py").write_text(text)
    return firstfault(folder, "run", "--out", "out", *options, "--", *torchrun(ranks), **LOOPBACK)


def forked(folder, scripts, ranks, *options, watched=True):
    """Several jobs in one run. A finding's file tells which one it is about."""
    folder.mkdir(exist_ok=True)
    for name, text in scripts.items():
        (folder / f"{name}.py").write_text(text)
    launcher = ROOT / "tests/support/forking_launcher.py"
    command = [warm_python(), launcher, ranks, *(f"{name}.py" for name in scripts)]
    watching = [*warm_firstfault(), "run", "--out", "out", *options, "--"] if watched else []
    return execute([*watching, *command], folder, **LOOPBACK)


def alarms_of(run, name):
    assert run.report["environment"]["internal_error"] is None
    return [f for f in run.alarms if (f["location"] or {}).get("file") == f"{name}.py"]


def weights_of(run, name):
    """What each rank printed at its end."""
    lines = (line.split(" ", 2) for line in run.stdout.splitlines())
    return {int(parts[1]): parts[2] for parts in lines if parts[0] == f"{name}.py"}
