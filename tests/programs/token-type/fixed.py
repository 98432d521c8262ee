"""All token types are 0."""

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

segments = torch.tensor([[0, 0, 0, 0, 0]])
print(model(torch.randint(3, 20, (1, 5)), token_type_ids=segments).last_hidden_state.sum().item())
