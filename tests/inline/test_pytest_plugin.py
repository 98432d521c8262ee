"""`pytest --firstfault`, on a suite of its own."""

import re

from support.harness import warm_plain

SUITE = """
import pytest, torch

@pytest.fixture
def train():
    torch.manual_seed(0)
    model = torch.nn.Linear(4, 1)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    def train(shift=0, shape=(5, 1)):
        for step in range(8):
            optimizer.zero_grad()
            (model((torch.rand(5, 4) - shift).sqrt()) - torch.rand(shape)).square().mean().backward()
            optimizer.step()
    return train

def test_nan(train): train(shift=1)
def test_healthy(train): train()
def test_silent(train): train(shape=(5,))
def test_own_failure(): torch.nn.Embedding(3, 2)(torch.tensor([3]))
def test_expected_error():
    with pytest.raises(IndexError): torch.nn.Embedding(3, 2)(torch.tensor([3]))
@pytest.mark.firstfault(ignore="misuse/broadcast")
def test_ignored(train): train(shape=(5,))
@pytest.mark.firstfault(off=True)
def test_off(train): train(shift=1)
"""
PYTEST = """
import pytest, sys
pytest.main(["suite.py", "-rf", "--strict-markers", "-p", "no:cacheprovider", "-p", "no:hypothesispytest", {}])
print("loaded:", "firstfault.watched.process" in sys.modules)
"""


def outcome(folder, flag):
    (folder / "suite.py").write_text(SUITE)
    (folder / "pytest.ini").touch()
    shown = warm_plain(folder, PYTEST.format(flag)).stdout
    return re.findall(r"^FAILED suite.py::(\w+)", shown, re.MULTILINE), shown


def test_plugin_fails_the_tests_in_which_a_finding_arises(tmp_path):
    failed, shown = outcome(tmp_path, '"--firstfault"')

    assert failed == ["test_nan", "test_silent", "test_own_failure"]
    for rule in [
        "error[nonfinite/forward]",
        "warning[misuse/broadcast]",
        "error[index/vocabulary]",
    ]:
        assert rule in shown
    assert "IndexError" in shown and "loaded: True" in shown


def test_plugin_is_off_without_the_flag(tmp_path):
    failed, shown = outcome(tmp_path, "")

    assert failed == ["test_own_failure"]
    assert "error[" not in shown and "loaded: False" in shown
