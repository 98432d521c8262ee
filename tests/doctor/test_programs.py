"""`doctor -- COMMAND`."""

import os
import subprocess

import pytest
from support.harness import FIRSTFAULT
from support.workshop import ALONE, GIVES_7, GIVES_42, MAIN, USES_PART, alarm, assert_clean

# Tries each library without a word, and ends with the status given first.
TRIES_QUIETLY = """
    #include <dlfcn.h>
    #include <stdlib.h>
    int main(int count, char **words) {
        for (int n = 2; n < count; n++) dlopen(words[n], RTLD_NOW);
        return atoi(words[1]);
    }
"""


def test_it_reports_what_was_loaded_and_from_where(shop, host):
    part = shop.library("lib/libpart.so", GIVES_42)
    user = shop.library("libuser.so", USES_PART, part, runpath="$ORIGIN/lib")

    run = shop.doctor("--", host, user)

    assert_clean(run)
    assert run.stdout == "42\n"
    loaded = run.report["environment"]["program"]["loaded"]
    assert {"file": str(part), "by": str(user), "via": "RUNPATH"} in loaded
    assert "through RUNPATH: libpart.so" in " ".join(run.stderr.split())


def test_program_that_cannot_start_is_explained(shop):
    part = shop.library("lib/libpart.so", GIVES_42)
    program = shop.program("run", part, source=USES_PART + "\n" + MAIN)

    run = shop.doctor("--", program)

    assert (run.status, run.report["environment"]["program"]["status"]) == (1, 127)
    assert (alarm(run)["rule"], alarm(run)["reproduced"]) == ("library/unreachable", True)


def test_undefined_symbol_in_a_plug_in_is_explained(shop, host):
    part = shop.library("libpart.so", GIVES_42)
    user = shop.library("libuser.so", USES_PART, part, runpath="$ORIGIN")
    shop.library(part, "int older;")

    finding = alarm(shop.doctor("--", host, user))

    assert (finding["rule"], finding["evidence"]["expected_in"]) == ("library/symbol", "libpart.so")


def test_search_path_that_a_script_sets_is_seen(shop, host):
    part = shop.library("app/libpart.so", GIVES_42)
    user = shop.library("app/libuser.so", USES_PART, part, runpath="$ORIGIN")
    shop.library("other/libpart.so", GIVES_7)

    run = shop.doctor("--", "sh", "-c", f"LD_LIBRARY_PATH={shop / 'other'} {host} {user}")

    assert (run.stdout, alarm(run)["rule"]) == ("7\n", "library/shadowed")


def test_failure_that_the_program_gets_over_is_no_alarm(shop, host):
    run = shop.doctor("--", "sh", "-c", f"{host} libabsent.so.1; echo CUDA error: out of memory")

    assert_clean(run)
    assert {finding["rule"] for finding in run.report["findings"]} == {
        "library/missing",
        "library/vendor-error",
    }


@pytest.mark.parametrize(
    ("status", "tried", "noted"),
    [
        ("1", ["libabsent.so.1"], True),
        ("1", ["libabsent.so.1", "libabsent.so.1"], True),
        ("1", ["libabsent.so.1", "libm.so.6"], False),
        ("0", ["libabsent.so.1", "libabsent.so.1"], False),
    ],
)
def test_library_missed_just_before_a_silent_failure_is_a_note(shop, status, tried, noted):
    run = shop.doctor("--", shop.program("tries", source=TRIES_QUIETLY), status, *tried)

    found = [(finding["rule"], finding["severity"]) for finding in run.report["findings"]]
    assert found == [("crash/exit", "error")] * int(status) + [("library/missing", "note")] * noted
    said = " ".join(run.stderr.split())
    assert ("asks for libabsent.so.1" in said, "It may be optional" in said) == (noted, noted)
    assert "needs" not in said


def test_failure_that_is_not_native_is_not_blamed_on_a_library(shop):
    run = shop.doctor("--", "sh", "-c", "cat; exit 3", input="passed on")

    assert (run.status, run.stdout, alarm(run)["rule"]) == (1, "passed on", "crash/exit")
    assert "It ended with: passed on" in alarm(run)["cause"]
    assert "The program ended with status 3." in run.stderr


def test_static_program_is_not_called_clean(shop):
    run = shop.doctor("--", shop.program("run", "-static", source=ALONE + "\n" + MAIN))

    assert (run.status, run.stdout) == (2, "42\n")
    assert "the program is static" in run.stderr


def test_terminal_stays_a_terminal(shop):
    reader, writer = os.openpty()

    command = [*FIRSTFAULT, "doctor", "--", "sh", "-c", "test -t 1 && ! test -t 2 && echo both"]
    subprocess.run(command, cwd=shop.folder, stdout=writer, stderr=subprocess.DEVNULL, check=True)

    os.set_blocking(reader, False)
    assert os.read(reader, 100) == b"both\r\n"
