"""Distributions that do not fit together. Each is tiny, and real enough for pip and for Python."""

import base64
import hashlib
import json
import shlex
import sys

import pytest
from hypothesis import given
from hypothesis import strategies as st
from packaging.specifiers import SpecifierSet
from support.workshop import ALONE, GIVES_7, GIVES_42, USES_PART, alarm, assert_clean

from firstfault.doctor.requirements import is_possible
from firstfault.launch.doctor import check
from firstfault.launch.redaction import redact
from firstfault.launch.silencing import Silencer
from firstfault.observations.package import Installer, Package
from firstfault.rules import installing, releases

IMPORTS = "from ._core import answer\n"
# What `import_array` compiles to, with the headers of NumPy 1 or of NumPy 2.
USES_NUMPY = r"""
    #include <Python.h>
    const char *complaint = "module compiled against ABI version 0x%x";
    static struct PyModuleDef definition = {PyModuleDef_HEAD_INIT, "_core"};
    PyMODINIT_FUNC PyInit__core(void) {
        PyObject *numpy = PyImport_ImportModule("numpy.CORE._multiarray_umath");
        PyObject *table = numpy ? PyObject_GetAttrString(numpy, "_ARRAY_API") : 0;
        if (table && PyCapsule_GetPointer(table, 0)) return PyModule_Create(&definition);
        PyErr_Print();
        return PyErr_Format(PyExc_ImportError, "numpy.CORE.multiarray failed to import");
    }
"""
OPERATOR = "namespace c10 { int NAME() { return 42; } }"
CALLS_OPERATOR = 'namespace c10 { int NAME(); } extern "C" int answer() { return c10::NAME(); }'


@pytest.fixture
def site(shop):
    return shop.venv()


def record(site, name, version, *files, requires=(), installer="pip"):
    """As an installer leaves it, for files that are there now."""
    folder = site / f"{name.replace('-', '_')}-{version}.dist-info"
    folder.mkdir()
    lines = [f"Name: {name}", f"Version: {version}", *(f"Requires-Dist: {r}" for r in requires)]
    (folder / "METADATA").write_text("\n".join(["Metadata-Version: 2.1", *lines, ""]))
    (folder / "INSTALLER").write_text(installer)
    rows = [f"{folder.name}/{file},," for file in ("METADATA", "INSTALLER", "RECORD")]
    for path in files:
        digest = base64.urlsafe_b64encode(hashlib.sha256(path.read_bytes()).digest()).rstrip(b"=")
        rows.append(f"{path.relative_to(site)},sha256={digest.decode()},{path.stat().st_size}")
    (folder / "RECORD").write_text("\n".join(rows))
    return folder


def package(shop, site, name, version, source="", *files, **settings):
    start = shop.write(site / name.replace("-", "_") / "__init__.py", source)
    return record(site, name, version, start, *files, **settings)


def on_paper(shop):
    report = check([str(shop / "env")], [], Silencer(frozenset()), 5).report
    assert report.environment["internal_error"] is None
    return list(report.findings)


def kinds(findings):
    return [(finding.rule, finding.severity.value) for finding in findings]


def command_of(text):
    (line,) = (line for line in text.splitlines() if line.startswith("    "))
    return line.strip()


def everywhere(shop, module):
    """The one finding that `doctor`, `doctor -- COMMAND` and `run` agree on."""
    shop.write("train.py", f"import {module}")
    commands = [["doctor"], ["doctor", "--", shop.python, "train.py"], ["run", "train.py"]]
    found = [alarm(shop.inside(*command)) for command in commands]
    assert len({(f["rule"], f["severity"], f["title"], f["fix"]["text"]) for f in found}) == 1
    assert found[2]["location"]["file"] == "train.py"
    return found[0]


def beside_numpy(shop, site, headers, numpy="2.1.0"):
    record(site, "numpy", numpy)
    shop.write(site / "numpy/core/_multiarray_umath.py")  # NumPy 2 has no `_ARRAY_API` there.
    source = USES_NUMPY.replace("CORE", headers)
    core = shop.module(site / "frames/_core", source)
    package(shop, site, "frames", "1.5", "from . import _core", core, requires=["numpy>=1.20"])


def test_module_for_numpy_1_is_named_by_every_command(shop, site):
    beside_numpy(shop, site, "core")

    finding = everywhere(shop, "frames")

    assert (finding["rule"], finding["severity"]) == ("package/abi", "error")
    assert finding["title"] == "frames 1.5 was built for NumPy 1, and NumPy 2.1.0 is installed"
    assert command_of(finding["fix"]["text"]) == "env/bin/python -m pip install 'numpy<2'"


@pytest.mark.parametrize(("headers", "numpy"), [("_core", "2.1.0"), ("core", "1.26.4")])
def test_module_that_fits_its_numpy_is_left_alone(shop, site, headers, numpy):
    beside_numpy(shop, site, headers, numpy)

    assert on_paper(shop) == []


def test_numpy_is_not_downgraded_under_a_package_that_needs_2(shop, site):
    beside_numpy(shop, site, "core")
    package(shop, site, "scipy", "1.17", requires=["numpy>=2"])

    (finding,) = on_paper(shop)

    assert "scipy 1.17 rules NumPy 1 out" in finding.fix.text
    assert shlex.split(command_of(finding.fix.text))[-1] == "frames>1.5"


def torch_with(shop, site, version="2.9.1+cpu", operator="add"):
    c10 = shop.library(
        site / "torch/lib/libc10.so", OPERATOR.replace("NAME", operator), language="c++"
    )
    package(shop, site, "torch", version, "", c10)
    return c10


def vision_with(shop, site, *links, name="torchvision", requires=("torch",)):
    """It swallows the loader's error and fails later, as torchvision does."""
    source = CALLS_OPERATOR.replace("NAME", "add")
    ops = shop.library(site / name / "_C.so", source, *links, language="c++")
    start = (
        "import ctypes\ntry:\n ctypes.CDLL(__path__[0] + '/../torch/lib/libc10.so')\n"
        " ctypes.CDLL(__path__[0] + '/_C.so')\nexcept OSError:\n ops = None\nelse:\n ops = 1\n"
        f"if not ops: raise RuntimeError('operator {name}::nms does not exist')"
    )
    package(shop, site, name, "0.24.1", start, ops, requires=requires, installer="uv")


def test_cuda_build_beside_a_cpu_build(shop, site):
    vision_with(shop, site, torch_with(shop, site), shop.library("libc10_cuda.so", ALONE))

    (finding,) = on_paper(shop)

    assert finding.title.endswith("is built for CUDA, and torch 2.9.1+cpu for the CPU only")
    words = shlex.split(command_of(finding.fix.text))
    assert words[:3] == ["uv", "pip", "install"] and "torchvision==0.24.1" in words
    assert words[-1].endswith("/whl/cpu") and "libc10_cuda" not in finding.fix.text


@pytest.mark.parametrize(
    ("name", "requires", "severity", "fix"),
    [
        ("torchvision", ["torch==2.9.1"], "warning", "torchvision==0.23.0"),
        ("attention", ["torch"], "warning", "--no-binary attention attention==0.24.1"),
        ("attention", ["torch==2.9.1"], "warning", "--upgrade attention torch==2.8.0"),
        ("attention", [], "note", "--no-binary"),
    ],
)
def test_extension_for_another_pytorch(shop, site, name, requires, severity, fix):
    c10 = torch_with(shop, site, "2.8.0", operator="plus")
    vision_with(shop, site, c10, name=name, requires=requires)

    (finding,) = on_paper(shop)

    assert kinds([finding]) == [("package/abi", severity)]
    assert "needs `c10::add`" in finding.cause and fix in command_of(finding.fix.text)


def test_extension_that_has_one_build_that_fits_is_left_alone(shop, site):
    c10 = torch_with(shop, site)
    source, cuda = CALLS_OPERATOR.replace("NAME", "add"), shop.library("libc10_cuda.so", ALONE)
    files = [
        shop.library(site / "scatter/_cpu.so", source, c10, language="c++"),
        shop.library(site / "scatter/_cuda.so", source, c10, cuda, language="c++"),
    ]
    package(shop, site, "scatter", "2.1", "", *files, requires=["torch"])

    assert on_paper(shop) == []


def shared_library(shop, site, first, second, requires=()):
    """`second` overwrites the file of `first`, with a build that lacks a symbol."""
    file = site / "nvidia/nccl/lib/libpart.so.2"
    record(site, first, "2.27", shop.library(file, GIVES_42))
    core = shop.extension(
        site / "model/_core", USES_PART, file, runpath="$ORIGIN/../nvidia/nccl/lib"
    )
    package(shop, site, "model", "1.0", IMPORTS, core, requires=requires)
    record(site, second, "2.14", shop.library(file, "int older;"))


def test_overwritten_library_names_both_distributions(shop, site):
    shared_library(shop, site, "nvidia-nccl-cu12", "nvidia-nccl-cu11")

    finding = everywhere(shop, "model")

    assert finding["title"] == (
        "nvidia-nccl-cu11 2.14 has overwritten the libpart.so.2 of nvidia-nccl-cu12 2.27"
    )
    removal, renewal = command_of(finding["fix"]["text"]).split(" && ")
    assert renewal.endswith("install --force-reinstall --no-deps nvidia-nccl-cu12==2.27")
    # pip deletes the file for both, and that is found next.
    removed = shop.run(
        sys.executable, "-m", "pip", "--python", *shlex.split(removal.replace("-m pip", ""))
    )
    assert removed.status == 0, removed.stderr
    (left,) = on_paper(shop)
    assert kinds([left]) == [("package/incomplete", "error")]
    assert command_of(left.fix.text).endswith("--no-deps nvidia-nccl-cu12==2.27")


@pytest.mark.parametrize(
    ("order", "sources", "found"),
    [
        (("runtime-gpu", "runtime"), (GIVES_42, GIVES_7), [("package/collision", "warning")]),
        (("runtime", "runtime-gpu"), (GIVES_42, GIVES_7), [("package/collision", "note")]),
        (("runtime-gpu", "runtime"), (GIVES_42, GIVES_42), []),
    ],
)
def test_shared_file_that_loads_is_an_alarm_only_if_the_gpu_is_lost(
    shop, site, order, sources, found
):
    for name, source in zip(order, sources, strict=True):
        record(site, name, "1.0", shop.library(site / "runtime/libruntime.so", source))

    findings = on_paper(shop)

    assert kinds(findings) == found
    assert all(f.fix.text.startswith("Keep only runtime-gpu 1.0") for f in findings)


@pytest.mark.parametrize(
    ("requires", "found"),
    [
        ("tokenizers>=0.22,<0.23", [("package/requirement", "warning")]),
        ("tokenizers>=0.15", []),
        ("tokenizers>=0.22; python_version < '3'", []),
        ("tokenizers>=0.22; extra == 'fast'", []),
        ("requests>=99", []),
        ("torch>=2.6", []),
        ("triton", [("package/requirement", "note")]),
        ("not a requirement (", []),
    ],
)
def test_requirements_among_the_frameworks(shop, site, requires, found):
    package(shop, site, "transformers", "4.57", requires=[requires])
    for name, version in [("tokenizers", "0.15.2"), ("requests", "2"), ("torch", "2.6.0a0+df5")]:
        package(shop, site, name, version)

    assert kinds(on_paper(shop)) == found


def test_markers_are_those_of_the_examined_interpreter(shop, site):
    package(shop, site, "numba", "0.58", requires=["numpy<1.25; python_version < '3.9'"])
    package(shop, site, "numpy", "1.26.4")
    assert on_paper(shop) == []

    shop.write("env/pyvenv.cfg", "version = 3.8.18\n")

    assert kinds(on_paper(shop)) == [("package/requirement", "warning")]


def test_requirement_through_an_extra_is_followed(shop, site):
    package(shop, site, "torch", "2.14.1", requires=["cuda-toolkit[cublas]==13.0"])
    record(site, "cuda-toolkit", "13.0", requires=["nvidia-cublas==13.1.*; extra == 'cublas'"])
    record(site, "nvidia-cublas", "13.0.2")

    (finding,) = on_paper(shop)

    assert finding.title == "torch 2.14.1 requires nvidia-cublas==13.1.*, and 13.0.2 is installed"


def test_unmet_requirement_is_an_error_only_if_the_import_fails(shop, site):
    package(shop, site, "tokenizers", "0.15.2")
    package(shop, site, "peft", "0.9", requires=["tokenizers<0.22.5"])
    package(shop, site, "transformers", "4.57", requires=["tokenizers>=0.22,<0.23"])
    assert_clean(shop.inside("doctor"))

    shop.write(site / "transformers/__init__.py", "from tokenizers import DecodeStream")
    finding = everywhere(shop, "transformers")

    assert (finding["rule"], finding["severity"]) == ("package/requirement", "error")
    assert command_of(finding["fix"]["text"]).endswith("install 'tokenizers>=0.22,<0.22.5'")


def test_conda_package_whose_requirement_pip_has_replaced(shop, site):
    def of_conda(name, version, *depends):
        folder = record(site, name, version, installer="conda")
        files = [str((folder / "METADATA").relative_to(shop / "env"))]
        facts = {"name": name, "version": version, "depends": depends, "files": files}
        shop.write(f"env/conda-meta/{name}-{version}-0.json", json.dumps(facts))
        return folder

    shop.write("env/conda-meta/history", "# cmd: /opt/bin/mamba create -n env\n")
    shop.write("env/conda-meta/broken-1-0.json", "[")
    of_conda("numba", "0.60.0", "numpy >=1.22,<2.1.0a0", "python 3.11.* *_cp311", "tbb 1|2")
    numpy = of_conda("numpy", "2.0.2")
    assert on_paper(shop) == []

    numpy.rename(shop / "gone")
    record(site, "numpy", "2.3.0")
    (finding,) = on_paper(shop)

    assert finding.title == "numba 0.60.0 requires numpy>=1.22,<2.1.0a0, and 2.3.0 is installed"


@pytest.mark.parametrize(
    ("source", "title", "fix"),
    [
        ("from hub import fetch", "needs `hub.fetch`, which hub 2.0 does not", "upgrade paint hub"),
        ("import hub.old", "needs `hub.old`, which hub 2.0 does not", "upgrade paint hub"),
        ("raise OSError('hub version 2.0 is too new')", "beside hub 2.0", "upgrade paint hub"),
        ("import cv2", "imports `cv2`, which is not installed", "opencv-python-headless"),
        ("from collections import Mapping", "which Python 3.", "install --upgrade paint"),
    ],
)
def test_import_that_fails_though_the_records_agree(shop, site, source, title, fix):
    package(shop, site, "hub", "2.0")
    package(shop, site, "paint", "0.3", source, requires=["hub>=0.1"])
    shop.write("train.py", "try:\n import paint\nexcept Exception as e:\n raise OSError from e")

    # By our interpreter, which is not the one that fails.
    finding = alarm(shop.doctor("--", shop.python, "train.py"))

    assert finding["rule"] == "package/import" and title in finding["title"]
    assert command_of(finding["fix"]["text"]).endswith(fix)
    assert "before 2.0" not in finding["text"]


def test_well_known_package_is_imported_though_nothing_speaks_against_it(shop, site):
    package(shop, site, "scipy", "1.13")
    package(shop, site, "jax", "0.4", "import scipy; scipy.tril")

    assert "jax 0.4 needs `scipy.tril`" in alarm(shop.inside("doctor"))["title"]


def test_two_releases_of_a_package_whose_modules_are_named_apart(shop, site):
    for name, module in [("vision-contrib", "old.so"), ("vision", "new.so")]:
        start = shop.write(site / "cv/__init__.py", f"# Of {name}.")
        record(site, name, "4.5", start, shop.library(site / "cv" / module, ALONE))

    (finding,) = on_paper(shop)

    assert finding.title == "vision 4.5 has overwritten the package `cv` of vision-contrib 4.5"


def test_every_folder_that_a_plug_in_needs_is_in_the_fix(shop, site):
    needed = [shop.library(site / f"nvidia/{n}/lib/lib{n}.so.1", GIVES_42) for n in ("blas", "fft")]
    record(site, "nvidia-all", "1", *needed)
    uses_host = "int of_host(void); int answer(void) { return of_host(); }"
    plug_in = shop.library(site / "runtime/libcuda_provider.so", uses_host, *needed)
    opens = f"import ctypes, os; ctypes.CDLL({str(plug_in)!r}, os.RTLD_LAZY)"

    finding = alarm(shop.doctor("--", shop.python, "-c", opens))

    assert finding["fix"]["verified"]
    assert all(str(library.parent) in finding["fix"]["text"] for library in needed)


def test_requirement_in_a_fix_is_not_taken_for_a_secret():
    command = "conda install 'libstdcxx-ng>=12' 'nvidia-nvjitlink-cu12==12.*'"

    assert redact(command, []) == command
    assert "q9Zx" not in redact("conda install 'q9Zx7Lw2Pk4Rt8Vb==1'", [])


def test_error_in_a_call_or_a_main_module_is_no_failed_import(shop, site):
    main = shop.write(site / "paint/__main__.py", "import paint; paint.draw()")
    package(shop, site, "paint", "0.3", "def draw(): raise KeyError('label')", main)

    finding = alarm(shop.doctor("--", shop.python, "-m", "paint"))

    assert finding["rule"] == "crash/exit" and "KeyError: 'label'" in finding["cause"]
    assert shop.inside("run", "-m", "paint").report["findings"] == []


def test_missing_library_is_mended_by_its_packages_name(shop, site):
    core = shop.extension(
        site / "model/_core", USES_PART, shop.library("libcublas.so.11", GIVES_42)
    )
    package(shop, site, "model", "1.0", IMPORTS, core)

    (finding,) = on_paper(shop)

    assert finding.rule == "library/missing" and "model 1.0 installed _core" in finding.cause
    wheel, path = command_of(finding.fix.text).split(" && ")
    assert wheel.endswith("pip install nvidia-cublas-cu11")
    shop.library(site / "nvidia/cublas/lib/libcublas.so.11", GIVES_42)
    assert shop.run("sh", "-c", f"{path}; {shop.python} -c 'import model'").status == 0


def test_parts_of_cudnn_that_its_bundled_front_cannot_find(shop, site):
    opens = '#include <dlfcn.h>\nint part(void) { return !!dlopen("libcudnn_ops.so.9", 2); }'
    front = shop.library(site / "speech.libs/libcudnn-74a4c495.so.9.1.0", opens)
    core = shop.extension(site / "speech/_core", USES_PART, front, runpath="$ORIGIN/../speech.libs")
    complaint = "Unable to load any of {libcudnn_ops.so.9.1, libcudnn_ops.so.9, libcudnn_ops.so}"
    package(
        shop, site, "speech", "4.5", f"{IMPORTS}if not answer: exit({complaint!r})", core, front
    )
    blas = shop.library(site / "nvidia/cublas/lib/libcublas.so.12", GIVES_42)
    ops = shop.library(site / "nvidia/cudnn/lib/libcudnn_ops.so.9", USES_PART, blas)
    record(site, "nvidia-cudnn-cu12", "9.1", ops)
    record(site, "nvidia-cublas-cu12", "12.4", blas)
    assert kinds(on_paper(shop)) == [("library/unreachable", "note")]  # No GPU is here.

    finding = alarm(shop.doctor("--", shop.python, "-c", "import speech"))

    assert finding["rule"] == "library/unreachable" and finding["fix"]["verified"]
    cure = f"{command_of(finding['fix']['text'])}; {shop.python} -c 'import speech'"
    assert shop.run("sh", "-c", cure).status == 0


def test_threading_layer_is_tried(shop, site):
    refusal = "MKL_THREADING_LAYER=INTEL is incompatible with libgomp.so.1 library."
    source = f"import os\nif os.environ['MKL_THREADING_LAYER'] == 'INTEL': exit({refusal!r})"
    shop.write(site / "mkl.py", source)

    finding = alarm(shop.doctor("--", shop.python, "-m", "mkl", MKL_THREADING_LAYER="INTEL"))

    assert command_of(finding["fix"]["text"]) == "export MKL_THREADING_LAYER=GNU"
    assert finding["fix"]["verified"]


CLAUSES = st.builds(
    "{}{}.{}".format,
    st.sampled_from(["<", "<=", ">", ">=", "==", "!=", "~="]),
    *[st.integers(1, 3)] * 2,
)


@given(st.lists(CLAUSES, max_size=4))
def test_specifiers_are_possible_exactly_if_some_version_meets_them(clauses):
    releases = SpecifierSet(",".join(clauses))
    versions = [f"{a}.{b}.{c}" for a in range(5) for b in range(5) for c in range(2)]

    assert is_possible(releases) == any(map(releases.contains, versions))


@given(
    st.text(min_size=1).filter(lambda text: "\0" not in text),
    st.sampled_from(["pip", "uv", "mamba"]),
)
def test_names_stay_words_in_a_command(text, tool):
    installer = Installer(tool=tool, python=text, prefix=text)

    command = installing.reinstall(Package(name=text, version="1", installer=installer))

    assert {text, f"{text}==1"} <= set(shlex.split(command))


@pytest.mark.parametrize(
    ("torch", "vision", "audio"),
    [
        ("1.13.1", "0.14.1", "0.13.1"),
        ("2.0.1+cu118", "0.15.2", "2.0.2"),
        ("2.9.1", "0.24.1", "2.9.1"),
        ("2.14.1", "0.29.1", "2.11.*"),
        ("2.6.0a0+df5bbc0", None, None),
    ],
)
def test_releases_that_go_together(torch, vision, audio):
    assert [releases.companion_of(name, torch) for name in releases.COMPANIONS] == [vision, audio]
