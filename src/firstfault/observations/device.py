"""NVIDIA GPUs, their driver, and what the frameworks were built for."""

from __future__ import annotations

from dataclasses import dataclass

from firstfault.observations.package import Package

Version = tuple[int, int]


@dataclass(frozen=True)
class Gpu:
    name: str
    capability: Version


@dataclass(frozen=True, kw_only=True)
class Driver:
    """What libcuda.so.1 answered."""

    cuda: Version | None  # The newest CUDA that it serves.
    status: int  # Of cuInit.
    status_name: str | None = None
    gpus: tuple[Gpu, ...] = ()
    library: str | None = None


@dataclass(frozen=True, kw_only=True)
class Build:
    framework: str
    version: str
    cuda: Version | None  # None for a build without CUDA.
    architectures: tuple[str, ...] = ()  # Such as `sm_80` and `compute_90`; empty if unknown.
    other_accelerator: bool = False
    package: Package | None = None
    companions: tuple[str, ...] = ()  # Packages that must come from the same build.


@dataclass(frozen=True, kw_only=True)
class Devices:
    builds: tuple[Build, ...] = ()
    driver: Driver | None = None  # None if libcuda.so.1 does not load.
    unhidden: Driver | None = None  # The same question without CUDA_VISIBLE_DEVICES.
    visible_devices: str | None = None
    on_bus: int = 0  # NVIDIA display and 3D controllers on the PCI bus.
    device_files: int = 0
    kernel_driver: str | None = None
    management_library: tuple[str, str] | None = None  # NVML's file, and its release.
