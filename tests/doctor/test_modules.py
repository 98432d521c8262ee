"""A module that is absent, or that a file beside the program hides."""

import pytest
from support.workshop import alarm

from firstfault.doctor import modules
from firstfault.doctor.packages import PythonEnvironment
from firstfault.observations.package import Failure


@pytest.mark.parametrize(
    ("command", "source", "title"),
    [
        ("doctor", "import yaml", "this Python has no module `yaml`"),
        ("run", "import secrets", "your random.py hides the standard library's `random`"),
    ],
)
def test_module_is_named(shop, command, source, title):
    shop.venv()
    shop.write("app/random.py", "")
    shop.write("app/train.py", source)

    assert alarm(shop.inside(command, "--", shop.python, "app/train.py"))["title"] == title


@pytest.mark.parametrize(
    ("message", "says"),
    [
        ("ModuleNotFoundError: No module named 'yaml'", "pip install pyyaml"),
        ("ModuleNotFoundError: No module named 'torch_mine'", "pip install PACKAGE"),
        ("ModuleNotFoundError: No module named '_lzma'", "standard library"),
        ("AttributeError: module 'paint' has no attribute 'draw'", "Rename"),
        ("ModuleNotFoundError: No module named 'paint.io'; 'paint' is not a package", "Rename"),
        ("AttributeError: module 'paint' has no attribute 'slip'", None),
        ("ImportError: cannot import name 'draw' from 'paint' (/other/paint.py)", None),
        ("AttributeError: module 'json' has no attribute 'loads'", None),
    ],
)
def test_fix_holds_only_what_is_known(shop, message, says):
    shop.write("site/paint/__init__.py", "def draw(): ...")
    shop.write("site/paint/io.py", "")
    shop.write("paint.py", "")
    failure = Failure(message=message, files=(str(shop.write("train.py", "")),))

    finding = modules.judge(failure, PythonEnvironment(prefix=None, sites=(str(shop / "site"),)))

    assert says in finding.fix.text if says else finding is None
