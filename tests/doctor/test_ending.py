"""Which of a failed command's errors it ended with."""

import sys

import pytest
from support.workshop import alarm

from firstfault.doctor import ending
from firstfault.doctor.symptoms import recognise

MISS = "libabsent.so.7: cannot open shared object file: No such file or directory\n"
OF_NCCL = f"n:1:1 [0] NCCL INFO NET/Plugin : dlerror={MISS}"
TRIES = """
import ctypes
try:
    ctypes.CDLL("libabsent.so.7")
except OSError as error:
    print(error)
raise ValueError("bad rate")
"""


def raised(message):
    return f'Traceback (most recent call last):\n  File "t.py", line 1, in <module>\n{message}\n'


def test_optional_library_is_a_note_beside_the_exception(shop):
    run = shop.doctor("--", sys.executable, "-Sc", TRIES)

    assert alarm(run)["rule"] == "crash/exit" and "ValueError: bad rate" in alarm(run)["cause"]
    assert [finding["rule"] for finding in run.report["findings"][1:]] == ["library/missing"]


def test_load_that_was_only_printed_is_not_called_real(shop):
    shop.venv()

    finding = alarm(shop.inside("doctor", "--", "sh", "-c", f"echo '{MISS}'; exit 1"))

    assert "real loader" not in finding["cause"]


@pytest.mark.parametrize(
    ("log", "is_survived"),
    [
        (MISS + raised("RuntimeError: bad shape"), True),
        (raised(f"OSError: {MISS}") + raised("KeyError: 'lr'"), True),
        (MISS + raised("ValueError: bad rate") + raised("ChildFailedError:"), True),
        (MISS + "step\n" * 200, True),
        (f"W loader.cc:64] {MISS}no such option", True),
        ("CUDA error: out of memory\n" + raised("KeyError: 'lr'"), True),
        (MISS + raised(f"OSError: {MISS}"), False),
        (raised(f"OSError: {MISS}") + "During handling of the above" + raised("KeyError"), False),
        (MISS + raised("subprocess.CalledProcessError: 127"), False),
        (MISS + "\tat Main.main\n" * 200, False),
        ("NCCL WARN no socket interface found\n" + raised("RuntimeError: no group"), False),
    ],
)
def test_error_counts_unless_the_program_went_on(log, is_survived):
    assert [symptom.is_survived for symptom in ending.recognise([log, ""])] == [is_survived]


def test_absent_plug_in_of_nccl_is_no_error():
    (symptom,) = recognise(OF_NCCL)

    assert symptom.title == "NCCL went on without libabsent.so.7, which is no error"
    assert symptom.topic is None and ending.recognise(["", OF_NCCL]) == []
