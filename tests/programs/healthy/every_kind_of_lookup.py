"""Valid indices of every kind: negative, empty, ignored, expanded, masks and meta tensors."""

import torch
import torch.nn.functional as F
from torch import nn

torch.manual_seed(0)
model = nn.ModuleDict(
    {
        "words": nn.Embedding(10, 4, padding_idx=0, max_norm=2.0),
        "bags": nn.EmbeddingBag(10, 4),
        "head": nn.Linear(4, 3),
    }
)
optimizer = torch.optim.AdamW(model.parameters())
for step in range(5):
    ids, labels = torch.randint(10, (6, 5)), torch.tensor([0, 2, -100, 1, 1, -100])
    order, nothing = torch.randperm(6), torch.zeros(0, dtype=torch.long)
    x = model["words"](ids).mean(dim=1) + model["bags"](ids)
    x = x[order - 6] + x.index_select(0, order) + x.gather(0, order[:, None].expand(6, 4))
    x = x.scatter_add(0, order[:, None].expand(6, 4), x).index_add(0, order, x)
    x = x + x[nothing].sum() + x[x > 0].mean() + x.take(torch.tensor([-1, 3])).sum()
    x = x.index_put((order[:2], torch.tensor([-1, 0])), torch.tensor(0.5))
    logits = model["head"](x)
    loss = F.cross_entropy(logits, labels) + F.multi_margin_loss(logits, labels.clamp_min(0))
    loss = loss + F.cross_entropy(logits.T[None, :, :, None], labels[None, :, None])
    loss = loss + (F.one_hot(labels.clamp_min(0), 3) * logits).mean()
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    print(loss.item())
with torch.inference_mode():
    print(model["words"](torch.tensor([9, 0]))[torch.tensor([-2])])
with torch.device("meta"):
    print(nn.Embedding(3, 2)(torch.tensor([7])).shape)
