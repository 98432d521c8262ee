"""On CUDA a bad index must never reach the kernel. Here the guard is forced on for the CPU too."""

import pytest
from support.harness import PROGRAMS, text_of, warm_watch

DEVICES = [("cpu", ["--like-cuda"]), pytest.param("cuda", [], marks=pytest.mark.cuda)]

# A CPU kernel that met the index would raise its own error, at once.
EVERY_LOOKUP = """
    import torch, torch.nn.functional as F
    torch.set_default_device({device!r})
    table, bad = torch.randn(4, 3, requires_grad=True), torch.tensor([1, 9, 2, 0])
    wide = bad[:, None].expand(4, 3)
    lookups = [
        lambda: F.embedding(bad, table),
        lambda: F.embedding_bag(bad[None], table),
        lambda: F.cross_entropy(table, bad),
        lambda: F.cross_entropy(table.T[None, :, :, None], bad[None, :, None]),
        lambda: F.multi_margin_loss(table, bad),
        lambda: table[bad],
        lambda: table[:, -bad],
        lambda: table.index_select(0, bad),
        lambda: table.gather(0, wide),
        lambda: table.take(bad * 9),
        lambda: table.scatter(0, wide, table),
        lambda: table.scatter_add(0, wide, table),
        lambda: table.index_add(0, bad, table),
        lambda: table.index_copy(0, bad, table),
        lambda: table.index_fill(0, bad, 1.0),
        lambda: table.index_put((bad,), table),
        lambda: table[:, 0] * F.one_hot(bad, 3)[:, 0],
    ]
    for number, lookup in enumerate(lookups):
        for mode in (torch.enable_grad, torch.inference_mode):
            try:
                with mode():
                    result = lookup().sum()
                    if result.requires_grad:
                        result.backward()
                    print(number, "escaped as", result.item())
            except (IndexError, RuntimeError) as error:
                checked_on_host = "Class values" in str(error)
                if "held back from the device" not in str(error) and not checked_on_host:
                    print(number, "reached the kernel:", error)
    print("the device still works:", torch.ones(2).sum().item())
"""

BAD_AT_STEP_3 = """
    import torch
    torch.set_default_device({device!r})
    model = torch.nn.Embedding(5, 2)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    try:
        for step in range(6):
            before = model.weight.detach().clone()
            optimizer.zero_grad()
            model(torch.tensor([0, step + 2])).sum().backward()
            optimizer.step()
    finally:
        print(step, torch.equal(before, model.weight))
"""


@pytest.mark.parametrize(("device", "options"), DEVICES)
def test_no_bad_index_reaches_a_kernel_and_no_result_escapes(tmp_path, device, options):
    run = warm_watch(tmp_path, EVERY_LOOKUP.format(device=device), *options)

    assert run.stdout == "the device still works: 2.0\n"
    assert run.report["outcome"]["complete"]


@pytest.mark.parametrize(("device", "options"), DEVICES)
def test_index_error_comes_before_the_update(tmp_path, device, options):
    run = warm_watch(tmp_path, BAD_AT_STEP_3.format(device=device), *options)

    assert (run.status, run.stdout) == (1, "3 True\n")
    assert "IndexError: index 5 is out of range for size 5" in run.stderr
    finding = run.finding
    assert (finding["rule"], finding["step"], finding["location"]["line"]) == (
        "index/vocabulary",
        3,
        10,
    )


@pytest.mark.parametrize(
    ("rule", "says"),
    [("position", "to 16 tokens"), ("token-type", "token type 1"), ("label", "labels start at 1")],
)
def test_guard_gives_the_same_explanation_as_the_exception(tmp_path, rule, says):
    run = warm_watch(tmp_path, PROGRAMS / rule / "faulty.py", "--like-cuda")

    assert (run.finding["rule"], run.status, run.stdout) == (f"index/{rule}", 1, "")
    assert says in text_of(run.finding)
    assert "never reached the kernel" in run.finding["aftermath"]
