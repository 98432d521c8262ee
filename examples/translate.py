"""A small translator whose cost falls, and then turns NaN.

Run it with `python examples/translate.py`, then with `firstfault run examples/translate.py`.
"""

import torch
import torch.nn.functional as F
from torch import nn

WORDS, WIDTH = 12, 96


class Translator(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed = nn.Embedding(WORDS, WIDTH)
        self.encoder = nn.GRU(WIDTH, WIDTH, batch_first=True)
        self.decoder = nn.GRUCell(WIDTH, WIDTH)
        self.readout = nn.Linear(WIDTH, WORDS)
        nn.init.normal_(self.decoder.weight_hh)

    def forward(self, source, previous):
        state, states = self.encoder(self.embed(source))[1][0], []
        for word in self.embed(previous).unbind(1):
            state = self.decoder(word, state)
            states.append(state)
        return self.readout(torch.stack(states, 1))


torch.manual_seed(0)
model = Translator()
optimizer = torch.optim.Adam(model.parameters(), lr=1e-2)
for step in range(41):
    source = torch.randint(1, WORDS, (16, 400 if step == 24 else 3 + step % 4))
    target = source.flip(1)
    logits = model(source, F.pad(target[:, :-1], (1, 0)))
    cost = F.cross_entropy(logits.flatten(0, 1), target.flatten())
    optimizer.zero_grad()
    cost.backward()
    nn.utils.clip_grad_norm_(model.parameters(), 1.0)
    optimizer.step()
    if step % 10 == 0:
        print(f"step {step} cost {cost.item():.3f}")
