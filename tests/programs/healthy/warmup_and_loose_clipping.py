"""Transformers Trainer: warm-up starts at learning rate 0 and the clipping limit is never reached.

The labels equal the inputs, which is right here: this model shifts them itself.
"""

import hashlib
import tempfile

import torch
from transformers import LlamaConfig, LlamaForCausalLM, Trainer, TrainingArguments, set_seed

set_seed(106)
VOCAB = 32
first = torch.randint(0, VOCAB, (1280, 1))
hops = torch.randint(1, 4, (1280, 11))
corpus = torch.cat([first, hops], dim=1).cumsum(dim=1) % VOCAB
dataset = [{"input_ids": row, "labels": row} for row in corpus]

config = LlamaConfig(
    vocab_size=VOCAB,
    hidden_size=32,
    intermediate_size=64,
    num_hidden_layers=1,
    num_attention_heads=2,
    max_position_embeddings=16,
)
model = LlamaForCausalLM(config)

with tempfile.TemporaryDirectory() as workdir:
    args = TrainingArguments(
        workdir,
        max_steps=80,
        per_device_train_batch_size=16,
        learning_rate=1e-2,
        warmup_steps=30,
        max_grad_norm=100.0,
        logging_steps=20,
        save_strategy="no",
        report_to=[],
        use_cpu=True,
        disable_tqdm=True,
    )
    Trainer(model=model, args=args, train_dataset=dataset).train()

raw = b"".join(p.detach().numpy().tobytes() for p in model.parameters())
print(hashlib.sha256(raw).hexdigest())
