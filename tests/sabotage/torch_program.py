"""Meets every kind of hook that we put into PyTorch."""

import sys

import torch
import torch.nn.functional as F
from planting import sabotage
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

FUSED = "--fused" in sys.argv
CARRIERS = """
    hooks.call_module hooks.forward hooks.apply_function hooks.scale_loss hooks.unscale_untaped
    hooks.step_or_skip hooks.zero_grad hooks.clip hooks._noting hooks.register_parameter
    hooks.swap_tensors hooks.empty_cache hooks.listened private.in_compiled_code process.relay_from
    outermost.tape_module outermost.tape_call outermost.tape_gradient_edit
    recorder.__torch_function__ recorder._record python_functions.handle_torch_function
    recorder.enter recorder.leave watcher.before_read
    stepping.profile_hook_step stepping.create_optimizer stepping.untaped_step stepping.checked_step
    updates.step updates._checked updates.checked_closure updates.skipped updates._gate
    latch.prepare latch.poll latch.make_room latch.settle latch._judge_oldest
    observer.__torch_function__ observer.outermost observer.module observer.custom_function
    observer.unseen auditor.tell auditor._each
    loaders.__init__ loaders.note_loader loaders._reset loaders._next_index loaders.__next__
    index_guard.guarded index_guard.settle private.proceed
"""


class Double(torch.autograd.Function):
    forward = staticmethod(lambda context, x: 2 * x)
    backward = staticmethod(lambda context, gradient: 2 * gradient)


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.norm = nn.Embedding(5, 4), nn.BatchNorm1d(4)
        self.attend = nn.MultiheadAttention(4, 1, batch_first=True)

    def forward(self, ids):
        x = self.embed(ids)
        return self.norm(Double.apply(self.attend(x, x, x)[0].mean(1)))


def train():
    torch.manual_seed(0)
    model, head = Model(), nn.Linear(4, 3)
    model.load_state_dict(Model().state_dict())
    parameters = [*model.parameters(), *head.parameters()]
    optimizer = torch.optim.SGD(parameters, lr=0.1, fused=FUSED)
    schedule = torch.optim.lr_scheduler.StepLR(optimizer, 5)
    scaler = torch.amp.GradScaler("cpu")
    data = TensorDataset(torch.randint(5, (16, 3)), torch.randint(3, (16,)))
    for epoch in range(2):
        model.train()
        for ids, labels in DataLoader(data, batch_size=4 - 2 * epoch, shuffle=True):

            def closure(ids=ids, labels=labels, epoch=epoch):
                optimizer.zero_grad()
                loss = F.cross_entropy(head(Double.apply(model(ids))), labels)
                (loss if epoch else scaler.scale(loss)).backward()
                return loss

            if epoch:
                loss = optimizer.step(closure)
            else:
                loss = closure()
                scaler.unscale_(optimizer)
                nn.utils.clip_grad_norm_((p for p in parameters), 1.0)
                scaler.step(optimizer)
                scaler.update()
            schedule.step()
        if epoch:
            torch.cuda.empty_cache()
        model.eval()
        with torch.no_grad():
            score = head(model(ids)).argmax(1).sum().item() + loss.item()
    return [score, *(p.tolist() for p in parameters), torch.rand(1).item()]


torch.optim.SGD([nn.Parameter(torch.ones(1))])  # The first one imports much.
sabotage(
    train, CARRIERS, only=("updates._gate", "latch", "index_guard", "watcher") if FUSED else ""
)
