"""Run a script as `python train.py` would, in a fork of a process that has imported PyTorch.

The imports take longer than most test programs do. Only plain runs, the baseline, may use this:
firstfault has to be there before PyTorch is.
"""

import json
import os
import runpy
import signal
import sys


def serve():
    """Returns only in a child, which then ends as an interpreter does."""
    import torch
    import torch._dynamo  # The first optimizer would import it.

    for line in sys.stdin:
        folder, streams, time_limit_s = json.loads(line)
        if child := os.fork():
            print(os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]), flush=True)
            continue
        signal.alarm(time_limit_s)
        os.chdir(folder)
        os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
        for descriptor, path in enumerate(streams, 1):
            os.dup2(os.open(path, os.O_WRONLY | os.O_CREAT), descriptor)
        torch.seed()  # A program that forgets its seed must not seem to repeat.
        return True
    return False


if __name__ == "__main__" and serve():
    sys.path[0], sys.argv = os.getcwd(), ["train.py"]
    runpy.run_path(os.path.abspath("train.py"), run_name="__main__")
