"""Inference takes nn.TransformerEncoder's fused path, whose bits differ from the ordinary one's.

PyTorch leaves that path silently if it sees a hook on a layer or an active torch function mode.
"""

import hashlib

import torch
from torch import nn

torch.manual_seed(201)
PAD, VOCAB, LENGTH = 0, 30, 12
embed = nn.Embedding(VOCAB, 32, padding_idx=PAD)
encoder = nn.TransformerEncoder(nn.TransformerEncoderLayer(32, 4, 64, batch_first=True), 2)
top = nn.TransformerEncoderLayer(32, 4, 64, batch_first=True, norm_first=True)
head = nn.Linear(32, 2)
model = nn.ModuleList([embed, encoder, top, head])
optimizer = torch.optim.AdamW(model.parameters(), lr=3e-3)


def batch(count):
    lengths = torch.randint(3, LENGTH + 1, (count, 1))
    ids = torch.randint(1, VOCAB, (count, LENGTH)).masked_fill(torch.arange(LENGTH) >= lengths, PAD)
    return ids, (ids == 7).any(dim=1).long()


def classify(ids):
    padding = ids == PAD
    states = top(encoder(embed(ids), src_key_padding_mask=padding), src_key_padding_mask=padding)
    return head(states.masked_fill(padding[..., None], -torch.inf).amax(dim=1)), states


held_out, answers = batch(128)
digest = hashlib.sha256()
for epoch in range(4):
    model.train()
    for _ in range(15):
        ids, labels = batch(32)
        loss = nn.functional.cross_entropy(classify(ids)[0], labels)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
    model.eval()
    with torch.inference_mode():
        logits, states = classify(held_out)
        # Attention of the first layer, called the way many visualisation scripts call it.
        tokens = embed(held_out)
        mixed, weights = encoder.layers[0].self_attn.forward(
            tokens, tokens, tokens, held_out == PAD
        )
    print(
        f"epoch {epoch} accuracy {(logits.argmax(1) == answers).float().mean():.3f} peak {weights.max():.4f}"
    )
    digest.update(states.numpy().tobytes() + mixed.numpy().tobytes())
print(digest.hexdigest())
