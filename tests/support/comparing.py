"""Helpers for the tests of `compare`. They run in one process, since torch loads slowly."""

import functools
import importlib.util
import sys

import firstfault
from firstfault.launch.replay import replay
from firstfault.storage.capsule_folder import read_capsule
from support.harness import ROOT

SUBJECTS = ROOT / "tests" / "compare" / "subjects"


@functools.cache
def subjects(name):
    spec = importlib.util.spec_from_file_location(f"subjects_{name}", SUBJECTS / f"{name}.py")
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def the_fault(*arguments, **options):
    report = firstfault.compare_models(*arguments, **options)
    assert report.outcome.status == 1, facts(report)["summary"]
    assert len(report.findings) == 1, [finding.title for finding in report.findings]
    return report.findings[0]


def is_only_placed(finding):
    """The reference's tensor cured it, and no advice was run."""
    is_untested = finding.fix is None or (finding.fix.verified, finding.fix.tried) == (None, ())
    return "The place is proved" in finding.cause and is_untested


def assert_silent(*arguments, **options):
    report = firstfault.compare_models(*arguments, **options)
    assert [finding.title for finding in report.findings] == []
    assert (report.outcome.status, report.outcome.complete) == (0, True)
    return facts(report)


def replayed(folder):
    return replay(read_capsule(folder), folder, sys.executable).findings[0]


def facts(report):
    return report.environment["comparison"]
