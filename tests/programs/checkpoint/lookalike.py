"""Partial loads, second attempts and copies through the state dictionary."""

import torch
import torch.nn.functional as F
from torch import nn
from transformers import BertConfig, BertForSequenceClassification, BertModel

torch.manual_seed(0)


def network():
    return nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.Linear(8, 1))


def error_of(model, size=16):
    x = torch.randn(size, 4)
    return F.mse_loss(model(x), 5 * x.sum(dim=1, keepdim=True))


TINY = BertConfig(
    vocab_size=9, hidden_size=8, num_hidden_layers=1, num_attention_heads=1, intermediate_size=8
)


def update(optimizer, loss):
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()


def with_a_new_head():
    model = network()
    model.load_state_dict(
        {k: v for k, v in network().state_dict().items() if k[0] == "0"}, strict=False
    )
    nn.init.zeros_(model[2].weight)
    error_of(model)


def with_a_second_attempt():
    model, saved = network(), nn.DataParallel(network()).state_dict()
    if model.load_state_dict(saved, strict=False).missing_keys:
        model.load_state_dict({key.removeprefix("module."): v for key, v in saved.items()})
    error_of(model)


def with_values_copied_in_place():
    model = network()
    state = model.state_dict()
    for key, value in network().state_dict().items():
        state[key].copy_(value)
    model.load_state_dict(state)
    error_of(model)


def with_a_target_network():
    model = network()
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    target = network()
    for step in range(20):
        update(optimizer, error_of(model))
        target.load_state_dict(model.state_dict())


def with_a_pretrained_encoder_under_a_new_head():
    BertModel(TINY).save_pretrained("saved")
    model, info = BertForSequenceClassification.from_pretrained("saved", output_loading_info=True)
    print(sorted(info["missing_keys"]), model(torch.tensor([[1, 2]])).logits)


with_a_new_head()
with_a_second_attempt()
with_values_copied_in_place()
with_a_target_network()
with_a_pretrained_encoder_under_a_new_head()
