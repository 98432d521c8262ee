"""Run each script in a fork of one process, since importing Paddle takes longer than they do.

A script's output goes to NAME.out, followed by all that watching it could have disturbed.
"""

import atexit
import gc
import hashlib
import json
import os
import runpy
import sys
from pathlib import Path

import paddle


def digest(tensor):
    if tensor is None or not (tensor.is_dense() and tensor._is_initialized()):
        return ""
    return hashlib.sha256(tensor.numpy().tobytes()).hexdigest()[:12]


def run(script):
    os.dup2(os.open(Path(script).with_suffix(".out"), os.O_WRONLY | os.O_CREAT), 1)
    variables = runpy.run_path(os.path.abspath(script), run_name="__main__")
    paddle.disable_static()
    print("random state", digest(paddle.rand([4])))
    for name, value in sorted(variables.items()):
        if isinstance(value, paddle.nn.Layer):
            tensors = [*value.state_dict().values(), *(p.grad for p in value.parameters())]
            print(name, value.training, *map(digest, tensors))


def end(script):
    """As an interpreter ends, without the time that it takes to unload Paddle."""
    status = 0
    try:
        run(script)
    except SystemExit as leaving:
        status = leaving.code or 0
    except Exception:
        sys.excepthook(*sys.exc_info())
        status = 1
    atexit._run_exitfuncs()
    sys.stdout.flush()
    os._exit(status)


if __name__ == "__main__":
    gc.freeze()  # Or each fork would go through all of Paddle's objects at each collection.
    statuses = {}
    for script in sys.argv[1:]:
        if not (child := os.fork()):
            end(script)
        statuses[Path(script).stem] = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
    Path("statuses.json").write_text(json.dumps(statuses))
