"""Ask the NVIDIA driver what it serves, and read what each framework was built for."""

from __future__ import annotations

import glob
import os
import re
from collections.abc import Iterator, Mapping

from firstfault.doctor.packages import PythonEnvironment, read_text
from firstfault.doctor.probing import Prober
from firstfault.doctor.vendor_codes import name_of
from firstfault.observations.device import Build, Devices, Driver, Gpu, Version

DRIVER, MANAGEMENT = "libcuda.so.1", "libnvidia-ml.so.1"
_NVIDIA, _DISPLAY_CLASS = "0x10de", "0x03"
# The file in each package that records its build, and the names of the values there.
_RECORDS = {
    "torch": ("version.py", "__version__", "cuda", "hip|xpu"),
    "paddle": (
        "version/__init__.py",
        "full_version",
        "cuda_version",
        "hip_version|xpu_xre_version",
    ),
    "onnxruntime": (
        "capi/build_and_package_info.py",
        "__version__",
        "cuda_version",
        "rocm_version",
    ),
}


def observe(
    driver_path: str | None, management: str | None, prober: Prober, variables: Mapping[str, str]
) -> Devices:
    named = re.fullmatch(r".*\.so\.(\d+\.[\d.]+)", os.path.realpath(management or ""))
    visible = variables.get("CUDA_VISIBLE_DEVICES")
    driver = _ask(driver_path, prober, visible) if driver_path else None
    is_in_doubt = driver_path and driver and visible is not None and not driver.gpus
    kernel = re.search(r"Kernel Module.*? (\d+\.[\d.]+)", read_text("/proc/driver/nvidia/version"))
    return Devices(
        driver=driver,
        unhidden=_ask(driver_path, prober, None) if driver_path and is_in_doubt else None,
        visible_devices=visible,
        on_bus=sum(
            read_text(f"{device}/vendor").startswith(_NVIDIA)
            and read_text(f"{device}/class").startswith(_DISPLAY_CLASS)
            for device in glob.glob("/sys/bus/pci/devices/*")
        ),
        device_files=len(glob.glob("/dev/nvidia[0-9]*")),
        kernel_driver=kernel[1] if kernel else None,
        management_library=(named[0], named[1]) if named else None,
    )


def builds_in(python: PythonEnvironment, prober: Prober) -> Iterator[Build]:
    for framework, (file, version, cuda, other) in _RECORDS.items():
        folder = python.find(framework)
        record = read_text(f"{folder}/{file}") if folder else ""
        if stated := _value(record, version):
            release = re.match(r"(\d+)\.(\d+)", _value(record, cuda) or "")
            listed = re.search(r"^compiled_cuda_archs *= *\[(.*)\]", record, re.MULTILINE)
            stated_for = [f"sm_{n}" for n in re.findall(r"\d+", listed[1] if listed else "")]
            yield Build(
                framework=framework,
                version=stated,
                cuda=(int(release[1]), int(release[2])) if release else None,
                architectures=tuple(
                    prober.answers.get(framework, {}).get("architectures") or stated_for
                ),
                other_accelerator=_value(record, other) is not None,
            )


def _value(record: str, names: str) -> str | None:
    """A version that is assigned to one of these names."""
    found = re.search(rf"""^(?:{names})\b[^=\n]*= *['"](\d[^'"\n]*)""", record, re.MULTILINE)
    return found[1] if found else None


def _ask(path: str, prober: Prober, visible: str | None) -> Driver | None:
    answer = prober.run("cuda_driver", path, visible).answer
    if answer is None:
        return None
    return Driver(
        cuda=_release(answer["version"]),
        status=answer["init"],
        status_name=name_of("CUDA driver", answer["init"]),
        gpus=tuple(Gpu(name, (major, minor)) for name, (major, minor) in answer["gpus"]),
        library=path,
    )


def _release(number: int) -> Version | None:
    return (number // 1000, number % 1000 // 10) if number else None
