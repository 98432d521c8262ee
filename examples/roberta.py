"""Fine-tune a tiny RoBERTa that has roberta-base's tables of positions and token types.

Each of the options brings in a fault, and so does leaving out `--block-size`.
"""

import argparse

import torch
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast, RobertaConfig, RobertaForMaskedLM

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--block-size", type=int, help="words in a block (the tokenizer's limit)")
parser.add_argument("--pairs", action="store_true", help="give the second half token type 1")
parser.add_argument("--evaluate", action="store_true", help="print a perplexity at the end")
options = parser.parse_args()

torch.manual_seed(0)
vocabulary = ["<s>", "<pad>", "</s>", "<mask>", *"abcdefghijklmnop"]
words = Tokenizer(models.WordLevel({word: n for n, word in enumerate(vocabulary)}, "<pad>"))
words.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
special = {"bos_token": "<s>", "pad_token": "<pad>", "eos_token": "</s>", "mask_token": "<mask>"}
tokenizer = PreTrainedTokenizerFast(tokenizer_object=words, **special)
config = RobertaConfig(
    vocab_size=len(vocabulary),
    hidden_size=16,
    num_hidden_layers=1,
    num_attention_heads=1,
    intermediate_size=32,
    max_position_embeddings=514,
    type_vocab_size=1,
)
model = RobertaForMaskedLM(config)
optimizer = torch.optim.AdamW(model.parameters(), lr=1e-2)
block_size = options.block_size or tokenizer.model_max_length


def block():
    text = " ".join(vocabulary[n] for n in torch.randint(4, len(vocabulary), (600,)))
    ids = tokenizer(text)["input_ids"][:block_size]
    return torch.tensor([[tokenizer.bos_token_id, *ids, tokenizer.eos_token_id]])


for _ in range(10):
    tokens = block()
    chosen = torch.rand(tokens.shape) < 0.15
    inputs = tokens.masked_fill(chosen, tokenizer.mask_token_id)
    types = (torch.arange(tokens.shape[1]) > 250)[None].long() if options.pairs else None
    loss = model(inputs, token_type_ids=types, labels=tokens.masked_fill(~chosen, -100)).loss
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
print(f"loss {loss.item():.3f}")

if options.evaluate:
    model.eval()
    with torch.no_grad():
        losses = [model(tokens, labels=tokens).loss for tokens in (block(), block())]
    print(f"perplexity {torch.stack(losses).mean().exp().item():.2f}")
