"""Watch each test's body, and fail it on an error or a warning."""

from __future__ import annotations

from collections.abc import Generator
from typing import Any

import pytest

from firstfault.errors import FaultError
from firstfault.findings import Finding, Severity
from firstfault.inline import watch

__tracebackhide__ = True


@pytest.hookimpl(wrapper=True)
def pytest_runtest_call(item: pytest.Item) -> Generator[None, Any, Any]:
    marker = item.get_closest_marker("firstfault")
    options = {"show": False, "on_fault": "stop", **(marker.kwargs if marker else {})}
    if options.pop("off", False):
        return (yield)
    session, result = watch(**options), None
    try:
        with session:
            result = yield
    except FaultError:
        if not _was_stopped(session):
            raise  # From a block of the test's own.
    except BaseException:
        if session.findings:
            item.add_report_section("call", "firstfault", _text(session.findings))
        raise
    alarms = [finding for finding in session.findings if finding.severity is not Severity.NOTE]
    if alarms or _was_stopped(session):
        pytest.fail(_text(alarms), pytrace=False)
    return result


def _was_stopped(session: Any) -> bool:
    return bool(session.report and session.report.outcome.stopped)


def _text(findings: list[Finding]) -> str:
    return "\n\n".join(map(str, findings))
