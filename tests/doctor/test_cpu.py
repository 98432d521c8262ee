"""Real libraries on emulated CPUs."""

import os
import shutil
from pathlib import Path

import pytest
from support.harness import text_of
from support.pages import assert_shows, examples
from support.workshop import ALONE, MKL, alarm, assert_clean, emulated, require

from firstfault.native.cpuid import this_cpu
from firstfault.observations.cpu import Cpu
from firstfault.rules.cpu import hidden_features

NO_AES = "Skylake-Client,-aes"
DRAWS = """
import ctypes, sys
mkl = ctypes.CDLL(sys.prefix + "/lib/libmkl_rt.so.2")
stream, out = ctypes.c_void_p(), (ctypes.c_float * 8)()
mkl.vslNewStream(ctypes.byref(stream), 15 << 20, 1)
status = mkl.vsRngGaussian(1, stream, 8, out, ctypes.c_float(0), ctypes.c_float(1))
if status:
    %s
"""
DRAWS_IN_C = r"""
    #include <stdio.h>
    int vslNewStream(void **, int, unsigned);
    int vsRngGaussian(int, void *, int, float *, float, float);
    int main(void) {
        void *stream;
        float out[8];
        vslNewStream(&stream, 15 << 20, 1);
        int status = vsRngGaussian(1, stream, 8, out, 0, 1);
        if (status) fprintf(stderr, "MKL error. {:error-code %d}\n", status);
        return status != 0;
    }
"""
USES_AVX2 = 'int answer(void) { __asm__("vpaddd %ymm0, %ymm0, %ymm0"); return 42; }'


def assert_blames_aes(text):
    text = " ".join(text.split())
    assert "ARS5 needs AES-NI" in text
    assert "(Skylake), has AES-NI" in text
    assert "firmware" in text and "hypervisor" in text


def test_cpuid_agrees_with_the_kernel():
    emulated("max")
    flags = next(t for t in Path("/proc/cpuinfo").read_text().splitlines() if t.startswith("flags"))
    names = {
        "aes": "AES-NI",
        "avx2": "AVX2",
        "avx512f": "AVX-512F",
        "sse4_2": "SSE4.2",
        "fma": "FMA",
    }

    features = this_cpu().features

    assert {flag for flag in names if names[flag] in features} == names.keys() & set(flags.split())


def test_doctor_traces_mkls_error_to_the_hidden_feature(shop):
    shop.venv(with_mkl=True)

    finding = alarm(run := shop.inside("doctor", under=emulated(NO_AES)))
    healthy = shop.inside("doctor")

    assert_blames_aes(finding["text"])
    assert "-1140" in finding["cause"] and "Philox" in finding["fix"]["text"]
    assert (finding["reproduced"], finding["fix"]["verified"]) == (True, True)
    assert_shows(examples("MKL")[0][1], run.stdout.replace("env/lib", "mkl/lib"))
    assert_clean(healthy)
    assert healthy.report["environment"]["probes"]["MKL ARS5"] == "passed"


@pytest.mark.parametrize(
    "ending", ["raise OSError(status)", "assert not status", "print(status); sys.exit(1)"]
)
def test_run_traces_it_in_the_programs_own_cpu(shop, ending):
    shop.venv(with_mkl=True)
    shop.write("train.py", DRAWS % ending)

    run = shop.inside("run", "--", *emulated(NO_AES), shop.python, "train.py")

    assert_blames_aes(text_of(run.finding))
    assert (run.status, run.finding["fix"]["verified"]) == (1, True)
    healthy = shop.inside("run", "train.py")
    assert (healthy.status, healthy.report["findings"]) == (0, [])


def test_program_that_uses_another_generator_gets_no_alarm(shop):
    shop.venv(with_mkl=True)
    shop.write("train.py", DRAWS.replace("15 << 20", "16 << 20") % "sys.exit(1)")

    assert_clean(shop.inside("run", "--", *emulated(NO_AES), shop.python, "train.py"))


def test_explain_checks_this_machine(shop):
    shop.venv()
    message = "Execution error (ExceptionInfo).\nMKL error. {:error-code -1140}"

    there = shop.inside("explain", under=emulated(NO_AES), input=message)
    here = shop.inside("explain", message)

    assert_blames_aes(there.stdout)
    assert "needs AES-NI" in here.stdout and "cpu/missing-feature" not in here.stdout


def test_program_in_another_language_is_traced(shop):
    require(MKL.exists(), "the package mkl==2022.0.2")
    shop.venv()
    program = shop.program("draw", MKL, source=DRAWS_IN_C, rpath=MKL.parent)
    command = ["--", *emulated(NO_AES), program]

    from_outside = alarm(shop.inside("doctor", *command))
    from_inside = alarm(shop.inside("doctor", *command, under=emulated(NO_AES)))

    assert "needs AES-NI" in from_outside["text"] and "emulator" in from_outside["text"]
    assert_blames_aes(from_inside["text"])
    assert_clean(shop.inside("doctor", "--", program))


@pytest.mark.parametrize(("cpu", "notes"), [(NO_AES, 1), ("qemu64", 1), ("Nehalem", 0)])
def test_feature_that_nothing_needs_is_at_most_a_note(shop, cpu, notes):
    shop.venv()

    run = shop.inside("doctor", shop.library("libuser.so", ALONE), under=emulated(cpu))

    assert_clean(run)
    assert [f["rule"] for f in run.report["findings"]] == ["cpu/hidden-feature"] * notes


def test_sigill_names_library_instruction_and_extension(shop):
    shop.venv()
    shop.library("libkernel.so", USES_AVX2)
    shop.write("train.py", "import ctypes\nctypes.CDLL('./libkernel.so').answer()")

    old = shop.inside("run", "--", *emulated("Nehalem"), shop.python, "train.py").finding
    masked = shop.inside("run", "--", *emulated("Haswell,-avx2"), shop.python, "train.py").finding

    assert "`vpaddd ymm0, ymm0, ymm0` in libkernel.so needs AVX2" in old["cause"]
    assert (old["location"]["line"], "firmware" in text_of(old)) == (2, False)
    assert "has AVX2, so most likely the firmware or a hypervisor" in masked["cause"]


def test_probe_that_dies_of_sigill_names_the_extension(shop):
    site = shop.venv()
    shop.extension(site / "paddle/base", USES_AVX2)
    shop.write(site / "paddle/__init__.py", "from . import base")

    finding = alarm(shop.inside("doctor", under=emulated("Nehalem")))

    assert finding["title"] == "paddle needs AVX2, which this CPU does not report"
    assert "vpaddd" in finding["cause"]


def test_recorded_level_is_held_against_the_cpu(shop, host):
    shop.venv()
    library = shop.library("libfast.so", ALONE, "-Wl,-z,x86-64-v3")

    assert "ISA level is lower" in shop.run(*emulated("Nehalem"), host, library).stderr
    assert "AVX2" in alarm(shop.inside("doctor", library, under=emulated("Nehalem")))["cause"]
    assert shop.run(*emulated("Haswell"), host, library).stdout == "42\n"
    assert_clean(shop.inside("doctor", library, under=emulated("Haswell")))


def test_probe_checks_the_answer(shop):
    shop.venv(with_mkl=True)
    broken_blas = shop.library("libbad.so", "void cblas_dgemm(void) {}", MKL, rpath=MKL.parent)
    os.unlink(shop / "env/lib/libmkl_rt.so.2")
    shutil.copy(broken_blas, shop / "env/lib/libmkl_rt.so.2")

    finding = alarm(shop.inside("doctor"))

    assert (finding["rule"], finding["title"]) == ("cpu/probe", "MKL BLAS computes a wrong answer")


@pytest.mark.parametrize(
    ("source", "rules", "says"),
    [
        ("import os; os.abort()", ["cpu/probe"], "dies of SIGABRT"),
        ("raise ValueError('bad build')", ["library/load-failure"], "ValueError: bad build"),
        ("import time; time.sleep(600)", [], "numpy, whose test took over 1 s"),
    ],
)
def test_doctor_outlives_its_probes(shop, source, rules, says):
    shop.write(shop.venv() / "numpy/__init__.py", source)

    run = shop.inside("doctor", *([] if rules else ["--time-limit", "1"]))

    assert [finding["rule"] for finding in run.alarms] == rules
    assert says in " ".join(run.stdout.split())


@pytest.mark.parametrize(
    ("brand", "model", "hidden"),
    [
        ("Intel(R) Core(TM) i5-9400F CPU @ 2.90GHz", 0x9E, ["AES-NI", "AVX", "AVX2", "FMA"]),
        ("Intel(R) Pentium(R) CPU G4560 @ 3.50GHz", 0x9E, ["AES-NI"]),
        ("Intel(R) Core(TM) i3-2100 CPU @ 3.10GHz", 0x2A, ["AVX"]),
        ("A model from the future", 0xFE, []),
    ],
)
def test_cheaper_parts_are_not_held_to_their_designs_features(brand, model, hidden):
    features = frozenset(["SSE4.1", "SSE4.2", "POPCNT"])

    cpu = Cpu(vendor="GenuineIntel", brand=brand, family=6, model=model, features=features)

    assert hidden_features(cpu) == hidden
