"""Token type 1 goes to a table with two rows."""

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
    type_vocab_size=2,
)
model = RobertaModel(config)

segments = torch.tensor([[0, 0, 0, 1, 1]])
print(model(torch.randint(3, 20, (1, 5)), token_type_ids=segments).last_hidden_state.sum().item())
