"""Train mode without gradients that is meant."""

import torch
import torch.nn.functional as F
from torch import nn

torch.manual_seed(0)


def network():
    return nn.Sequential(nn.Linear(4, 8), nn.BatchNorm1d(8), nn.Dropout(0.5), nn.Linear(8, 2))


def batch():
    x = torch.randn(32, 4)
    return x, (x.sum(dim=1) > 0).long()


def fit(model, steps=6):
    optimizer = torch.optim.Adam([p for p in model.parameters() if p.requires_grad], lr=0.05)
    for step in range(steps):
        x, labels = batch()
        optimizer.zero_grad()
        F.cross_entropy(model(x), labels).backward()
        optimizer.step()
    return model


def with_monte_carlo_dropout():
    model, (x, labels) = fit(network()), batch()
    with torch.no_grad():
        mean = torch.stack([model(x).softmax(dim=1) for _ in range(5)]).mean(dim=0)
        print((mean.argmax(dim=1) == labels).float().mean())


def with_only_dropout_switched_on():
    model, (x, labels) = fit(network()).eval(), batch()
    model[2].train()
    with torch.no_grad():
        print(F.cross_entropy(model(x), labels))


def with_statistics_being_recalibrated():
    torch.optim.swa_utils.update_bn([batch() for _ in range(12)], fit(network()))


def with_the_initial_loss_as_a_sanity_check():
    model, (x, labels) = network(), batch()
    with torch.no_grad():
        print(F.cross_entropy(model(x), labels))
    fit(model)


def with_a_teacher_and_a_training_accuracy():
    teacher, student = fit(network()), network()
    optimizer = torch.optim.Adam(student.parameters())
    for step in range(6):
        x, labels = batch()
        with torch.no_grad():
            guesses = teacher(x + 0.1).argmax(dim=1)
            print((guesses == labels).sum())
        optimizer.zero_grad()
        F.cross_entropy(student(x), guesses).backward()
        optimizer.step()
        with torch.no_grad():
            print((student(x).argmax(dim=1) == labels).sum())


def with_two_models_that_step_in_turn():
    models = [fit(network()), fit(network())]
    optimizers = [torch.optim.Adam(model.parameters()) for model in models]
    for step in range(4):
        (x, labels), (other_x, other_labels) = batch(), batch()
        late = F.cross_entropy(models[1](other_x), other_labels)
        early = F.cross_entropy(models[0](x), labels)
        for optimizer, loss in zip(optimizers, (early, late)):
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()


with_two_models_that_step_in_turn()
with_monte_carlo_dropout()
with_only_dropout_switched_on()
with_statistics_being_recalibrated()
with_the_initial_loss_as_a_sanity_check()
with_a_teacher_and_a_training_accuracy()
