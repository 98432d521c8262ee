"""`pytest --firstfault`. pytest loads this in every project, so it is idle without the flag."""

from __future__ import annotations

from collections.abc import Generator
from typing import Any

import pytest

import firstfault

__tracebackhide__ = True


def pytest_addoption(parser: pytest.Parser) -> None:
    parser.getgroup("firstfault").addoption(
        "--firstfault", action="store_true", help="fail each test in which firstfault finds a fault"
    )


def pytest_configure(config: pytest.Config) -> None:
    marker = "firstfault(**options): options of firstfault.watch() for this test, or off=True"
    config.addinivalue_line("markers", marker)
    if config.getoption("firstfault"):
        config.pluginmanager.register(_Watching(), "firstfault-watching")


class _Watching:
    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_call(self, item: pytest.Item) -> Generator[None, Any, Any]:
        from firstfault.findings import Severity

        marker = item.get_closest_marker("firstfault")
        options = {"show": False, **(marker.kwargs if marker else {})}
        if options.pop("off", False):
            return (yield)
        session, result = firstfault.watch(**options), None
        try:
            with session:
                result = yield
        except firstfault.FaultError:
            if not (session.report and session.report.outcome.stopped):
                raise  # From a block of the test's own.
        except BaseException:
            if session.findings:
                item.add_report_section("call", "firstfault", _text(session.findings))
            raise
        alarms = [finding for finding in session.findings if finding.severity is not Severity.NOTE]
        if alarms or (session.report and session.report.outcome.stopped):
            pytest.fail(_text(alarms), pytrace=False)
        return result


def _text(findings: list[Any]) -> str:
    return "\n\n".join(map(str, findings))
