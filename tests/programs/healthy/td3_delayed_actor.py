"""TD3: targets follow by Polyak averaging, the actor steps every other time, and critic gradients from the actor loss are rightly dropped."""

import hashlib

import torch
import torch.nn.functional as F
from torch import nn


def digest(*modules):
    raw = b"".join(p.detach().float().numpy().tobytes() for m in modules for p in m.parameters())
    return hashlib.sha256(raw).hexdigest()


def mlp(inputs, *tail):
    return nn.Sequential(nn.Linear(inputs, 32), nn.ReLU(), nn.Linear(32, 1), *tail)


def main():
    torch.manual_seed(714)
    actor, critics = mlp(1, nn.Tanh()), nn.ModuleList([mlp(2), mlp(2)])
    slow_actor, slow_critics = mlp(1, nn.Tanh()), nn.ModuleList([mlp(2), mlp(2)])
    slow_actor.load_state_dict(actor.state_dict())
    slow_critics.load_state_dict(critics.state_dict())
    actor_opt, critic_opt = (
        torch.optim.Adam(actor.parameters(), 1e-3),
        torch.optim.Adam(critics.parameters(), 3e-3),
    )
    for step in range(200):
        state = torch.randn(64, 1)
        with torch.no_grad():
            action = (actor(state) + 0.3 * torch.randn(64, 1)).clamp(-1, 1)
            after = 0.9 * state + 0.3 * action
            following = (slow_actor(after) + (0.2 * torch.randn(64, 1)).clamp(-0.5, 0.5)).clamp(
                -1, 1
            )
            target = -after.square() + 0.9 * torch.min(
                *[q(torch.cat([after, following], 1)) for q in slow_critics]
            )
        loss = sum(F.mse_loss(q(torch.cat([state, action], 1)), target) for q in critics)
        critic_opt.zero_grad()
        loss.backward()
        critic_opt.step()
        if step % 2:
            actor_opt.zero_grad()
            (-critics[0](torch.cat([state, actor(state)], 1)).mean()).backward()
            actor_opt.step()
            for slow, fast in ((slow_actor, actor), (slow_critics, critics)):
                for s, f in zip(slow.parameters(), fast.parameters()):
                    s.data.lerp_(f.data, 0.005)
    print(f"critic loss {loss.item():.4f}")
    print(digest(actor, critics))


if __name__ == "__main__":
    main()
