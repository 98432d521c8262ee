"""Time `firstfault doctor PATH` beside `ldd` over the same files.

python benchmarks/doctor_scan.py .venv
"""

import argparse
import os
import statistics
import subprocess
import sys
import tempfile

from firstfault.doctor.examination import of_paths
from firstfault.doctor.scan import Scanner
from firstfault.doctor.subjects import Gatherer
from firstfault.launch.doctor import examiner_here


def native_files(path):
    gatherer = Gatherer(tempfile.gettempdir())
    gatherer.add(path)
    return list(Scanner(gatherer, examiner_here(1, may_run=False).searcher()).run().files.values())


def scan(path):
    """The libraries and the packages' records."""
    of_paths([path], examiner_here(1, may_run=False), tempfile.gettempdir())


def whole_command(path):
    with tempfile.TemporaryDirectory() as out:
        command = [sys.executable, "-m", "firstfault", "doctor", "--out", out, path]
        subprocess.run(command, capture_output=True)


def seconds(work):
    """Of CPU time, ours and our children's."""
    start = sum(os.times()[:4])
    work()
    return sum(os.times()[:4]) - start


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("path", help="a venv or a conda prefix that you trust: ldd runs its loader")
    parser.add_argument("--rounds", type=int, default=9)
    options = parser.parse_args()
    files = native_files(options.path)
    contenders = {
        "ldd": lambda: subprocess.run(["ldd", *files], capture_output=True),
        "ldd -r (with symbols)": lambda: subprocess.run(["ldd", "-r", *files], capture_output=True),
        "static scan": lambda: scan(options.path),
        "whole command": lambda: whole_command(options.path),
    }
    rounds = [[seconds(work) for work in contenders.values()] for _ in range(options.rounds)]
    print(f"{len(files)} files; medians of {options.rounds} interleaved rounds")
    for name, times in zip(contenders, zip(*rounds, strict=True), strict=True):
        ratio = statistics.median(t / row[0] for t, row in zip(times, rounds, strict=True))
        print(f"{name:24}{statistics.median(times):6.2f} s{ratio:6.2f} x ldd")


if __name__ == "__main__":
    main()
