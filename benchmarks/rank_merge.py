"""Time to gather and merge the events of many simulated ranks, beside parsing them as JSON.

One rank's weights drift and another enters a different collective. The result must name both.
"""

import argparse
import json
import tempfile
import time
from dataclasses import asdict
from pathlib import Path

from firstfault.findings.report import Outcome, read_report, write_report
from firstfault.launch import merging, reporting
from firstfault.launch.collector import Collector
from firstfault.launch.silencing import Silencer
from firstfault.observations.distributed import Places, Row, Snapshot, pack_norms, pack_rows
from firstfault.watched import events
from firstfault.watched.collective_log import CollectiveLog, Entry

PARAMETERS, UPDATES = 300, 1024
SNAPSHOTS = [*range(9), 16, 32, 64, 128, 256, 512, UPDATES]
DRIFTS, STRAYS = 7, 5


def events_of(rank, world_size):
    def weights(step):
        return [1 + n + step + (rank == DRIFTS and step >= 100) for n in range(PARAMETERS)]

    yield events.Started(0, "3", "python")
    yield events.FrameworkLoaded("torch", "2", None)
    yield events.Joined("simulated", rank, world_size)
    for number, kind in enumerate(["all_reduce", "barrier"]):
        yield events.CollectiveCall(number, "0", kind, kind, {"file": "t.py", "line": number})
    names = [f"layers.{n}.weight" for n in range(PARAMETERS)]
    replica = {"key": "model-0", "holding": "wrapped", "first_weights": pack_norms(weights(-1))}
    yield events.ReplicaAdded(0, {"names": names, **replica})
    for earlier, step in zip([-1, *SNAPSHOTS], SNAPSHOTS, strict=False):
        steps = range(earlier + 1, step + 1)[-256:]
        rows = [Row(s, s + (rank == DRIFTS and s >= 100), s, s, 0.1, 0) for s in steps]
        norms, inputs = pack_norms(weights(step)), rank if step < 8 else None
        snapshot = Snapshot(step=step, weights=norms, rows=pack_rows(rows), inputs=inputs)
        yield events.ReplicaMeasured(0, asdict(snapshot), asdict(Places()), True)


def simulate(folder, ranks, world_size):
    folder.mkdir()
    for rank in ranks:
        lines = map(events.encode, events_of(rank, world_size))
        (folder / f"{rank}.events").write_bytes(b"".join(lines))
        log = CollectiveLog(str(folder / str(rank)))
        for position in range(UPDATES - 200, UPDATES + 1):
            log.add(Entry(int(rank == STRAYS and position == UPDATES), position, -1, position, 0))


def gather(folder):
    collector = Collector(folder, lambda finding: None, lambda text: None)
    collector.poll(final=True)
    findings = reporting.with_jobs(collector, [], failed=True)
    outcome, silencer = Outcome(status=1), Silencer(frozenset())
    write_report(reporting.assemble([], collector, outcome, findings, silencer, folder), folder)


def timed(work):
    start = time.perf_counter()
    return work(), time.perf_counter() - start


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--nodes", type=int, default=128)
    parser.add_argument("--ranks-per-node", type=int, default=8)
    options = parser.parse_args()
    size = options.ranks_per_node
    with tempfile.TemporaryDirectory() as scratch:
        folders = [Path(scratch, f"node-{node}") for node in range(options.nodes)]
        for node, folder in enumerate(folders):
            simulate(folder, range(node * size, (node + 1) * size), options.nodes * size)
        files = [file for folder in folders for file in folder.glob("*.events")]
        lines = (line for file in files for line in file.read_bytes().splitlines())
        events, parsing = timed(lambda: sum(1 for _ in map(json.loads, lines)))
        _, gathering = timed(lambda: list(map(gather, folders)))
        (_, report), merge = timed(lambda: merging.merged([(f, read_report(f)) for f in folders]))
    print(f"{report.watched.ranks} ranks, {events} events; json.loads alone {parsing:.2f} s")
    print(f"gather, all nodes in turn {gathering:.2f} s ({gathering / parsing:.1f}x)")
    print(f"merge {merge:.2f} s ({merge / parsing:.1f}x)")
    for finding in report.findings:
        print(f"{finding.rule}, step {finding.step}: {finding.cause[:100]}")


if __name__ == "__main__":
    main()
