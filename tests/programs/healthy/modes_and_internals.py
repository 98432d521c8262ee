"""Features of PyTorch that a watcher's modes, wrappers and references can break."""

import copy
import gc
import io
import pickle
import warnings
import weakref
from multiprocessing import shared_memory

import numpy as np
import torch
import torch.nn.functional as F
from torch import nn
from torch.overrides import TorchFunctionMode
from torch.utils.flop_counter import FlopCounterMode

torch.manual_seed(0)
model = nn.Sequential(nn.utils.parametrizations.spectral_norm(nn.Linear(4, 4)), nn.LazyLinear(2))
model(torch.randn(2, 4))
optimizer = torch.optim.Adam(model.parameters())


def step(x):
    optimizer.zero_grad()
    model(x).square().mean().backward()
    optimizer.step()


class Listing(TorchFunctionMode):
    def __torch_function__(self, func, types, args=(), kwargs=None):
        print("saw", func.__name__)
        return func(*args, **(kwargs or {}))


with Listing():
    model[1](torch.ones(4)).sum()
with FlopCounterMode(display=False) as counter:
    step(torch.randn(8, 4))
print(counter.get_total_flops())

torch.set_default_device("meta")
print(nn.Linear(2, 2)(torch.ones(2)).device)
torch.set_default_device(None)
step(torch.randn(8, 4))

block = shared_memory.SharedMemory(create=True, size=128)
step(torch.from_numpy(np.ndarray((8, 4), np.float32, block.buf)))
optimizer.zero_grad()
block.close()  # Raises while anything still refers to the buffer.
block.unlink()

torch.__future__.set_swap_module_params_on_conversion(True)
model[1].double().float()
torch.__future__.set_swap_module_params_on_conversion(False)

discarded = nn.Linear(4, 4)
discarded(torch.randn(4)).sum().backward()
alive = weakref.ref(discarded.weight)
del discarded
gc.collect()
print("freed", alive() is None)


def train_and_delete():
    """The unused layer makes the watcher look at this function's variables."""
    parts = nn.ModuleList([nn.Linear(4, 1), nn.Linear(4, 1)])
    descent = torch.optim.SGD(parts.parameters(), lr=0.1)
    for _ in range(5):
        descent.zero_grad()
        parts[0](torch.randn(4)).backward()
        descent.step()
    alive = weakref.ref(parts[0].weight)
    del parts, descent
    gc.collect()
    print("freed", alive() is None)


train_and_delete()

with warnings.catch_warnings(record=True) as caught:
    warnings.simplefilter("always")
    F.softmax(torch.ones(2, 2))
    torch.tensor(torch.ones(2))
    torch.ones(1).std()
print([(w.filename.rpartition("/")[2], w.lineno) for w in caught])

torch.save([model[1], optimizer.state_dict()], io.BytesIO())
twin = pickle.loads(pickle.dumps(copy.deepcopy(optimizer)))
twin.step()
layer = nn.TransformerEncoderLayer(8, 2, 16, batch_first=True).eval()
print(torch.jit.script(layer)(torch.randn(1, 3, 8)).sum().item())
print(torch.autograd.gradcheck(torch.sin, torch.randn(3, dtype=torch.double, requires_grad=True)))
print(torch.func.hessian(lambda x: model[1](x).square().sum())(torch.ones(4)).sum().item())
step(torch.randn(8, 4))
