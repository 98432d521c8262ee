"""The tokenizer is told the limit."""

import torch
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast, RobertaConfig, RobertaModel

torch.manual_seed(0)
backend = Tokenizer(
    models.WordLevel({word: n for n, word in enumerate(["<s>", "<pad>", "</s>", "a", "b"])}, "<s>")
)
backend.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
tokenizer = PreTrainedTokenizerFast(tokenizer_object=backend, pad_token="<pad>")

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

tokenizer.model_max_length = 16
block_size = tokenizer.model_max_length
ids = tokenizer("a b " * 20)["input_ids"][:block_size]
print(model(torch.tensor([ids])).last_hidden_state.sum().item())
