"""Sampling overflows float16 at one late position, behind a key-value cache."""

import torch
from transformers import GPT2Config, GPT2LMHeadModel

torch.manual_seed(0)
config = GPT2Config(
    vocab_size=30, n_embd=16, n_layer=2, n_head=2, bos_token_id=None, eos_token_id=None
)
model = GPT2LMHeadModel(config).half().eval()
with torch.no_grad():
    model.transformer.wpe.weight[9, 0] = 65000
    model.transformer.h[1].mlp.c_proj.bias[0] = 2000
print(model.generate(torch.tensor([[1, 2, 3]]), max_new_tokens=12, do_sample=True))
