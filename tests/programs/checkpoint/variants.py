"""More loads that come to nothing."""

import torch
import torch.nn.functional as F
from torch import nn
from transformers import BertConfig, BertModel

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


def initialise(layer):
    if isinstance(layer, nn.Linear):
        nn.init.xavier_uniform_(layer.weight)


def when_initialised_after_loading():
    model = network()
    model.load_state_dict(network().state_dict())  # expect: overwritten
    model.apply(initialise)
    error_of(model)


def when_only_the_head_matches():
    model = nn.ModuleDict({"body": network(), "head": nn.Linear(1, 1)})
    saved = {
        key.replace("body.", "body._orig_mod."): v.clone() for key, v in model.state_dict().items()
    }
    model.load_state_dict(saved, strict=False)  # expect: another prefix
    error_of(model["body"])


def when_the_best_weights_were_not_copied():
    model = network()
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    best = model.state_dict()
    update(optimizer, error_of(model))
    model.load_state_dict(best)  # expect: own weights
    error_of(model)


def when_from_pretrained_is_not_assigned():
    BertModel(TINY).save_pretrained("saved")
    model = BertModel(TINY)
    model.from_pretrained("saved")  # expect: thrown away
    model(torch.tensor([[1, 2]]))


def when_from_pretrained_matches_nothing():
    model = BertModel(TINY)
    model.save_pretrained(
        "wrapped", state_dict={f"_orig_mod.{k}": v for k, v in model.state_dict().items()}
    )
    BertModel.from_pretrained("wrapped")(torch.tensor([[1, 2]]))  # expect: loads nothing


when_initialised_after_loading()
when_only_the_head_matches()
when_the_best_weights_were_not_copied()
when_from_pretrained_is_not_assigned()
when_from_pretrained_matches_nothing()
