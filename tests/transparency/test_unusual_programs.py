"""Things that few programs do, and that must still make no difference."""

import pytest
from support.harness import warm_plain, warm_watch

PRELUDE = """
    import copy, torch
    from torch import nn
    torch.manual_seed(0)

    def train(model, steps=3):
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
        for _ in range(steps):
            optimizer.zero_grad()
            model(torch.randn(8, model.in_features)).square().mean().backward()
            optimizer.step()
        return optimizer
"""

PROGRAMS = {
    "module without a training flag": """
    layer = nn.Linear(2, 2)
    del layer.training
    train(layer)
    print(layer.weight.tolist())
    """,
    "where warnings point": """
    import warnings
    from torch.optim.lr_scheduler import ChainedScheduler, StepLR
    optimizer = torch.optim.SGD(nn.Linear(2, 2).parameters(), lr=0.1)
    with warnings.catch_warnings(record=True) as caught:
        ChainedScheduler([StepLR(optimizer, 1)]).step()
        torch.optim.SGD([torch.ones(1, requires_grad=True)] * 2)
        iter(torch.utils.data.DataLoader([1], pin_memory=not torch.cuda.is_available()))
    print([(warning.filename, warning.lineno) for warning in caught])
    assert len(caught) >= 3
    """,
    "each fold ends by restoring its best weights": """
    def fold():
        model = nn.Linear(2, 2)
        train(model)
        best = copy.deepcopy(model.state_dict())
        train(model)
        model.load_state_dict(best)
        return model.weight.tolist()
    print([fold() for _ in range(2)])
    """,
    "a hook goes with its tensor": """
    import weakref
    nn.Linear(1, 1)(torch.ones(1))
    def hook(tensor): pass
    torch.ones(1, requires_grad=True).register_post_accumulate_grad_hook(hook)
    hook = weakref.ref(hook)
    print(hook())
    """,
    "a long sweep of trials with one seed": """
    samples = torch.utils.data.TensorDataset(torch.randn(16, 2))
    for trial in range(40):
        torch.manual_seed(0)
        model = nn.Linear(2, 2)
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
        for (batch,) in torch.utils.data.DataLoader(samples, batch_size=8, shuffle=True):
            optimizer.zero_grad()
            model(batch).square().mean().backward()
            optimizer.step()
    print(model.weight.tolist())
    """,
    "a loaded model is read, and one of another size is trained": """
    def read(state):
        model = nn.Linear(2, 2)
        model.load_state_dict(state)
        return model.weight.tolist()
    print(read(nn.Linear(2, 2).state_dict()))
    train(nn.Linear(3, 2))
    """,
}


@pytest.mark.parametrize("name", PROGRAMS)
def test_it_makes_no_difference(tmp_path, name):
    expected = warm_plain(tmp_path / "plain", PRELUDE + PROGRAMS[name])
    assert expected.status == 0, expected.stderr

    run = warm_watch(tmp_path / "watched", PRELUDE + PROGRAMS[name])

    assert (run.status, run.stdout, run.alarms) == (0, expected.stdout, []), run.stderr
    assert run.report["environment"]["internal_error"] is None
    assert run.report["outcome"]["complete"]


def test_a_program_that_empties_the_mode_stack_is_not_said_to_be_fully_watched(tmp_path):
    run = warm_watch(tmp_path, PRELUDE + "    torch.overrides._pop_mode(); train(nn.Linear(2, 2))")

    assert (run.status, run.alarms) == (0, []), run.stderr
    assert any("between modules" in gap for gap in run.report["watched"]["gaps"])
