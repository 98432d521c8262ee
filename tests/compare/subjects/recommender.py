"""A two-tower recommender on a batch of 64 users; item 0 pads the histories."""

import torch
from torch import nn
from torch.nn import functional as F

ITEMS, WIDTH, HISTORY, USERS = 300, 32, 12, 64


class ItemTower(nn.Module):
    def __init__(self):
        super().__init__()
        self.table = nn.Embedding(ITEMS, WIDTH)
        self.mlp = nn.Sequential(nn.Linear(WIDTH, WIDTH), nn.ReLU(), nn.Linear(WIDTH, WIDTH))

    def forward(self, items):
        return F.normalize(self.mlp(self.table(items)), dim=-1)


class Taste(nn.Module):
    def __init__(self):
        super().__init__()
        self.table = nn.Embedding(ITEMS, WIDTH, padding_idx=0)

    def forward(self, history):
        return F.normalize(self.table(history).sum(1), dim=-1)


class UserTower(nn.Module):
    def __init__(self):
        super().__init__()
        self.taste = Taste()
        self.profile = nn.Linear(6, WIDTH)
        self.mlp = nn.Sequential(nn.Linear(2 * WIDTH, WIDTH), nn.ReLU(), nn.Linear(WIDTH, WIDTH))

    def forward(self, history, profile):
        joined = torch.cat((self.taste(history), self.profile(profile)), dim=-1)
        return F.normalize(self.mlp(joined), dim=-1)


class Recommender(nn.Module):
    def __init__(self):
        super().__init__()
        self.item_tower, self.user_tower = ItemTower(), UserTower()

    def forward(self, history, profile, candidates):
        items = self.item_tower(candidates)
        return (20 * self.user_tower(history, profile) @ items.T).softmax(-1)


def build():
    torch.manual_seed(0)
    model = Recommender().eval()
    lengths = torch.randint(1, HISTORY + 1, (USERS, 1))
    lengths[41] = 0
    history = torch.randint(1, ITEMS, (USERS, HISTORY)) * (torch.arange(HISTORY) < lengths)
    return model, {
        "history": history,
        "profile": torch.randn(USERS, 6),
        "candidates": torch.arange(1, 51),
    }
