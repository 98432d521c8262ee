"""What we load into, and keep alive in, the watched process."""

import pytest
from support.harness import plain, warm_watch, watch

LISTS_PACKAGES = """
    import sys
    {imports}
    print(sorted({{name.partition(".")[0] for name in sys.modules}} - sys.stdlib_module_names))
"""

COUNTS_OBJECTS = """
    import gc, torch
    model = torch.nn.Sequential(torch.nn.Linear(4, 4), torch.nn.Dropout())
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    peaks = [0, 0]
    for step in range(18_000):
        {step}
        if step % 199 == 0:
            peaks[step > 9000] = max(peaks[step > 9000], len(gc.get_objects()))
    print(peaks[1] - peaks[0])
"""


@pytest.mark.parametrize("imports", ["", "import torch"])
def test_no_package_is_loaded_but_ours(tmp_path, imports):
    program = LISTS_PACKAGES.format(imports=imports)

    added = set(eval(watch(tmp_path, program).stdout)) - set(eval(plain(tmp_path, program).stdout))

    assert added - {"sitecustomize"} == {"firstfault"}


@pytest.mark.parametrize(
    "step",
    [
        "optimizer.zero_grad(); model(torch.randn(4)).sum().backward(); optimizer.step()",
        "model.zero_grad(); model(torch.randn(4)).sum().backward()",
        "with torch.no_grad(): model(torch.randn(4)).softmax(0).argmax().item()",
        "with torch.no_grad(): state = model(state if step else torch.ones(4)).tanh()",
    ],
    ids=["training", "no optimizer", "inference", "endless chain"],
)
def test_nothing_piles_up_from_step_to_step(tmp_path, step):
    run = warm_watch(tmp_path, COUNTS_OBJECTS.format(step=step))

    assert int(run.stdout) < 4500  # One object kept per step would give 9000.
