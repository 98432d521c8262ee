"""A pretrained model is fine-tuned in the mode that it was loaded in."""

import torch
from transformers import BertConfig, BertForSequenceClassification

torch.manual_seed(0)
BertForSequenceClassification(
    BertConfig(
        vocab_size=9, hidden_size=8, num_hidden_layers=1, num_attention_heads=1, intermediate_size=8
    )
).save_pretrained("saved")
model = BertForSequenceClassification.from_pretrained("saved")
optimizer = torch.optim.Adam(model.parameters())
for step in range(6):
    optimizer.zero_grad()
    model(
        torch.randint(9, (4, 5)), labels=torch.randint(2, (4,))
    ).loss.backward()  # expect: from_pretrained
    optimizer.step()
