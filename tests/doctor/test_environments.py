"""Python packages and wheels. A real import says whether each is broken."""

import sys
from importlib.util import find_spec

import pytest
from support.harness import text_of
from support.workshop import ALONE, GIVES_7, GIVES_42, USES_PART, alarm, assert_clean, require

IMPORTS = "from ._core import answer\n"
PRELOADS = (
    "import ctypes, os\n"
    "ctypes.CDLL(os.path.join(os.path.dirname(__file__), '..', 'vendor', 'lib', 'libpart.so.1'))\n"
)


def package_without_run_path(shop, source):
    site = shop.venv()
    part = shop.library(site / "vendor/lib/libpart.so.1", GIVES_42)
    shop.extension(site / "model/_core", USES_PART, part)
    shop.write(site / "model/__init__.py", source)
    return site, part


def imports(shop, statement="import model; print(model.answer)", **variables):
    return shop.run(shop.python, "-c", statement, **variables).stdout == "42\n"


def test_unreachable_library_is_confirmed_and_its_fix_is_tried(shop):
    package_without_run_path(shop, IMPORTS)

    on_paper, for_real = alarm(shop.doctor("env")), alarm(shop.inside("doctor"))

    assert not imports(shop)
    assert on_paper["rule"] == for_real["rule"] == "library/unreachable"
    assert (on_paper["reproduced"], on_paper["fix"]["verified"]) == (None, None)
    assert (for_real["reproduced"], for_real["fix"]["verified"]) == (True, True)


def test_package_may_load_its_library_by_hand_first(shop):
    package_without_run_path(shop, PRELOADS + IMPORTS)

    assert imports(shop)
    assert_clean(shop.doctor("env"))


@pytest.mark.parametrize("first", ["import engine\n", ""], ids=["imported", "not imported"])
def test_another_package_provides_a_library_only_if_it_is_imported(shop, first):
    site, part = package_without_run_path(shop, first + IMPORTS)
    shop.extension(site / "engine/_core", USES_PART, part, runpath="$ORIGIN/../vendor/lib")
    shop.write(site / "engine/__init__.py", IMPORTS)

    assert imports(shop) == bool(first)
    assert bool(shop.doctor("env").alarms) != bool(first)
    assert bool(shop.doctor(site / "model").alarms) != bool(first)


def test_import_that_works_overrules_the_scan(shop):
    hidden = "exec(bytes.fromhex(%r))\n" % PRELOADS.encode().hex()  # noqa: UP031
    package_without_run_path(shop, hidden + IMPORTS)

    assert imports(shop)
    assert_clean(shop.inside("doctor"))


@pytest.mark.parametrize(
    ("source", "is_fault"),
    [
        ("from . import _gpu", True),
        ("from . import backend", True),
        ("try:\n from . import _gpu\nexcept ImportError as e:\n raise OSError from e", True),
        ("def load():\n from . import _gpu\nload()", True),
        ("try:\n from . import backend\nexcept ImportError:\n pass", False),
        ("def on_gpu():\n from . import _gpu", False),
        ("", False),
    ],
)
def test_module_is_at_fault_only_if_the_package_needs_it(shop, source, is_fault):
    site = shop.venv()
    shop.extension(site / "model/_core", ALONE)
    shop.extension(site / "model/_gpu", USES_PART, shop.library("libvendor.so.9", GIVES_42))
    shop.write(site / "model/backend.py", "from model import _gpu")
    shop.write(site / "model/__init__.py", IMPORTS + source)

    assert imports(shop) != is_fault
    assert [f["rule"] for f in shop.doctor("env").alarms] == ["library/missing"] * is_fault


@pytest.mark.parametrize("later", ["answer = _core.answer", "answer = 42"])
def test_handled_failure_is_a_fault_if_the_import_fails_after_all(shop, later):
    site = shop.venv()
    shop.extension(site / "model/_core", USES_PART, shop.library("libvendor.so.9", GIVES_42))
    shop.write(site / "model/__init__.py", f"try: from . import _core\nexcept: pass\n{later}")

    rules = [finding["rule"] for finding in shop.inside("doctor").alarms]

    assert rules == ([] if imports(shop) else ["library/missing"])
    assert bool(rules) == ("_core" in later)


def test_modules_of_which_a_package_tries_one_for_each_release_may_be_unloadable(shop):
    site = shop.venv()
    shop.extension(site / "model/_codec6", USES_PART, shop.library("libvendor.so.6", GIVES_42))
    shop.write(
        site / "model/__init__.py", "answer = 42\ndef load(n): __import__(f'model._codec{n}')"
    )

    assert imports(shop)
    assert_clean(shop.doctor("env"))


def test_modules_for_a_gpu_or_of_the_standard_library_may_be_unloadable(shop):
    site = shop.venv()
    shop.extension(site / "model/_core", USES_PART, shop.library("libnvidia-none.so.1", GIVES_42))
    shop.write(site / "model/__init__.py", IMPORTS)
    standard = site.parent / "lib-dynload"
    shop.extension(standard / "_gui", USES_PART, shop.library("libtoolkit.so", GIVES_42))

    run = shop.inside("doctor", PYTHONPATH=str(standard))

    assert_clean(run)
    assert len(run.report["environment"]["examined"]["idle_plug_ins"]) >= 2


@pytest.mark.parametrize(("keeper", "alarms"), [("model", 1), ("other", 0), ("others.libs", 0)])
def test_only_its_own_package_contradicts_a_module_that_may_be_unused(shop, keeper, alarms):
    site = shop.venv()
    shop.extension(site / "model/_gpu", USES_PART, shop.library("libvendor.so.9", GIVES_42))
    shop.write(site / "model/__init__.py", "def on_gpu():\n from . import _gpu")
    shop.extension(site / "other/_core", ALONE)
    shop.library(site / keeper / "libvendor.so.10", GIVES_42)

    assert [f["rule"] for f in shop.doctor("env").report["findings"]] == ["library/soname"] * alarms


def test_library_that_a_package_opens_with_ctypes_is_examined(shop):
    site = shop.venv()
    shop.library(site / "model/libmodel.so", USES_PART, shop.library("libpart.so.1", GIVES_42))
    source = "import ctypes\nanswer = ctypes.CDLL(__path__[0] + '/libmodel.so').answer()"
    shop.write(site / "model/__init__.py", source)

    assert not imports(shop)
    assert alarm(shop.doctor("env"))["rule"] == "library/missing"


@pytest.mark.parametrize("names", [("part", "part"), ("part-0a1b2c3d", "part-4e5f6a7b")])
def test_two_packages_clash_unless_their_copies_are_renamed(shop, names):
    site = shop.venv()
    for package, name, source in zip(("first", "model"), names, (GIVES_7, GIVES_42), strict=True):
        part = shop.library(site / f"{package}.libs/lib{name}.so.1", source)
        shop.extension(
            site / f"{package}/_core", USES_PART, part, runpath=f"$ORIGIN/../{package}.libs"
        )
        shop.write(site / f"{package}/__init__.py", IMPORTS)
    clashes = names[0] == names[1]

    assert imports(shop, "import first, model; print(model.answer)") != clashes
    assert [f["rule"] for f in shop.doctor("env").alarms] == ["library/duplicate"] * clashes


def test_it_works_where_importing_torch_is_what_is_broken(shop):
    site = shop.venv()
    part = shop.library(site / "torch/lib/libpart.so.12", GIVES_42)
    shop.extension(site / "torch/_C", USES_PART, part, runpath="$ORIGIN/lib")
    shop.write(site / "torch/__init__.py", "from torch._C import *")
    shop.library("cuda/libpart.so.12", "int older;")

    finding = alarm(shop.inside("doctor", LD_LIBRARY_PATH=str(shop / "cuda")))

    assert (finding["rule"], finding["severity"]) == ("library/shadowed", "error")
    assert finding["fix"]["text"] == f"Take {shop / 'cuda'} out of LD_LIBRARY_PATH."
    assert finding["fix"]["verified"] is True


def test_run_brings_in_the_finding_for_a_native_import_error(shop):
    package_without_run_path(shop, IMPORTS)
    shop.write("train.py", "print('start')\nimport model\n")

    run = shop.inside("run", "train.py")

    assert (run.status, run.finding["rule"]) == (1, "library/unreachable")
    assert run.finding["location"]["line"] == 2
    assert "vendor/lib/libpart.so.1" in text_of(run.finding)
    listed = [check["rule"] for check in run.report["checks"]]
    assert [rule for rule in listed if rule.startswith(("library", "cpu", "device"))] == [
        "library/unreachable"
    ]


@pytest.mark.parametrize(
    "program",
    ["try:\n import model\nexcept ImportError:\n pass", "raise KeyError(-1140)"],
)
def test_run_adds_nothing_for_a_handled_or_a_plain_error(shop, program):
    package_without_run_path(shop, IMPORTS)
    shop.write("train.py", program)

    run = shop.inside("run", "train.py")

    assert run.report["findings"] == []
    assert run.report["environment"]["internal_error"] is None


def test_run_decodes_a_vendors_code(shop):
    shop.venv()
    shop.write("train.py", "import sys\nsys.exit('CUBLAS_STATUS_ALLOC_FAILED for token hunter2')")

    run = shop.inside("run", "train.py")

    assert run.finding["title"] == "cuBLAS error 3: CUBLAS_STATUS_ALLOC_FAILED"
    assert run.finding["location"]["line"] == 2
    assert "hunter2" not in run.finding["cause"]


def test_wheels_are_examined_as_if_installed_together(shop):
    part = shop.library("libpart.so.1", GIVES_42)
    core = shop.extension("_core", USES_PART, part, runpath="$ORIGIN/../vendor/lib")
    model = {f"model/{core.name}": core, "model/__init__.py": IMPORTS}
    shop.archive("alone/model-1-py3-none-any.whl", model)
    metadata = {"model-1.dist-info/METADATA": "Requires-Dist: vendor\n"}
    wheel = shop.archive("model-1-py3-none-any.whl", model | metadata)
    vendors = [
        shop.archive(
            f"vendor-{n}-py3-none-any.whl",
            {f"vendor/lib/{library.name}": library, f"vendor-{n}.dist-info/METADATA": ""},
        )
        for n, library in enumerate([part, shop.library("libpart.so.2", GIVES_42)])
    ]

    assert_clean(shop.doctor(wheel, vendors[0]))
    assert (
        "vendor-1-py3-none-any.whl!/vendor/lib/libpart.so.2"
        in alarm(shop.doctor(wheel, vendors[1]))["text"]
    )
    assert alarm(shop.doctor("alone"))["rule"] == "library/missing"
    without_its_requirement = shop.doctor(wheel)
    assert_clean(without_its_requirement)
    assert "were not given (vendor)" in without_its_requirement.stdout


def test_module_may_use_the_interpreters_maths_library(shop):
    source = "double cbrt(double); double x = 74089; int answer(void) { return cbrt(x); }"
    shop.extension("app/model", source)

    assert shop.run(sys.executable, "-c", "import app.model as m; print(m.answer)").stdout == "42\n"
    assert shop.doctor("app").report["findings"] == []


def test_environment_of_the_tests_is_healthy(shop):
    require(find_spec("onnxruntime"), "the package onnxruntime")

    run = shop.doctor()

    assert_clean(run)
    facts = run.report["environment"]
    assert facts["executable"] == sys.executable
    assert {"torch", "numpy", "onnxruntime"} <= facts["probes"].keys()
    assert set(facts["probes"].values()) == {"passed"}
