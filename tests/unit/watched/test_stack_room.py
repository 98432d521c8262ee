"""The frames that we lend ourselves all come back."""

import subprocess
import sys

PROGRAM = """
import sys
from firstfault.watched import stack_room

def ours(nesting):
    frames = nesting >= stack_room.SHALLOW and stack_room.lend_frames(nesting, 1)
    try:
        theirs(nesting, 2)
    finally:
        if frames:
            stack_room.take_back_frames(frames)

def theirs(nesting, levels):
    theirs(nesting, levels - 1) if levels else ours(nesting + 1)

for limit in range(100, 112):
    sys.setrecursionlimit(limit)
    try:
        ours(0)
    except RecursionError:
        print(sys.getrecursionlimit() - limit)
"""


def test_limit_is_the_programs_again_wherever_the_recursion_ends():
    run = subprocess.run([sys.executable, "-c", PROGRAM], capture_output=True, text=True)

    assert run.stdout.split() == ["0"] * 12, run.stderr
