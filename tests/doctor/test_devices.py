"""No GPU is at hand, so a library that answers as the driver does stands in for it."""

import pytest
from support.workshop import alarm, assert_clean

from firstfault.observations.device import Build, Devices, Driver, Gpu
from firstfault.observations.package import Package
from firstfault.rules.device import judge_devices
from firstfault.rules.releases import runs_on

DRIVER = r"""
    #include <stdlib.h>
    #include <string.h>
    static int hidden(void) {
        const char *visible = getenv("CUDA_VISIBLE_DEVICES");
        return visible && strcmp(visible, "0");
    }
    int cuInit(int flags) { return hidden() ? 100 : 0; }
    int cuDriverGetVersion(int *version) { return *version = 12040, 0; }
    int cuDeviceGetCount(int *count) { return *count = 1, 0; }
    int cuDeviceGet(int *device, int number) { return *device = number, 0; }
    int cuDeviceGetName(char *name, int size, int device) { return strcpy(name, "Test GPU"), 0; }
    int cuDeviceGetAttribute(int *value, int which, int device) {
        return *value = which == 75 ? 8 : 6, 0;
    }
"""


def machine(shop, cuda, **variables):
    site = shop.venv()
    shop.write(site / "torch/__init__.py")
    shop.write(
        site / "torch/version.py", f"__version__ = '2.9.0'\ncuda: Optional[str] = {cuda!r}\n"
    )
    shop.extension(site / "torch/_C", "int answer(void) { return 42; }")
    shop.library("driver/libcuda.so.1", DRIVER)
    return shop.doctor("env", LD_LIBRARY_PATH=str(shop / "driver"), **variables)


@pytest.mark.parametrize(
    ("cuda", "variables", "rule", "says"),
    [
        ("13.0", {}, "device/driver", "needs CUDA 13, and the driver serves up to 12.4"),
        (None, {}, "device/cpu-build", "1 GPU (Test GPU)"),
        ("12.1", {"CUDA_VISIBLE_DEVICES": "1"}, "device/hidden", "It is set to '1'"),
    ],
)
def test_gpu_that_cannot_be_used(shop, cuda, variables, rule, says):
    finding = alarm(machine(shop, cuda, **variables))

    assert finding["rule"] == rule
    assert says in finding["text"]


@pytest.mark.parametrize("cuda", ["11.8", "12.4", "12.8"])
def test_driver_serves_its_own_major_release_and_older_ones(shop, cuda):
    run = machine(shop, cuda, CUDA_VISIBLE_DEVICES="0")

    assert_clean(run)
    assert {"rule": "device/driver", "state": "passed", "reason": None} in run.report["checks"]


def rules(architectures=(), **facts):
    build = Build(framework="torch", version="2", cuda=(12, 1), architectures=architectures)
    return [(f.rule, f.severity.value) for f in judge_devices(Devices(builds=(build,), **facts))]


def test_no_gpu_is_no_fault_even_with_a_stub_driver():
    assert rules() == rules(driver=Driver(cuda=None, status=34)) == []


def test_driver_that_does_not_start_is_a_fault_only_with_a_gpu_to_use():
    stub = Driver(cuda=None, status=34)

    assert rules(driver=stub, device_files=1) == [("device/driver", "error")]
    assert rules(on_bus=1) == [("device/driver", "note")]  # A container that was given none.


def test_gpu_without_kernels():
    driver = Driver(cuda=(12, 8), status=0, gpus=(Gpu("New", (12, 0)),))

    assert rules(("sm_80", "sm_90"), driver=driver) == [("device/architecture", "error")]
    assert rules(("sm_80", "compute_90"), driver=driver) == rules(driver=driver) == []


@pytest.mark.parametrize(
    ("built", "capability", "runs"),
    [
        ("sm_80", (8, 6), True),
        ("sm_86", (8, 0), False),
        ("sm_75", (8, 0), False),
        ("compute_75", (12, 0), True),
        ("compute_90", (8, 9), False),
        ("sm_90a", (9, 0), True),
        ("compute_90a", (10, 0), False),
        ("sm_100f", (10, 3), True),
        ("sm_86", (8, 7), False),
        ("compute_86", (8, 7), True),
        ("sm_87", (8, 9), False),
        ("sm_101", (11, 0), True),
    ],
)
def test_which_code_runs_on_which_gpu(built, capability, runs):
    assert runs_on([built], capability) == runs


def test_machine_code_runs_where_pytorch_says_that_it_does():
    from torch.cuda import DEVICE_REQUIREMENT

    # PyTorch 2.13 has 11.0 and 10.1 apart in one direction; 2.14 does not.
    pairs = [(code, gpu) for code in DEVICE_REQUIREMENT for gpu in DEVICE_REQUIREMENT]
    differing = [
        (code, gpu)
        for code, gpu in pairs
        if runs_on([f"sm_{code}"], divmod(gpu, 10), (13, 0)) != (gpu in DEVICE_REQUIREMENT[code])
    ]

    assert set(differing) <= {(110, 101)}
    assert runs_on(["sm_80"], (8, 7), (13, 2))


def test_paddle_has_no_ptx_to_fall_back_on(shop):
    site = shop.venv()
    shop.write(site / "paddle/__init__.py")
    stated = "full_version = '3.2.0'\ncuda_version = '11.8'\ncompiled_cuda_archs = [61, 70, 75]\n"
    shop.write(site / "paddle/version/__init__.py", stated)
    shop.library("driver/libcuda.so.1", DRIVER)

    finding = alarm(shop.doctor("env", LD_LIBRARY_PATH=str(shop / "driver")))

    assert finding["title"] == "paddle has no kernels for the Test GPU (sm_86)"


@pytest.mark.parametrize(
    ("version", "cuda", "gpu", "served", "says"),
    [
        ("2.5.1", (12, 4), (12, 0), (12, 8), ["'torch==2.7.*' torchvision", "/cu128"]),
        ("2.13.0", (13, 0), (6, 1), (13, 0), ["torch==2.13.0 torchvision", "/cu126"]),
        ("2.13.0", (13, 0), (8, 6), (12, 4), ["/cu126", "driver to release 580"]),
        ("2.13.0", None, (12, 0), (13, 0), ["torch==2.13.0", "/cu130"]),
        ("2.6.0", (12, 4), (8, 7), (12, 6), ["JetPack"]),
    ],
)
def test_fix_names_a_build_for_this_gpu_and_driver(version, cuda, gpu, served, says):
    built = ("sm_75", "sm_80", "sm_90")
    package = Package(name="torch", version=version)
    facts = {"architectures": built, "package": package, "companions": ("torchvision",)}
    build = Build(framework="torch", version=version, cuda=cuda, **facts)
    driver = Driver(cuda=served, status=0, gpus=(Gpu("GPU", gpu),))

    (finding,) = judge_devices(Devices(builds=(build,), driver=driver))

    assert [words for words in says if words not in finding.fix.text] == []


def test_nvml_of_another_release_than_the_kernel_module():
    facts = {"device_files": 1, "management_library": ("libnvidia-ml.so.580.95", "580.95")}
    driver = Driver(cuda=(13, 0), status=0, gpus=(Gpu("GPU", (8, 0)),))

    assert rules(driver=driver, kernel_driver="580.65", **facts) == [("device/driver", "error")]
    assert rules(driver=driver, kernel_driver="580.95", **facts) == []
