"""Evaluation takes the argmax of NaN scores, and prints only an accuracy."""

import torch
from torch import nn

torch.manual_seed(0)


class Pooled(nn.Module):
    def __init__(self):
        super().__init__()
        self.head = nn.Linear(4, 3)

    def forward(self, x, mask):
        return self.head((x * mask[..., None]).sum(dim=1) / mask.sum(dim=1, keepdim=True))


model, right = Pooled().eval(), 0
with torch.inference_mode():
    for batch in range(10):
        mask = torch.ones(8, 5)
        mask[3] = batch != 6
        right += (model(torch.randn(8, 5, 4), mask).argmax(dim=1) == 0).sum().item()
print(right / 80)
