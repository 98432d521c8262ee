"""A Paddle translator whose clipping reaches no parameter, and whose gradient then overflows."""

import numpy as np
import paddle
import paddle.nn.functional as F
from paddle import nn

WORDS, WIDTH = 24, 96
paddle.seed(1)
rng = np.random.default_rng(1)
lexicon = rng.permutation(WORDS)


class Translator(nn.Layer):
    def __init__(self):
        super().__init__()
        init = nn.initializer.Normal(std=1.0)
        self.source = nn.Embedding(WORDS, WIDTH, weight_attr=init)
        self.target = nn.Embedding(WORDS, WIDTH)
        self.recur = nn.Linear(WIDTH, WIDTH, weight_attr=init)
        self.out = nn.Linear(2 * WIDTH, WORDS)

    def forward(self, source, previous):
        context = self.source(source)
        state, states = paddle.zeros([len(source), WIDTH]), []
        for word in (context + self.target(previous)).unbind(1):
            state = paddle.tanh(word + self.recur(state))
            states.append(state)
        return self.out(paddle.concat([paddle.stack(states, 1), context], -1))


class Batches(paddle.io.Dataset):
    def __init__(self, longest):
        self.lengths = [*rng.integers(6, 15, 9), longest]

    def __len__(self):
        return len(self.lengths)

    def __getitem__(self, index):
        source = rng.integers(0, WORDS, (8, self.lengths[index]))
        return source, np.pad(lexicon[source][:, :-1], ((0, 0), (1, 0))), lexicon[source]


model = Translator()
optimizer = paddle.optimizer.Adam(2e-3, parameters=model.parameters())
optimizer.grad_clip = nn.ClipGradByGlobalNorm(5.0)
for longest in (14, 260, 14):
    for source, previous, target in paddle.io.DataLoader(Batches(longest), batch_size=None):
        cost = F.cross_entropy(model(source, previous).flatten(0, 1), target.flatten())
        cost.backward()
        optimizer.step()
        optimizer.clear_grad()
    print(f"last cost {float(cost):.3f}")
