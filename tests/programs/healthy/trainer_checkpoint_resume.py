"""Transformers Trainer with accumulation and evaluation, stopped half-way and resumed in a new Trainer.

Resuming replaces weights, optimizer state and random state, and passes over batches without training.
"""

import hashlib

import torch
from transformers import (
    BertConfig,
    BertForTokenClassification,
    PrinterCallback,
    Trainer,
    TrainerCallback,
    TrainingArguments,
    set_seed,
)

set_seed(202)
config = BertConfig(
    vocab_size=40,
    hidden_size=32,
    num_hidden_layers=1,
    num_attention_heads=2,
    intermediate_size=64,
    max_position_embeddings=12,
    num_labels=3,
)


def sentence():
    mask = torch.arange(12) < torch.randint(5, 13, ())
    ids = torch.randint(1, 40, (12,)) * mask
    return {
        "input_ids": ids,
        "attention_mask": mask.long(),
        "labels": (ids % 3).masked_fill(~mask, -100),
    }


class TimeIsUp(TrainerCallback):
    def on_step_end(self, args, state, control, **kwargs):
        control.should_training_stop = state.global_step == 8


def make_trainer(*callbacks):
    arguments = TrainingArguments(
        "checkpoints",
        max_steps=20,
        per_device_train_batch_size=4,
        gradient_accumulation_steps=3,
        learning_rate=1e-2,
        warmup_steps=3,
        eval_strategy="steps",
        eval_steps=4,
        save_steps=4,
        load_best_model_at_end=True,
        use_cpu=True,
        disable_tqdm=True,
        report_to=[],
        seed=202,
    )
    trainer = Trainer(
        BertForTokenClassification(config),
        arguments,
        train_dataset=rows[:130],
        eval_dataset=rows[130:],
        callbacks=list(callbacks),
    )
    trainer.remove_callback(PrinterCallback)
    return trainer


rows = [sentence() for _ in range(160)]
make_trainer(TimeIsUp()).train()
trainer = make_trainer()
trainer.train(resume_from_checkpoint="checkpoints/checkpoint-8")
for entry in trainer.state.log_history:
    if "eval_loss" in entry:
        print(f"step {entry['step']} evaluation loss {entry['eval_loss']:.5f}")

raw = b"".join(p.detach().numpy().tobytes() for p in trainer.model.parameters())
print(hashlib.sha256(raw).hexdigest())
