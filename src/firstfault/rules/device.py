"""A GPU that the installed frameworks cannot use. Having no GPU is no fault."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from firstfault.findings import Finding, Fix, Severity
from firstfault.observations.device import Build, Devices, Driver, Gpu, Version
from firstfault.observations.package import Installer
from firstfault.rules import installing, releases, words
from firstfault.rules.installing import install
from firstfault.rules.releases import runs_on

_STUB, _NO_DEVICE, _INVALID_DEVICE = 34, 100, 101
_MISMATCHED = (803, 804)
_FOR_JETSON = "Install NVIDIA's build for your JetPack release."


def judge_devices(devices: Devices) -> Iterator[Finding]:
    driver = devices.driver
    with_cuda = [build for build in devices.builds if build.cuda]
    yield from filter(None, [_half_upgraded(devices)])
    if driver and driver.gpus:
        for build in with_cuda:
            yield from filter(None, [_too_old(build, driver) or _no_kernels(build, driver)])
        without = [b for b in devices.builds if not (b.cuda or b.other_accelerator)]
        if without and not with_cuda:
            yield _cpu_builds(without, driver)
    elif devices.unhidden and devices.unhidden.gpus:
        yield _hidden(devices, devices.unhidden.gpus, bool(with_cuda))
    elif with_cuda and (devices.on_bus or devices.device_files or devices.kernel_driver):
        yield _unreachable(devices, with_cuda[0])


def advice_for(framework: str, capability: Version) -> str:
    """From a message alone, which does not say what is installed."""
    if capability in releases.JETSONS:
        return _FOR_JETSON
    gpu = Gpu("", capability)
    build = Build(framework=framework, version="", cuda=None)
    return _other_build(build, gpu, None) or "Install a build that lists this compute capability."


def _other_build(build: Build, gpu: Gpu, served: Version | None) -> str | None:
    """The command for one that suits this GPU and this driver, if one is published."""
    package, framework = build.package, build.framework
    installer = package.installer if package else Installer()
    choice = releases.build_for(framework, build.version, gpu.capability, served)
    if choice is None:
        return None
    release, variant = choice
    cuda = releases.cuda_of(variant) or (0, 0)
    is_same = release == releases.release_of(build.version)
    version = build.version.partition("+")[0] if is_same else f"{_dotted(release)}.*"
    if installer.is_conda and package:
        wanted = [f"{package.name}=*=cuda*", f"cuda-version>={_dotted(cuda)},<{cuda[0] + 1}"]
        commands = [install(installer, *wanted)]
    elif framework == "paddle":
        index = releases.index_of(framework, variant)
        commands = [installing.uninstall(package)] if package else []
        commands.append(install(installer, f"paddlepaddle-gpu=={version}", index=index))
    else:
        wanted = [f"torch=={version}", *build.companions]
        index = releases.index_of(framework, variant)
        commands = [install(installer, *wanted, replace=True, index=index)]
    needs = "" if served else f"It needs a driver of release {_least_driver(cuda)} or later."
    return installing.fix(f"Install the build for CUDA {_dotted(cuda)}", commands, installer, needs)


def _usable_build(build: Build, gpu: Gpu, served: Version | None) -> str | None:
    """With the present driver if possible, and otherwise with a newer one."""
    if gpu.capability in releases.JETSONS:
        return _FOR_JETSON
    return _other_build(build, gpu, served) or _other_build(build, gpu, None)


def _least_driver(cuda: Version) -> str:
    return str(releases.LEAST_DRIVER.get(cuda[0], f"that serves CUDA {cuda[0]}"))


def _too_old(build: Build, driver: Driver) -> Finding | None:
    """Within one major release, a newer runtime works on an older driver."""
    if not (build.cuda and driver.cuda and build.cuda[0] > driver.cuda[0]):
        return None
    needed, served = _dotted(build.cuda), _dotted(driver.cuda)
    other = _other_build(build, driver.gpus[0], driver.cuda)
    driver_release = f"the NVIDIA driver to release {_least_driver(build.cuda)} or later"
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
            f"{other}\nOr upgrade {driver_release}." if other else f"Upgrade {driver_release}."
        ),
        evidence={"runtime": needed, "driver": served},
    )


def _no_kernels(build: Build, driver: Driver) -> Finding | None:
    known, gpus = releases.known_architectures(build.architectures), driver.gpus
    unserved = [gpu for gpu in gpus if known and not runs_on(known, gpu.capability, build.cuda)]
    if not unserved:
        return None
    gpu, target = unserved[0], "sm_{}{}".format(*unserved[0].capability)
    fix = _usable_build(build, gpu, driver.cuda)
    return Finding(
        rule="device/architecture",
        severity=Severity.ERROR if len(unserved) == len(gpus) else Severity.NOTE,
        title=f"{build.framework} has no kernels for the {gpu.name} ({target})",
        cause=words.sentences(
            f"{build.framework} {build.version} was built for {', '.join(known)}. None of those "
            f"runs at compute capability {_dotted(gpu.capability)}, so a kernel launched there "
            "fails with `no kernel image is available`.",
            "A Jetson runs only its own machine code." if fix == _FOR_JETSON else None,
            "Paddle's wheels hold no PTX to fall back on." if build.framework == "paddle" else None,
        ),
        module=build.framework,
        fix=Fix(fix or f"Install a build of {build.framework} that lists {target}."),
        evidence={"built_for": known, "gpu": target},
    )


def _half_upgraded(devices: Devices) -> Finding | None:
    if not (devices.management_library and devices.kernel_driver):
        return None
    file, release = devices.management_library
    if release == devices.kernel_driver:
        return None
    return Finding(
        rule="device/driver",
        severity=Severity.ERROR if devices.device_files else Severity.NOTE,
        title=f"the driver's NVML is {release}, and its kernel module {devices.kernel_driver}",
        cause=(
            f"{file} and the module that is loaded must be of one release. NVML, which NCCL and "
            "`nvidia-smi` use, otherwise fails with `Driver/library version mismatch`."
        ),
        fix=Fix(
            f"Reboot, to load the module of {release}. If the two still differ then, remove that "
            "file, which is left from another installation."
        ),
    )


def _cpu_builds(builds: Sequence[Build], driver: Driver) -> Finding:
    names = " and ".join(f"{build.framework} {build.version}" for build in builds)
    trains = any(build.framework != "onnxruntime" for build in builds)
    release = f" up to {_dotted(driver.cuda)}" if driver.cuda else ""
    fix, package = _usable_build(builds[0], driver.gpus[0], driver.cuda), builds[0].package
    if package and package.name == "onnxruntime" and not package.installer.is_conda:
        commands = [installing.uninstall(package), install(package.installer, "onnxruntime-gpu")]
        fix = installing.fix("To use the GPU, install its build", commands, package.installer)
    return Finding(
        rule="device/cpu-build",
        severity=Severity.WARNING if trains else Severity.NOTE,
        title=f"this machine has a GPU, and {builds[0].framework} is built for the CPU only",
        cause=(
            f"The driver shows {words.count(len(driver.gpus), 'GPU')} ({driver.gpus[0].name}). No "
            f"framework here was built with CUDA: {names}."
        ),
        module=builds[0].framework,
        fix=Fix(fix or f"To use the GPU, install a build for CUDA{release}."),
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
