"""A GPU that the installed frameworks cannot use. Having no GPU is no fault."""

from __future__ import annotations

import re
from collections.abc import Iterator, Sequence

from firstfault.findings import Finding, Fix, Severity
from firstfault.observations.device import Build, Devices, Driver, Gpu, Version
from firstfault.rules import words

_STUB, _NO_DEVICE, _INVALID_DEVICE = 34, 100, 101
_MISMATCHED = (803, 804)
_ARCHITECTURE = re.compile(r"(sm|compute)_(\d+)(\d)([af]?)")


def judge_devices(devices: Devices) -> Iterator[Finding]:
    driver = devices.driver
    with_cuda = [build for build in devices.builds if build.cuda]
    if driver and driver.gpus:
        for build in with_cuda:
            yield from filter(None, [_too_old(build, driver) or _no_kernels(build, driver.gpus)])
        without = [b for b in devices.builds if not (b.cuda or b.other_accelerator)]
        if without and not with_cuda:
            yield _cpu_builds(without, driver)
    elif devices.unhidden and devices.unhidden.gpus:
        yield _hidden(devices, devices.unhidden.gpus, bool(with_cuda))
    elif with_cuda and (devices.on_bus or devices.device_files or devices.kernel_driver):
        yield _unreachable(devices, with_cuda[0])


def runs_on(architectures: Sequence[str], capability: Version) -> bool:
    """Machine code runs on later minor versions, and PTX on anything later."""
    for found in filter(None, map(_ARCHITECTURE.fullmatch, architectures)):
        built = (int(found[2]), int(found[3]))
        is_portable = found[1] == "compute" and not found[4]
        if built == capability or (
            built < capability and found[4] != "a" and (is_portable or built[0] == capability[0])
        ):
            return True
    return False


def _too_old(build: Build, driver: Driver) -> Finding | None:
    """Within one major release, a newer runtime works on an older driver."""
    if not (build.cuda and driver.cuda and build.cuda[0] > driver.cuda[0]):
        return None
    needed, served = _dotted(build.cuda), _dotted(driver.cuda)
    return Finding(
        rule="device/driver",
        severity=Severity.ERROR,
        title=f"{build.framework} needs CUDA {build.cuda[0]}, and the driver serves up to {served}",
        cause=(
            f"{build.framework} {build.version} was built with CUDA {needed}. The driver, asked "
            f"through {driver.library}, supports CUDA up to {served}."
        ),
        module=build.framework,
        fix=Fix(
            f"Upgrade the NVIDIA driver, or install a build of {build.framework} for "
            f"CUDA {driver.cuda[0]}."
        ),
        evidence={"runtime": needed, "driver": served},
    )


def _no_kernels(build: Build, gpus: Sequence[Gpu]) -> Finding | None:
    known = [name for name in build.architectures if _ARCHITECTURE.fullmatch(name)]
    unserved = [gpu for gpu in gpus if known and not runs_on(known, gpu.capability)]
    if not unserved:
        return None
    gpu, target = unserved[0], "sm_{}{}".format(*unserved[0].capability)
    return Finding(
        rule="device/architecture",
        severity=Severity.ERROR if len(unserved) == len(gpus) else Severity.NOTE,
        title=f"{build.framework} has no kernels for the {gpu.name} ({target})",
        cause=(
            f"{build.framework} {build.version} was built for {', '.join(known)}. None of those "
            f"runs at compute capability {_dotted(gpu.capability)}, so a kernel launched there "
            "fails with `no kernel image is available`."
        ),
        module=build.framework,
        fix=Fix(f"Install a build of {build.framework} that lists {target}."),
        evidence={"built_for": known, "gpu": target},
    )


def _cpu_builds(builds: Sequence[Build], driver: Driver) -> Finding:
    names = " and ".join(f"{build.framework} {build.version}" for build in builds)
    trains = any(build.framework != "onnxruntime" for build in builds)
    release = f" up to {_dotted(driver.cuda)}" if driver.cuda else ""
    return Finding(
        rule="device/cpu-build",
        severity=Severity.WARNING if trains else Severity.NOTE,
        title=f"this machine has a GPU, and {builds[0].framework} is built for the CPU only",
        cause=(
            f"The driver shows {words.count(len(driver.gpus), 'GPU')} ({driver.gpus[0].name}). No "
            f"framework here was built with CUDA: {names}."
        ),
        module=builds[0].framework,
        fix=Fix(f"To use the GPU, install a build for CUDA{release}."),
    )


def _hidden(devices: Devices, gpus: Sequence[Gpu], is_wanted: bool) -> Finding:
    return Finding(
        rule="device/hidden",
        severity=Severity.WARNING if is_wanted else Severity.NOTE,
        title="CUDA_VISIBLE_DEVICES hides every GPU",
        cause=(
            f"It is set to {devices.visible_devices!r}, and the driver shows no GPU. Without it, "
            f"the driver shows {words.count(len(gpus), 'GPU')} ({gpus[0].name}), numbered from 0."
        ),
        fix=Fix("Unset it:\n    unset CUDA_VISIBLE_DEVICES", verified=True),
        reproduced=True,
    )


def _unreachable(devices: Devices, build: Build) -> Finding:
    driver, rule = devices.driver, "device/driver"
    # A container sees the host's bus and kernel module, whether or not it was given a GPU.
    severity = Severity.WARNING if devices.device_files else Severity.NOTE
    if driver is None:
        cause = "The driver's library, libcuda.so.1, could not be loaded."
        fix = "Install the NVIDIA driver; start a container with `--gpus all`."
    elif driver.status in (0, _NO_DEVICE, _INVALID_DEVICE):
        rule, cause = "device/hidden", "The driver answers, and shows this process no GPU."
        fix = "Check the access to /dev/nvidia*, and a container's NVIDIA_VISIBLE_DEVICES."
    else:
        severity = Severity.ERROR if devices.device_files else severity
        cause = f"`cuInit` in {driver.library} returned {driver.status} ({driver.status_name})."
        fix = "See the kernel's log for `NVRM` lines."
        if driver.status == _STUB:
            fix = "That file is a stand-in for linking; take its folder off the loader's path."
        elif driver.status in _MISMATCHED:
            fix = (
                f"That file and the kernel module ({devices.kernel_driver or 'version unknown'}) "
                "are of different releases. Reboot, or take its folder off the loader's path."
            )
    return Finding(
        rule=rule,
        severity=severity,
        title=f"this machine has an NVIDIA GPU, and {build.framework} cannot reach it",
        cause=cause,
        fix=Fix(fix),
    )


def _dotted(version: Version) -> str:
    return "{}.{}".format(*version)
