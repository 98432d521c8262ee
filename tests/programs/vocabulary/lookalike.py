"""The tokenizer is larger, but its extra token is never used."""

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
    vocab_size=len(tokenizer),
    hidden_size=8,
    num_hidden_layers=1,
    num_attention_heads=1,
    intermediate_size=8,
    max_position_embeddings=18,
    type_vocab_size=1,
)
model = RobertaModel(config)

tokenizer.add_tokens(["<image>"])

print(model(**tokenizer("a a b", return_tensors="pt")).last_hidden_state.sum().item())
