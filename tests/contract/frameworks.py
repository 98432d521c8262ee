"""What a scenario needs of each framework. Its program is one of these, then the shared text.

A new adapter adds its piece here, and must then pass every scenario.
"""

TORCH = """\
import torch as fw
import torch.nn.functional as F
from torch import manual_seed as seed, nn
from torch.nn import BatchNorm1d as BatchNorm
from torch.utils.data import DataLoader
def sgd(model, rate):
    return fw.optim.SGD(model.parameters(), rate)
def own_sgd(model, rate):
    return type("Own", (fw.optim.SGD,), {})(model.parameters(), rate)
def adam(model, rate, epsilon=1e-8):
    return fw.optim.Adam(model.parameters(), rate, eps=epsilon)
def scheduled(model, rate, factor):
    optimizer = fw.optim.Adam(model.parameters(), rate)
    return optimizer, fw.optim.lr_scheduler.LambdaLR(optimizer, factor)
def set_rate(optimizer, rate):
    optimizer.param_groups[0]["lr"] = rate
def clear(optimizer):
    optimizer.zero_grad()
def load(owner, state):
    owner.load_state_dict(state)
def fixed_scaler(scale):
    return fw.amp.GradScaler("cpu", init_scale=scale, backoff_factor=0.999)
def loader_of(*tensors):
    return DataLoader(fw.utils.data.TensorDataset(*tensors), batch_size=8)
"""

PADDLE = """\
import types
import paddle as fw
import paddle.nn.functional as F
from paddle import nn, seed
from paddle.io import DataLoader
from paddle.nn import BatchNorm1D as BatchNorm
def sgd(model, rate):
    return fw.optimizer.SGD(rate, parameters=model.parameters())
def own_sgd(model, rate):
    return type("Own", (fw.optimizer.SGD,), {})(rate, parameters=model.parameters())
def adam(model, rate, epsilon=1e-8):
    return fw.optimizer.Adam(rate, epsilon=epsilon, parameters=model.parameters())
def scheduled(model, rate, factor):
    schedule = fw.optimizer.lr.LambdaDecay(rate, factor)
    return fw.optimizer.Adam(schedule, parameters=model.parameters()), schedule
def set_rate(optimizer, rate):
    optimizer.set_lr(rate)
def clear(optimizer):
    optimizer.clear_grad()
def load(owner, state):
    owner.set_state_dict(state)
def fixed_scaler(scale):  # Paddle switches a scaler off unless it believes in a GPU.
    module = fw.amp.grad_scaler
    real, place = module._dygraph_tracer, types.SimpleNamespace(is_gpu_place=lambda: True)
    module._dygraph_tracer = lambda: types.SimpleNamespace(_expected_place=place)
    scaler = fw.amp.GradScaler(init_loss_scaling=scale, use_dynamic_loss_scaling=False)
    module._dygraph_tracer, module.amp_global_state().amp_dtype = real, "float16"
    return scaler
def loader_of(*tensors):
    return DataLoader(fw.io.TensorDataset(tensors), batch_size=8)
"""

PIECES = {"torch": TORCH, "paddle": PADDLE}
# Advice is given in the user's own framework.
FOREIGN_WORDS = {
    "torch": r"[Pp]addle|stop_gradient|clear_grad",
    "paddle": r"torch|PyTorch|requires_grad|zero_grad|load_state_dict|\.clamp|param_groups",
}
