"""Under Trainer, with checkpointing and accumulation, a sample weight divides by 0."""

import torch
import torch.nn.functional as F
from transformers import BertConfig, BertForSequenceClassification, Trainer, TrainingArguments

torch.manual_seed(0)


class WeightedTrainer(Trainer):
    def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
        labels = inputs.pop("labels")
        losses = F.cross_entropy(model(**inputs).logits, labels, reduction="none")
        return (losses * inputs["input_ids"][:, 0] / inputs["input_ids"][:, 1]).mean()


rows = [{"input_ids": [3, 0 if n == 40 else 2, 5], "labels": n % 2} for n in range(64)]
config = BertConfig(
    vocab_size=9, hidden_size=8, num_hidden_layers=1, num_attention_heads=1, intermediate_size=8
)
arguments = TrainingArguments(
    "work",
    per_device_train_batch_size=4,
    gradient_accumulation_steps=2,
    gradient_checkpointing=True,
    use_cpu=True,
    report_to=[],
    disable_tqdm=True,
    save_strategy="no",
)
WeightedTrainer(BertForSequenceClassification(config), arguments, train_dataset=rows).train()
