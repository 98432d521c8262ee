"""A fault of a native library, mended with a package's name and not a file's."""

from __future__ import annotations

import os
import re

from firstfault.observations import library as seen
from firstfault.observations.library import Sighting
from firstfault.observations.package import Installer, Package
from firstfault.rules import installing
from firstfault.rules.installing import install

# NVIDIA's wheel and conda-forge's package of each library.
_OF_NVIDIA = {
    "libcudart": ("cuda-runtime", "cuda-cudart"),
    "libcublas": ("cublas", "libcublas"),
    "libcublasLt": ("cublas", "libcublas"),
    "libcudnn": ("cudnn", "cudnn"),
    "libcufft": ("cufft", "libcufft"),
    "libcufile": ("cufile", "libcufile"),
    "libcupti": ("cuda-cupti", "cuda-cupti"),
    "libcurand": ("curand", "libcurand"),
    "libcusolver": ("cusolver", "libcusolver"),
    "libcusparse": ("cusparse", "libcusparse"),
    "libcusparseLt": ("cusparselt", "cusparselt"),
    "libnccl": ("nccl", "nccl"),
    "libnvJitLink": ("nvjitlink", "libnvjitlink"),
    "libnvrtc": ("cuda-nvrtc", "cuda-nvrtc"),
    "libnvshmem": ("nvshmem", "libnvshmem3"),
}
_NUMBERED_AS_CUDA = ("cuda-runtime", "cublas", "cuda-cupti", "nvjitlink", "cuda-nvrtc")
_ALWAYS_SUFFIXED = ("cudnn", "nccl", "cusparselt", "nvshmem")  # CUDA 13's others have no `-cu13`.
_USUAL_CUDA = 12
_OF_DEBIAN = {
    "libGL.so.1": "libgl1",
    "libEGL.so.1": "libegl1",
    "libglib-2.0.so.0": "libglib2.0-0",
    "libgthread-2.0.so.0": "libglib2.0-0",
    "libSM.so.6": "libsm6",
    "libX11.so.6": "libx11-6",
    "libXext.so.6": "libxext6",
    "libXrender.so.1": "libxrender1",
    "libxcb.so.1": "libxcb1",
    "libgomp.so.1": "libgomp1",
    "libibverbs.so.1": "libibverbs1",
    "libnuma.so.1": "libnuma1",
    "libsndfile.so": "libsndfile1",
    "libsndfile.so.1": "libsndfile1",
}
_GCC_OF_GLIBCXX = {26: 9, 27: 9, 28: 10, 29: 11, 30: 12, 31: 13, 32: 13, 33: 14, 34: 15}


def wheel_of(library: str) -> str | None:
    """The start of the name of NVIDIA's wheel that has it."""
    names = _OF_NVIDIA.get(re.split(r"[._]", os.path.basename(library))[0])
    return names and f"nvidia-{names[0]}"


def gcc_of(version: str) -> int | None:
    """The first whose libstdc++ has this symbol version."""
    found = re.fullmatch(r"GLIBCXX_3\.4\.(\d+)", version)
    return _GCC_OF_GLIBCXX.get(int(found[1])) if found else None


def package_fix(sighting: Sighting) -> str | None:
    fault, owners = sighting.fault, dict(sighting.owners)
    owner = owners.get(fault.file) or owners.get(fault.loaded_by or "")
    if isinstance(fault, seen.Unresolved) and not fault.exact:
        return _for_absent(fault, owner, sighting)
    if isinstance(fault, seen.MissingSymbols):
        return _for_symbols(fault, owner, owners.get(fault.expected_in or ""))
    if isinstance(fault, seen.MissingVersions):
        return _for_versions(fault, owner, owners.get(fault.provider))
    owner = owners.get(fault.file)
    if owner and isinstance(fault, seen.Corrupt | seen.WrongMachine):
        return installing.fix("Install it again", [installing.reinstall(owner)], owner.installer)
    if owner and isinstance(fault, seen.ExecutableStack):
        after = f"If that is its newest release, run `patchelf --clear-execstack {fault.file}`."
        return _upgrade(f"Upgrade {owner.name}", owner, after=after)
    return None


def _for_absent(fault: seen.Unresolved, owner: Package | None, sighting: Sighting) -> str | None:
    installer = owner.installer if owner else sighting.installer
    if installer and wheel_of(fault.name):
        is_outdated = any(_number(copy.name) > _number(fault.name) > 0 for copy in fault.near)
        if owner and is_outdated and fault.name.startswith("libcudnn"):  # One wheel has either.
            return _upgrade(f"Install a release of {owner.name} for the newer cuDNN", owner)
        return _from_nvidia(fault, installer, sighting.cuda, sighting.site)
    if fault.near or fault.name not in _OF_DEBIAN:
        return None
    system = f"apt-get install {_OF_DEBIAN[fault.name]}"
    if owner and re.fullmatch(r"opencv(-contrib)?-python", owner.name):
        headless = install(owner.installer, f"{owner.name}-headless=={owner.version}")
        return installing.fix(
            "Use the build without windows, which does not need it",
            [installing.uninstall(owner), headless],
            owner.installer,
            f"To keep the windows on Debian or Ubuntu, run `{system}`.",
        )
    return f"Install it. On Debian and Ubuntu:\n    {system}"


def _from_nvidia(
    fault: seen.Unresolved, installer: Installer, cuda: int | None, site: str | None
) -> str:
    wheel, of_conda = _OF_NVIDIA[re.split(r"[._]", os.path.basename(fault.name))[0]]
    number = _number(fault.name)
    if number and (wheel in _NUMBERED_AS_CUDA or (wheel, number) == ("cusparse", 11)):
        cuda = number
    elif number and (wheel == "cufft" or (wheel, number) == ("cusolver", 12)):
        cuda = number + 1
    cuda = cuda or _USUAL_CUDA
    release = f"=={number}.*" if wheel == "cudnn" and number else ""
    if installer.is_conda:
        command = install(installer, of_conda + release, f"cuda-version={cuda}")
        return installing.fix("Install it", [command], installer)
    suffix = f"-cu{cuda}" if cuda < 13 or wheel in _ALWAYS_SUFFIXED else ""
    name = f"nvidia-{wheel}{suffix}{release if suffix else f'=={number}.*' if number else ''}"
    commands = [install(installer, name)]
    folder = f"nvidia/{wheel.replace('-', '_') if suffix else f'cu{cuda}'}/lib"
    is_searched = any(os.path.normpath(place).endswith(folder) for _, place in fault.searched)
    if site and not is_searched:
        commands.append(installing.search_first(f"{site}/{folder}"))
    return installing.fix("Install NVIDIA's wheel", commands, installer)


def _for_symbols(
    fault: seen.MissingSymbols, owner: Package | None, provider: Package | None
) -> str | None:
    if owner is None:
        return None
    if any(symbol.startswith("iJIT_") for symbol in fault.mangled):
        command = install(owner.installer, "mkl<2024.1")
        return installing.fix("Go back to an MKL that has it", [command], owner.installer)
    if provider is None or fault.abi_twin:
        return None
    if provider == owner:
        sentence = f"Both files are of {owner.name}, so install it again"
        return installing.fix(sentence, [installing.reinstall(owner)], owner.installer)
    return _upgrade("Install releases of the two that go together", owner, provider)


def _for_versions(
    fault: seen.MissingVersions, owner: Package | None, provider: Package | None
) -> str | None:
    if provider and provider.installer.is_conda and fault.name.startswith("libstdc++"):
        gcc = gcc_of(fault.versions[-1])
        newer = f">={gcc}" if gcc else f">{provider.version}"
        command = install(provider.installer, f"conda-forge::libstdcxx-ng{newer}")
        return installing.fix("Upgrade the environment's libstdc++", [command], provider.installer)
    if provider and provider != owner and not fault.defined_in:
        return _upgrade(f"Upgrade {provider.name}", provider)
    return None


def _upgrade(sentence: str, *packages: Package, after: str = "") -> str:
    installer = packages[0].installer
    command = install(installer, *(package.name for package in packages), upgrade=True)
    return installing.fix(sentence, [command], installer, after)


def _number(library: str) -> int:
    found = re.search(r"\.so\.(\d+)", library)
    return int(found[1]) if found else 0
