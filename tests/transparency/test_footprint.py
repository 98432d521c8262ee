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
    from firstfault.storage import metrics
    metrics._FLUSH_SECONDS = 0  # Or the count of objects would depend on the machine's speed.
    model = torch.nn.Sequential(torch.nn.Linear(4, 4), torch.nn.Dropout())
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    peaks = [0, 0]
    for step in range(2 * {half}):
        {step}
        if step % 199 == 0:
            peaks[step > {half}] = max(peaks[step > {half}], len(gc.get_objects()))
    print(peaks[1] - peaks[0])
"""


@pytest.mark.parametrize("imports", ["", "import torch"])
def test_no_package_is_loaded_but_ours(tmp_path, imports):
    program = LISTS_PACKAGES.format(imports=imports)

    added = set(eval(watch(tmp_path, program).stdout)) - set(eval(plain(tmp_path, program).stdout))

    assert added - {"sitecustomize"} == {"firstfault"}


@pytest.mark.parametrize(
    ("half", "step"),
    [
        # An update empties the tape. Without one, the first half must be enough to fill it.
        (1000, "optimizer.zero_grad(); model(torch.randn(4)).sum().backward(); optimizer.step()"),
        (9000, "model.zero_grad(); model(torch.randn(4)).sum().backward()"),
        (9000, "with torch.no_grad(): model(torch.randn(4)).softmax(0).argmax().item()"),
        (9000, "with torch.no_grad(): state = model(state if step else torch.ones(4)).tanh()"),
    ],
    ids=["training", "no optimizer", "inference", "endless chain"],
)
def test_nothing_piles_up_from_step_to_step(tmp_path, half, step):
    run = warm_watch(tmp_path, COUNTS_OBJECTS.format(half=half, step=step))

    assert int(run.stdout) < half / 2  # One object kept per step would give `half`.
