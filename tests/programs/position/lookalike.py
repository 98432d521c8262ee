"""The input is longer than the table, but the excess is padding."""

import torch
from transformers import RobertaConfig, RobertaModel

torch.manual_seed(0)
config = RobertaConfig(
    vocab_size=20,
    hidden_size=8,
    num_hidden_layers=1,
    num_attention_heads=1,
    intermediate_size=8,
    max_position_embeddings=18,
    type_vocab_size=1,
)
model = RobertaModel(config)

ids = torch.randint(3, 20, (2, 18))
ids[:, 16:] = config.pad_token_id
print(model(ids).last_hidden_state.sum().item())
