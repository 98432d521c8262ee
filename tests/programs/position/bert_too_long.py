"""BERT gets more tokens than positions, and complains of two sizes."""

import torch
from transformers import BertConfig, BertModel

torch.manual_seed(0)
config = BertConfig(
    vocab_size=20,
    hidden_size=8,
    num_hidden_layers=1,
    num_attention_heads=1,
    intermediate_size=8,
    max_position_embeddings=16,
)
ids = torch.randint(20, (2, 21))
BertModel(config)(ids, token_type_ids=torch.zeros_like(ids))
