"""Programs that run into the kernel's limits, for real."""

import sys

import pytest
from support.harness import FIRSTFAULT
from support.workshop import alarm, require, tool

from firstfault.doctor.symptoms import recognise
from firstfault.observations.limits import Limits
from firstfault.rules.limits import judge_limit

# As a loader's worker does: it maps more than there is room for, and its parent reports that.
FILLS = """
import mmap, os
if (worker := os.fork()) == 0:
    file = os.open("/dev/shm/batch", os.O_RDWR | os.O_CREAT)
    os.ftruncate(file, 2**22)
    mmap.mmap(file, 2**22).write(bytes(2**22))
    os._exit(0)
if os.wait()[1]:
    raise RuntimeError(f"DataLoader worker (pid {worker}) is killed by signal: Bus error.")
"""
KEEPS = "import os\nkept = [os.pipe() for _ in range(100)]"


@pytest.fixture
def cramped(shop):
    """Starts a command that has a /dev/shm of its own, of 1 MiB."""
    apart = [tool("unshare"), "--map-root-user", "--mount", "sh", "-c"]
    apart += ['mount -t tmpfs -o size=1m tmpfs /dev/shm && exec "$@"', "sh"]
    require(shop.run(*apart, "true").status == 0, "a mount namespace")
    return apart


@pytest.mark.parametrize("command", [["doctor", "--", sys.executable], ["run"]], ids=str)
def test_small_shared_memory_is_measured(shop, cramped, command):
    shop.write("train.py", FILLS)
    shop.venv()

    finding = alarm(shop.inside(command[0], *command[1:], "train.py", under=cramped))

    assert "/dev/shm holds 1 MiB" in finding["cause"] and "--shm-size=8g" in finding["text"]


def test_collate_function_is_not_blamed_for_a_small_shared_memory(shop, cramped):
    loader = "torch.utils.data.DataLoader([torch.zeros(2**18)] * 4, batch_size=4, num_workers=1)"
    shop.write("train.py", f"import torch\nfor batch in {loader}: pass")

    run = shop.run(*cramped, *FIRSTFAULT, "run", "--out", "out", "train.py")

    assert alarm(run)["rule"] == "limit/shared-memory"


@pytest.mark.parametrize("command", [["doctor", "--", sys.executable], ["run"]], ids=str)
def test_limit_on_open_files_is_named(shop, command):
    shop.write("train.py", KEEPS)
    shop.venv()

    under = ["sh", "-c", 'ulimit -Sn 64 && exec "$@"', "sh"]
    finding = alarm(shop.inside(command[0], *command[1:], "train.py", under=under))

    assert finding["title"] == "a process ran out of open files, and the limit is 64"
    raise_it = finding["fix"]["text"].splitlines()[1]
    cured = shop.run(*under, "sh", "-c", f"{raise_it} && {sys.executable} train.py")
    assert cured.status == 0


@pytest.mark.parametrize(("line", "ending"), [("exec {}", "is 64"), ("{}; exit 1", "open files")])
def test_limit_that_the_command_sets_is_stated_only_if_it_was_read(shop, line, ending):
    shop.write("train.py", KEEPS)

    run = shop.doctor(
        "--", "sh", "-c", "ulimit -n 64; " + line.format(f"{sys.executable} train.py")
    )

    assert alarm(run)["rule"] == "limit/open-files" and alarm(run)["title"].endswith(ending)


@pytest.mark.parametrize(
    ("text", "low", "roomy", "fix"),
    [
        (
            "NCCL WARN Error while creating shared memory segment /dev/shm/nccl-a (size 9637888)",
            Limits(shared_bytes=2**35, shared_free_bytes=2**20),
            Limits(shared_bytes=2**35, shared_free_bytes=2**34),
            "--shm-size=128g",
        ),
        (
            "NCCL WARN Call to ibv_reg_mr failed with error Cannot allocate memory",
            Limits(locked_bytes=2**16, most_locked_bytes=2**16),
            Limits(),
            "--ulimit memlock=-1",
        ),
        (
            "RuntimeError: received 0 items of ancdata",
            Limits(open_files=1024, most_open_files=1024),
            Limits(open_files=2**20),
            "--ulimit nofile=",
        ),
    ],
)
def test_limit_is_blamed_only_where_it_is_low(text, low, roomy, fix):
    (symptom,) = recognise(text)

    assert fix in judge_limit(symptom, low)[0].fix.text
    assert judge_limit(symptom, roomy)[0] is None
