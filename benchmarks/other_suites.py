"""Whether another project's tests end the same with firstfault as without.

    python benchmarks/other_suites.py --sample 300 -- test/test_nn.py -k cpu

What follows `--` goes to pytest, which runs three times: plain, under `firstfault run`, and with
each test as a watched block. A block starts at step 0, so there every test meets the audits.
This file is also the pytest plug-in that draws the sample and records the outcomes. The blocks'
findings go to `findings.txt`, to be read for false alarms.
"""

import argparse
import collections
import json
import os
import random
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest

SIDES = ["plain", "run", "block"]
SETTINGS = json.loads(os.environ.get("OTHER_SUITES", "{}"))


@pytest.hookimpl(trylast=True)
def pytest_collection_modifyitems(items):
    if SETTINGS["sample"] and len(items) > SETTINGS["sample"]:
        names = sorted(item.nodeid for item in items)
        drawn = set(random.Random(0).sample(names, SETTINGS["sample"]))
        items[:] = [item for item in items if item.nodeid in drawn]


@pytest.hookimpl(wrapper=True)
def pytest_runtest_call(item):
    import numpy as np
    import torch

    import firstfault

    for seed in (random.seed, np.random.seed, torch.manual_seed):
        seed(0)
    if SETTINGS["side"] != "block":
        return (yield)
    session = firstfault.watch(on_fault=SETTINGS["on_fault"], show=False)
    try:
        with session:
            return (yield)
    finally:
        with Path(SETTINGS["outcomes"]).with_name("findings.txt").open("a") as file:
            for one in session.findings:
                print(item.nodeid, one.severity.value, one.rule, one.cause, sep="\t", file=file)


def pytest_runtest_logreport(report):
    if report.when == "call" or not report.passed:
        why = report.longreprtext[-2000:] if report.failed else ""
        with open(SETTINGS["outcomes"], "a") as file:
            print(json.dumps([report.nodeid, report.outcome, why]), file=file)


def run_side(side, folder, options):
    """Each test's outcome, and the end of its failure. A test of many parts has the worst."""
    record = folder / f"{side}.jsonl"
    record.write_text("")
    settings = {"sample": options.sample, "on_fault": options.on_fault}
    settings |= {"side": side, "outcomes": str(record)}
    path = [str(Path(__file__).resolve().parent), os.environ.get("PYTHONPATH")]
    variables = {"OTHER_SUITES": json.dumps(settings), "PYTHONHASHSEED": "0"}
    variables["PYTHONPATH"] = os.pathsep.join(filter(None, path))
    flags = ["--out", str(folder / "report"), "--on-fault", options.on_fault]
    launcher = ["-m", "firstfault", "run", *flags] * (side == "run")
    command = [sys.executable, *launcher, "-m", "pytest", "-p", "other_suites", *options.pytest]
    with open(folder / f"{side}.log", "w") as log:
        subprocess.run(command, env=os.environ | variables, stdout=log, stderr=log)
    rows = [json.loads(line) for line in record.read_text().splitlines()]
    rows.sort(key=lambda row: ["skipped", "passed", "failed"].index(row[1]))
    return {name: (outcome, why) for name, outcome, why in rows}


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--sample", type=int, default=0, help="run this many, drawn with a seed")
    parser.add_argument("--on-fault", choices=["stop", "continue"], default="continue")
    parser.add_argument("--out", type=Path, help="a new folder for the logs and the report")
    parser.add_argument("pytest", nargs="+")
    options = parser.parse_args()
    folder = (options.out or Path(tempfile.mkdtemp(prefix="other-suites-"))).resolve()
    folder.mkdir(parents=True, exist_ok=True)
    plain, *watched = (run_side(side, folder, options) for side in SIDES)
    if not plain:
        sys.exit(f"No test ran; see {folder / 'plain.log'}")
    print("plain:", dict(collections.Counter(outcome for outcome, _ in plain.values())))
    not_run, differences = ("not run", ""), 0
    for side, outcomes in zip(SIDES[1:], watched, strict=True):
        for name in sorted(plain.keys() | outcomes.keys()):
            before, after = (found.get(name, not_run)[0] for found in (plain, outcomes))
            if before != after:
                differences += 1
                print(f"  {side}: {name}: {before} -> {after}")
    print(f"{differences} differences; the logs are in {folder}")
    sys.exit(differences > 0)


if __name__ == "__main__":
    main()
