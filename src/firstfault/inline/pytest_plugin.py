"""`pytest --firstfault`. pytest loads this in every project, so it is idle without the flag."""

from __future__ import annotations

import pytest


def pytest_addoption(parser: pytest.Parser) -> None:
    parser.getgroup("firstfault").addoption(
        "--firstfault", action="store_true", help="fail each test in which firstfault finds a fault"
    )


def pytest_configure(config: pytest.Config) -> None:
    marker = "firstfault(**options): options of firstfault.watch() for this test, or off=True"
    config.addinivalue_line("markers", marker)
    if config.getoption("firstfault"):
        config.pluginmanager.import_plugin("firstfault.inline.pytest_watching")
