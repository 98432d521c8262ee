"""The sentinel is passed as the length to pad to."""

import torch
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast

torch.manual_seed(0)
backend = Tokenizer(
    models.WordLevel({word: n for n, word in enumerate(["<s>", "<pad>", "</s>", "a", "b"])}, "<s>")
)
backend.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
tokenizer = PreTrainedTokenizerFast(tokenizer_object=backend, pad_token="<pad>")

tokenizer("a b", padding="max_length", max_length=tokenizer.model_max_length)
