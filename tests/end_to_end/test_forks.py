"""Where autograd refuses to run in a fork, a replay runs in place."""

from support.harness import warm_watch

TRACES_FIRST = """
    import torch
    from torch._subclasses import FakeTensorMode
    with FakeTensorMode():  # As torch.compile and DTensor do.
        torch.ones(1)
    model = torch.nn.Linear(2, 1)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    (model(torch.ones(2)) * 0).sqrt().sum().backward()
    optimizer.step()
"""


def test_fault_is_found_after_fake_tensors_have_made_autograd_start_threads(tmp_path):
    finding = warm_watch(tmp_path, TRACES_FIRST, "--on-fault", "skip").finding

    assert (finding["op"], finding["reproduced"]) == ("sqrt", True)
