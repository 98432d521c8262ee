"""Run each script as a job of forked ranks. torchrun would import PyTorch anew for every one."""

import gc
import multiprocessing
import multiprocessing.connection
import os
import runpy
import sys

import torch._dynamo
import torch.distributed.fsdp  # noqa: F401
from ports import reserved_port

# A script's globals live until its rank exits. Freeing DDP joins gloo's worker with the GIL held,
# which hangs if that worker needs the GIL to free its last collective.
kept = []


def rank(script, number, size, port):
    place = {"RANK": number, "LOCAL_RANK": number, "WORLD_SIZE": size, "MASTER_PORT": port}
    os.environ.update({name: str(value) for name, value in place.items()}, MASTER_ADDR="127.0.0.1")
    kept.append(runpy.run_path(os.path.abspath(script), run_name="__main__"))


if __name__ == "__main__":
    gc.freeze()  # Or each rank's collections would copy all of PyTorch's objects.
    size, failed = int(sys.argv[1]), False
    for script in sys.argv[2:]:
        with reserved_port() as port:
            fork = multiprocessing.get_context("fork")
            ranks = [fork.Process(target=rank, args=(script, n, size, port)) for n in range(size)]
            for process in ranks:
                process.start()
            for process in ranks:
                process.join()
        failed |= any(process.exitcode for process in ranks)
    sys.exit(failed)
