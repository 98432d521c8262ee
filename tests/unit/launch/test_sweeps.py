"""The launcher's memory and disk stay bounded, however many processes fail."""

import json
import os
import pickle
import time

from firstfault.findings import Finding, Severity
from firstfault.findings.report import Outcome, Report
from firstfault.launch import unfinished
from firstfault.launch.capsules import Capsules
from firstfault.launch.collector import Collector
from firstfault.storage.capsule_folder import write_compared_draft
from firstfault.watched import events

NO_PID = 2**22 + 1  # Above Linux's highest.
RUNNING = Report(command="run", outcome=Outcome(status=None, state="running"))


def fault(**fields):
    return Finding(rule="nonfinite/forward", severity=Severity.ERROR, title="", cause="", **fields)


def test_collector_stops_growing_and_still_counts(tmp_path):
    collector, sizes = Collector(tmp_path, id, id), []
    told = [
        events.Started(NO_PID, "3", "python"),
        events.Found(fault().to_json()),
        events.Failed("KeyError", "", ["leak/future"]),
    ]
    for number in range(1000, 1600):
        (tmp_path / f"{number}.events").write_bytes(b"".join(map(events.encode, told)))
        (tmp_path / f"{number}.snapshot").write_text("{}" * 100)
        if number % 300 == 99:
            collector.poll(final=True)
            sizes.append(len(pickle.dumps(collector)))

    assert sizes[1] < sizes[0] + 100
    assert (collector.findings[0].count, list(tmp_path.iterdir())) == (600, [])


def test_fault_that_many_processes_meet_gets_one_capsule(tmp_path):
    drafts = [write_compared_draft(tmp_path, None, b"", None) for _ in range(4)]
    capsules = Capsules(tmp_path)

    names = {capsules.kept(fault(capsule=draft)).capsule for draft in drafts[:3]}
    capsules.drop_drafts(drafts[:3])

    assert names == {"capsule"}
    assert {path.name for path in tmp_path.iterdir()} == {"capsule", drafts[3]}


def test_quiet_run_writes_its_report_rarely(tmp_path, monkeypatch):
    report, written = unfinished.Unfinished(tmp_path), []
    for tick in range(4 * 600):
        monkeypatch.setattr(time, "monotonic", lambda tick=tick: tick / 4)
        report.update(lambda: written.append(1) or RUNNING, "same", has_news=False)

    assert 20 <= len(written) <= 30
    assert len(list(tmp_path.iterdir())) == 1
    report.remove()


def test_run_on_another_machine_counts_as_cut_off_once_it_is_silent(tmp_path):
    file = tmp_path / "unfinished-elsewhere-1.json"
    file.write_text(json.dumps(RUNNING.to_json()))
    assert unfinished.read_latest(tmp_path).outcome.state == "running"

    os.utime(file, (1, 1))

    assert unfinished.read_latest(tmp_path).outcome.state == "cut-off"
