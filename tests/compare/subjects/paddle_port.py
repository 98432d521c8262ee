"""A small encoder in PyTorch, and its port to Paddle. `mistake` plants one fault in the port."""

import paddle
import torch

WIDTH, WORDS, DEPTH = 16, 30, 2


class Block(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.norm = torch.nn.LayerNorm(WIDTH)
        self.qkv, self.out = torch.nn.Linear(WIDTH, 3 * WIDTH), torch.nn.Linear(WIDTH, WIDTH)

    def forward(self, x):
        q, k, v = self.qkv(self.norm(x)).chunk(3, -1)
        mixed = torch.nn.functional.scaled_dot_product_attention(q, k, v)
        return x + torch.nn.functional.gelu(self.out(mixed))


class Layer(paddle.nn.Layer):
    def __init__(self, block, mistake):
        super().__init__()
        self.mistake = mistake
        self.before = paddle.nn.LayerNorm(WIDTH, epsilon=9e-4 if mistake == "eps" else 1e-5)
        self.spread = linear(block.qkv)
        self.merge = linear(block.out, transpose=mistake != "square")

    def forward(self, x):
        q, k, v = paddle.split(self.spread(self.before(x)), 3, axis=-1)
        scores = paddle.matmul(q, k, transpose_y=True)
        scores /= WIDTH**0.5
        hidden = self.merge(paddle.nn.functional.softmax(scores) @ v)
        return x + (hidden if self.mistake == "no gelu" else paddle.nn.functional.gelu(hidden))


def linear(source, transpose=True):
    layer = paddle.nn.Linear(source.in_features, source.out_features)
    layer.weight.set_value(
        (source.weight.T if transpose else source.weight).detach().numpy().copy()
    )
    layer.bias.set_value(source.bias.detach().numpy())
    return layer


def original():
    torch.manual_seed(0)
    blocks = [Block() for _ in range(DEPTH)]
    model = torch.nn.Sequential(
        torch.nn.Embedding(WORDS, WIDTH), *blocks, torch.nn.Linear(WIDTH, 5)
    )
    return model.eval(), (torch.randint(WORDS, (2, 7)),)


def port(mistake=None):
    source, (tokens,) = original()
    words = paddle.nn.Embedding(WORDS, WIDTH)
    words.weight.set_value(source[0].weight.detach().numpy())
    layers = [Layer(block, mistake) for block in source[1:-1]]
    model = paddle.nn.Sequential(words, *layers, linear(source[-1]))
    model.eval()
    return model, (paddle.to_tensor(tokens.numpy()),)
