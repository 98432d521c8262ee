"""The folders of a job's nodes, as users bring them together."""

import json
import shutil
from dataclasses import replace

import pytest
from hypothesis import given
from hypothesis import strategies as st
from support.harness import ROOT, firstfault

from firstfault.findings.ranks import named
from firstfault.launch.ranks import RankRecord, jobs_of
from firstfault.observations.distributed import Collective, End, Fate, Job, Rank
from firstfault.rules.distributed.replicas import judge_replicas
from firstfault.rules.distributed.waiting import blame_in, judge_failure, judge_mismatch
from firstfault.storage.job_file import read_job

NODES = ROOT / "tests/formats/nodes-1"


def merged(folder, *nodes):
    return json.loads(firstfault(folder, "report", "--format", "json", *nodes).stdout)


def test_stored_nodes_merge_in_any_order_and_each_counts_once(tmp_path):
    report = merged(NODES, "node-0", "node-1")

    assert [f["rule"] for f in report["findings"]] == ["crash/killed", "distributed/same-data"]
    assert merged(NODES, "node-1", "node-0", "node-1") == report
    assert "rank 1" in firstfault(NODES, "report", "--format", "html", "node-0", "node-1").stdout


def test_report_of_another_run_stays_apart():
    reports = merged(NODES, "node-0", "../run-1", "node-1")

    assert [report["watched"]["ranks"] for report in reports] == [2, 0]


@pytest.mark.parametrize(
    ("damage", "says"),
    [
        (lambda text: text[:200], "cut short"),
        (lambda text: text.replace('"format": 1', '"format": 2'), "upgrade it"),
        (lambda text: text.replace('"number": 1', '"number": "1"'), "str in place of int"),
        (lambda text: text.replace('"rows": "', '"rows": "AAAA'), "not a file of ranks"),
    ],
)
def test_damaged_file_of_ranks_gets_one_clear_line(tmp_path, damage, says):
    file = shutil.copytree(NODES, tmp_path / "job") / "node-1/ranks-1.json"
    file.write_text(damage(file.read_text()))

    run = firstfault(tmp_path / "job", "report", "node-0", "node-1")

    assert (run.status, run.stderr.count("\n")) == (2, 1) and says in run.stderr


def rank(number, kinds):
    same = {"group": "0", "elements": -1, "step": 0, "time_s": 0}
    calls = (Collective(position=n, kind=kind, name=kind, **same) for n, kind in enumerate(kinds))
    return Rank(number=number, collectives=tuple(calls))


@given(
    kinds=st.lists(st.sampled_from(["barrier", "all_reduce"]), max_size=6),
    lags=st.lists(st.integers(0, 6), min_size=2, max_size=8),
)
def test_ranks_that_only_lag_are_no_mismatch_and_one_that_strays_is(kinds, lags):
    lagging = [rank(n, kinds[: max(0, len(kinds) - lag)]) for n, lag in enumerate(lags)]
    ahead = [rank(20, [*kinds, "barrier"]), rank(21, [*kinds, "broadcast"])]

    assert judge_mismatch(Job(id="", world_size=9, ranks=lagging)) is None
    assert judge_mismatch(Job(id="", world_size=9, ranks=[*lagging, *ahead])).ranks == (20, 21)


def test_order_of_endings_is_blamed_only_where_it_is_no_chance():
    def blamed(*fates, **job):
        ranks = [Rank(number=n, fate=fate) for n, fate in enumerate(fates)]
        found = judge_failure(blame_in(Job(id="", world_size=len(ranks), ranks=ranks, **job)), [])
        return found and found.ranks

    killed_later = Fate(end=End.DIED, detail="SIGKILL", time_s=6.0)
    assert blamed(killed_later, Fate(end=End.RAISED, detail="KeyError", time_s=1.0)) == (1,)
    assert blamed(Fate(), Fate(end=End.CUT_OFF)) == (0,)
    assert blamed(Fate(), Fate(end=End.CUT_OFF), interrupted=True) is None


def test_same_data_names_lightnings_option_only_under_lightning():
    nodes = [read_job(file) for file in sorted(NODES.glob("*/ranks-*.json"))]
    job = replace(nodes[0], ranks=[rank for node in nodes for rank in node.ranks])
    (lightning,) = jobs_of([RankRecord(job.id, 0, job.world_size, {"lightning": "2.5"})])

    fixes = [
        judge_replicas(each, ended=True)[0].fix.text
        for each in (job, replace(lightning, ranks=job.ranks))
    ]

    assert ["use_distributed_sampler" in fix for fix in fixes] == [False, True]


def test_many_ranks_read_as_spans():
    assert named([2]) == "rank 2"
    assert named([*range(4, 1024), 1, 0]) == "ranks 0, 1 and 4 to 1023"
    assert named(range(0, 100, 2)).endswith("and others (50 in all)")
