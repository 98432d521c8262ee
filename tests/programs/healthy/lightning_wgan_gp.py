"""WGAN-GP with manual optimisation: critic gradients left by the generator are discarded on purpose, and minibatch deviation mixes samples by design."""

import hashlib

import lightning as L
import torch
from torch import nn
from torch.utils.data import DataLoader


def digest(*modules):
    raw = b"".join(p.detach().float().numpy().tobytes() for m in modules for p in m.parameters())
    return hashlib.sha256(raw).hexdigest()


class Critic(nn.Module):
    def __init__(self):
        super().__init__()
        self.body = nn.Sequential(nn.Linear(2, 32), nn.LeakyReLU(0.2))
        self.head = nn.Sequential(nn.Linear(33, 32), nn.Tanh(), nn.Linear(32, 1, bias=False))

    def forward(self, x):
        h = self.body(x)
        spread = (h.var(0) + 1e-8).sqrt().mean().expand(len(h), 1)
        return self.head(torch.cat([h, spread], 1))


class WGAN(L.LightningModule):
    def __init__(self):
        super().__init__()
        self.automatic_optimization = False
        self.generator = nn.Sequential(nn.Linear(4, 32), nn.ReLU(), nn.Linear(32, 2))
        self.critic = Critic()

    def training_step(self, real, index):
        g_opt, c_opt = self.optimizers()
        fake = self.generator(torch.randn(len(real), 4)).detach()
        mixed = torch.lerp(real, fake, torch.rand(len(real), 1)).requires_grad_()
        (slope,) = torch.autograd.grad(self.critic(mixed).sum(), mixed, create_graph=True)
        loss = (
            self.critic(fake).mean()
            - self.critic(real).mean()
            + 10 * (slope.norm(dim=1) - 1).square().mean()
        )
        c_opt.zero_grad()
        self.manual_backward(loss)
        c_opt.step()
        if index % 5 == 4:
            g_opt.zero_grad()
            self.manual_backward(-self.critic(self.generator(torch.randn(len(real), 4))).mean())
            self.clip_gradients(g_opt, gradient_clip_val=1.0, gradient_clip_algorithm="norm")
            g_opt.step()

    def configure_optimizers(self):
        return [
            torch.optim.Adam(m.parameters(), lr=1e-3, betas=(0.0, 0.9))
            for m in (self.generator, self.critic)
        ]


L.seed_everything(699)
model = WGAN()
L.Trainer(
    max_epochs=4,
    accelerator="cpu",
    logger=False,
    enable_checkpointing=False,
    enable_progress_bar=False,
    enable_model_summary=False,
).fit(model, DataLoader(torch.randn(640, 2) * 0.5 + 2, batch_size=32, shuffle=True))
print(digest(model))
