"""The program waits for as few of our imports as can be."""

import sys

from support.harness import execute, place

PROBE = """
import sys
from firstfault.cli import main

def at_start(event, arguments):
    if event == "subprocess.Popen" and arguments[1][1:] == ["train.py"]:
        print(*sys.modules)

sys.addaudithook(at_start)
main(["run", "train.py"])
print(*sys.modules)
"""


def test_healthy_run_imports_little_before_the_program_and_nothing_for_ranks(tmp_path):
    run = execute([sys.executable, "-c", PROBE], place(tmp_path, "pass"))

    before, after = (set(line.split()) for line in run.stdout.splitlines())
    late = {"firstfault.findings", "firstfault.render", "firstfault.watched.bootstrap"}
    assert not before & late
    assert "firstfault.findings" in after
    assert not after & {"firstfault.observations.distributed", "jinja2", "rich", "tomllib"}
