"""Paste each NaN and index case's printed fix into it, and compare its end with the fixed twin's.

    python benchmarks/pasted_fixes.py [--keep DIR] FOLDER...

A case is a folder with `faulty.py` and `fixed.py`; one with a `case.json` counts only if its
`family` is `nonfinite` or `index`. Exits with 1 if a fix that says "Verified" ends unsoundly.
"""

import argparse
import json
import os
import re
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

TIME_LIMIT_S = 180
NOT_FINITE = re.compile(r"\b(nan|inf)\b")
LOSS = re.compile(r"(?:loss|cost|valid|gap|^)['\": ]*(-?\d+\.\d+(?:e[-+]?\d+)?)", re.MULTILINE)
# A sound end is this close to the twin's, as a share of the twin's last loss or of its whole fall.
# Two sound runs differ by about as much, once their random numbers part.
SLACK = 0.15
FINITE_WEIGHTS = """

for _model in list(globals().values()):
    if {"Module", "Layer"} & {kind.__name__ for kind in type(_model).__mro__}:
        for _name, _weight in _model.state_dict().items():
            assert not (_weight != _weight).any(), f"{_name} holds NaN"
"""


def execute(folder, source, *launcher):
    folder.mkdir(parents=True)
    (folder / "train.py").write_text(source)
    command = [sys.executable, *launcher, "train.py"]
    try:
        done = subprocess.run(
            command,
            cwd=folder,
            env={**os.environ, "OMP_NUM_THREADS": "1"},
            capture_output=True,
            text=True,
            timeout=TIME_LIMIT_S,
        )
    except subprocess.TimeoutExpired:
        done = subprocess.CompletedProcess(command, 124, "", "it does not end")
    (folder / "output.txt").write_text(done.stdout + done.stderr)
    return done


def printed_fix(folder, source):
    execute(folder, source, "-m", "firstfault", "run", "--on-fault", "stop", "--out", "out")
    findings = json.loads((folder / "out/report.json").read_text())["findings"]
    return next((f["fix"] for f in findings if f["severity"] != "note"), None)


def with_edits(source, edits):
    lines = source.splitlines()
    for edit in edits:
        start = edit["last_line"] if edit["action"] == "after" else edit["line"] - 1
        lines[start : edit["last_line"] if edit["action"] == "replace" else start] = edit["lines"]
    return "\n".join(lines) + "\n"


def compared(pasted, twin):
    """Whether the end is sound, and why."""
    if pasted.returncode:
        return False, f"exit {pasted.returncode}: {pasted.stderr.strip().splitlines()[-1:]}"
    if NOT_FINITE.search(pasted.stdout):
        return False, "prints a NaN or an infinity"
    courses = [list(map(float, LOSS.findall(run.stdout))) for run in (pasted, twin)]
    if not all(courses):
        return pasted.stdout == twin.stdout, "prints no loss, so the outputs were compared"
    ours, theirs = (statistics.mean(course[-3:]) for course in courses)
    first = courses[1][0]
    is_sound = ours <= theirs + SLACK * max(abs(theirs), first - theirs)
    return is_sound, f"loss {ours:.3g}; the twin's goes from {first:.3g} to {theirs:.3g}"


def judge(case, folder):
    """Whether the fix says "Verified", whether its end is sound (None: nothing to paste), why."""
    source = (case / "faulty.py").read_text()
    fix = printed_fix(folder / "watched", source)
    if not (fix and fix["edits"]):
        return bool(fix and fix["verified"]), None, fix["text"][:90] if fix else "no finding"
    pasted = execute(folder / "pasted", with_edits(source, fix["edits"]) + FINITE_WEIGHTS)
    twin = execute(folder / "twin", (case / "fixed.py").read_text())
    return bool(fix["verified"]), *compared(pasted, twin)


def is_wanted(case):
    label = case / "case.json"
    return not label.exists() or json.loads(label.read_text())["family"] in ("nonfinite", "index")


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("folders", nargs="+", type=Path, metavar="FOLDER")
    parser.add_argument("--keep", type=Path, metavar="DIR", help="keep each run in this new folder")
    options = parser.parse_args()
    found = (path.parent for folder in options.folders for path in folder.rglob("faulty.py"))
    cases = sorted(filter(is_wanted, found))
    if not cases:
        parser.error("these folders hold no NaN or index case")
    sound = wrong = 0
    with tempfile.TemporaryDirectory() as scratch:
        for number, case in enumerate(cases):
            folder = (options.keep or Path(scratch)) / f"{number}-{case.name}"
            is_verified, is_sound, why = judge(case, folder)
            end = {True: "sound", False: "UNSOUND", None: "no lines"}[is_sound]
            claim = "verified" if is_verified else "advice"
            print(f"{case.name:34} {claim:9} {end:9} {' '.join(why.split())}", flush=True)
            sound += bool(is_sound)
            wrong += is_verified and is_sound is False
    print(f"{sound} of {len(cases)} end soundly; {wrong} verified fixes do not")
    return int(wrong > 0)


if __name__ == "__main__":
    sys.exit(main())
