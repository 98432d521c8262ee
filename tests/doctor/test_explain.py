"""`explain` on error text."""

import re
import subprocess
from importlib.util import find_spec
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st
from support.harness import FIRSTFAULT, firstfault
from support.workshop import GIVES_42, USES_PART

from firstfault.doctor import vendor_codes
from firstfault.doctor.symptoms import last_words, recognise

PIECES = [
    *("Traceback (most recent call last):\n", '  File "/a/site-packages/{b}/c.py", line 1, in '),
    *("<module>\n", "ImportError: ", "was the direct cause of", "NCCL WARN ", "{clue}", "\n"),
    *("_ARRAY_API not found", "sm_", "120", " is not compatible", ": undefined symbol: "),
]


@pytest.mark.parametrize(
    ("text", "title"),
    [
        ("MKL error -1140", "MKL error -1140: VSL_RNG_ERROR_ARS5_NOT_SUPPORTED"),
        ("-1140", "MKL error -1140: VSL_RNG_ERROR_ARS5_NOT_SUPPORTED"),
        ("vslNewStream failed with status -3", "MKL error -3: VSL_ERROR_BADARGS"),
        ("oneDNN error: status 3", "oneDNN error 3: dnnl_unimplemented"),
        (
            "cuda runtime error (710) : device-side assert triggered",
            "CUDA error 710: cudaErrorAssert",
        ),
        ("OSError: (External) CUDA error(35), ", "CUDA error 35: cudaErrorInsufficientDriver"),
        ("CUDA failure 100: ; GPU=0", "CUDA error 100: cudaErrorNoDevice"),
        ("CUresult = 209", "CUDA error 209: CUDA_ERROR_NO_BINARY_FOR_GPU"),
        (
            "\x1b[31mcuBLAS\x1b[0m error 15 at ggml-cuda.cu:7548",
            "cuBLAS error 15: CUBLAS_STATUS_NOT_SUPPORTED",
        ),
        (
            "CUDNN failure 4000",
            "cuDNN error 4000 in version 9, 4 in version 8: CUDNN_STATUS_INTERNAL_ERROR",
        ),
        ("cudnn error 6", "cuDNN error 6 in version 8: CUDNN_STATUS_ARCH_MISMATCH"),
        ("NCCL error in: a.cpp:1191, unhandled system error", "NCCL error 2: ncclSystemError"),
        (
            "ImportError: libcudnn.so.8: cannot open shared object file",
            "libcudnn.so.8 was not found",
        ),
        (
            "/x/_C.so: undefined symbol: _ZN3c105ErrorC2Ev",
            "the symbol _ZN3c105ErrorC2Ev is undefined",
        ),
        (
            "/l/libstdc++.so.6: version `GLIBCXX_3.4.30' not found",
            "the symbol version GLIBCXX_3.4.30 was not found",
        ),
        (
            "UnsatisfiedLinkError: no jniblas in java.library.path",
            "Java did not find the library jniblas",
        ),
    ],
)
def test_error_is_recognised(text, title):
    assert [symptom.title for symptom in recognise(text)] == [title]


@pytest.mark.parametrize(
    "text",
    [
        "step 3 loss -1140",
        "MKL 2024.1, reward -1140.5",
        "Intel MKL ERROR: Parameter -4 was incorrect on entry to DGEMM",
        "CUDA 12.4, cuDNN 9, NCCL version 2.21.5",
        "cuda:1 error 0.25; cuda error 3.5e-4",
        "ncclCommInitRank complete, CUDNN_STATUS_SUCCESS",
    ],
)
def test_ordinary_output_is_no_error(text):
    assert recognise(text) == []


@pytest.mark.parametrize(
    ("text", "says"),
    [
        ("DataLoader worker (pid 77) is killed by signal: Bus error.", "--shm-size"),
        ("unable to write to file </torch_18692_1954506624>: No space left", "--shm-size"),
        ("n:1:1 [0] NCCL WARN Error: failed to extend /dev/shm/nccl-x to 9 bytes", "--shm-size"),
        ("NCCL WARN Duplicate GPU detected : rank 0 and rank 1 both on", "ranks 0 and 1 use"),
        ("NCCL WARN Bootstrap : no socket interface found", "NCCL_SOCKET_IFNAME"),
        ("NCCL WARN socketStartConnect: Connect to 172.17.0.1<5> failed : No", "to 172.17.0.1"),
        ("NCCL WARN Cuda failure 'out of memory'", "An allocation failed"),
        ("NCCL WARN Could not find real path of /sys/class", "NCCL warned: Could not find"),
        (
            "[Rank 1] Watchdog caught collective operation timeout: WorkNCCL(SeqNum=2, "
            "OpType=ALLREDUCE, NumelIn=1, Timeout(ms)=600000) ran for 600027 milliseconds",
            "timed out in ALLREDUCE The rank that printed this waited",
        ),
        ("RTX 5090 with CUDA capability sm_120 is not compatible with the current", "/cu130"),
        ("Found GPU0 GTX 1080 which is of compute capability (CC) 6.1.", "/cu126"),
        ("Mismatched GPU Architecture: compiled for 75 80 ,but your current GPU is 120", "cu129"),
        ("Failed to initialize NVML: Driver/library version mismatch", "Reboot"),
        ("RuntimeError: Cannot re-initialize CUDA in forked subprocess.", "spawn"),
        (
            'Traceback (most recent call last):\n  File "t.py", line 1, in <module>\n  File '
            '"/x/site-packages/cv2/__init__.py", line 9, in <module>\n'
            "AttributeError: _ARRAY_API not found\n"
            "ImportError: numpy.core.multiarray failed to import",
            "cv2 was built for NumPy 1",
        ),
        (
            "ImportError      Traceback (most recent call last)\nCell In[1], line 1\n"
            "File ~/env/site-packages/paint/io.py:6\n----> 6 from hub import fetch\n\n"
            "ImportError: cannot import name 'fetch' from 'hub'",
            "paint failed as it was imported",
        ),
        (
            "../site-packages/paint/io.py:6: in <module>\n    hub.fetch\nE   AttributeError: no",
            "paint failed as it was imported",
        ),
        ("module compiled against API version 0x10 but this version of numpy is 0xe", "newer"),
        ("MKL_THREADING_LAYER=INTEL is incompatible with libgomp.so.1", "LAYER=GNU"),
        ("cusolver error: CUSOLVER_STATUS_INTERNAL_ERROR, when calling", "cuSOLVER error 7"),
        ("RuntimeError: cuFFT error: CUFFT_INTERNAL_ERROR", "CUDA 11.8"),
        (
            "libcusparse.so.12: undefined symbol: __nvJitLinkComplete_12_4, version "
            "libnvJitLink.so.12",
            "libcusparse.so.12 needs libnvJitLink.so.12 of CUDA 12.4 or later",
        ),
        ("liba.so.9: undefined symbol: f, version libb.so.9", "another release of libb.so.9"),
        ("The NVIDIA driver on your system is too old (found version 11040)", "serves CUDA 11.4,"),
        ("NVIDIA driver on your system is too old (found version 12020)", "release 580 or later"),
        (
            "/opt/miniconda3/envs/a/bin/../lib/libstdc++.so.6: version `GLIBCXX_3.4.29' not found",
            "conda install --prefix /opt/miniconda3/envs/a 'conda-forge::libstdcxx-ng>=11'",
        ),
        (
            "/lib/libstdc++.so.6: version `GLIBCXX_3.4.30' not found (required by "
            "/opt/miniconda3/lib/python3.9/a.so)",
            ">=12' && export LD_LIBRARY_PATH=/opt/miniconda3/lib",
        ),
        ("cuFFT error(2)", "CUFFT_ALLOC_FAILED"),
        ("Library libcublas.so.12 is not found or cannot be loaded", "libcublas.so.12 was not"),
    ],
)
def test_message_that_people_paste(text, says):
    (symptom,) = recognise(text)

    assert says in f"{symptom.title} {symptom.meaning} {symptom.advice}"


@given(st.lists(st.sampled_from(PIECES) | st.text(max_size=3), max_size=12).map("".join))
def test_any_log_is_read_without_an_error(text):
    assert all(symptom.title for symptom in recognise(text))
    assert last_words(text) in text or "\x1b" in text


def test_onednn_codes_are_those_of_its_header():
    header = Path(find_spec("torch").origin).with_name("include")
    text = (header / "oneapi/dnnl/dnnl_common_types.h").read_text().partition("} dnnl_status_t")[0]
    stated = {(int(n), name) for name, n in re.findall(r"(dnnl_\w+) = (\d+),", text)}

    ours = {(n, name) for source, n, name in vendor_codes._table() if source == "oneDNN"}

    assert ours == stated - {(0, "dnnl_success")}


def test_every_code_is_found_by_its_name():
    names = {name for _, _, name in vendor_codes._table()}

    assert {
        name for name in names if [s.code for s in recognise(f"got {name}.")] != [name]
    } == set()
    assert set(vendor_codes._PHRASES.values()) <= names


def test_log_on_stdin_is_traced_to_this_machines_files(shop, host):
    part = shop.library("libpart.so.1", GIVES_42)
    user = shop.library("my libs/libuser.so", USES_PART, part, runpath="$ORIGIN")
    shop.library("my libs/libpart.so.1", "int older;")
    shop.venv()
    log = f"starting\n{shop.run(host, user).stderr}giving up\n"

    said = " ".join(shop.inside("explain", input=log).stdout.split())

    assert "the symbol part is undefined" in said
    assert "most likely belongs to my libs/libpart.so.1" in said


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_log_saved_on_windows(encoding):
    log = "é\r\nCUBLAS_STATUS_ALLOC_FAILED\r\n".encode(encoding)

    done = subprocess.run([*FIRSTFAULT, "explain", "-"], input=log, capture_output=True)

    assert done.stdout.startswith(b"cuBLAS error 3")


def test_text_without_a_known_error_is_refused(tmp_path):
    run = firstfault(tmp_path, "explain", "KeyError: 'label'")

    assert (run.status, run.stdout, run.stderr.count("\n")) == (2, "", 1)


def test_open_and_silent_stdin_still_lists_the_rules():
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([*FIRSTFAULT, "explain"], **pipes) as process:
        assert b"library/soname" in process.stdout.read()
