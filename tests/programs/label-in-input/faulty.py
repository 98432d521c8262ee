"""A masked language model is evaluated on text that is not masked."""

import torch
from transformers import BertConfig, BertForMaskedLM

torch.manual_seed(0)
config = BertConfig(
    vocab_size=20, hidden_size=16, num_hidden_layers=1, num_attention_heads=1, intermediate_size=16
)
model = BertForMaskedLM(config)
optimizer = torch.optim.Adam(model.parameters(), lr=1e-2)


def masked(text):
    chosen = torch.rand(text.shape) < 0.3
    hidden = chosen & (torch.rand(text.shape) < 0.8)
    return {"input_ids": text.masked_fill(hidden, 1), "labels": text.masked_fill(~chosen, -100)}


for step in range(60):
    optimizer.zero_grad()
    model(**masked(torch.randint(2, 20, (32, 10)))).loss.backward()
    optimizer.step()
text = torch.randint(2, 20, (32, 10))
with torch.no_grad():
    print(model.eval()(text, labels=text).loss.exp())  # expect: once masked
