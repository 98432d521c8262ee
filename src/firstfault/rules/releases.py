"""Which builds of the frameworks are published, and which GPUs and drivers each serves.

PyTorch's are from RELEASE.md and torch/cuda/__init__.py of 2.14; Paddle's from its cuda.cmake and
its install guide; the drivers' from NVIDIA's table of minor version compatibility.
"""

from __future__ import annotations

import re
from collections.abc import Sequence

from firstfault.observations.device import Version
from firstfault.observations.package import Package

LEAST_DRIVER = {11: 450, 12: 525, 13: 580}  # By CUDA's major release.
COMPANIONS = ("torchvision", "torchaudio")
_TORCH_INDEX = "https://download.pytorch.org/whl/"
_PADDLE_INDEX = "https://www.paddlepaddle.org.cn/packages/stable/"
_TORCH_CUDA = {
    (2, 0): (117, 118),
    (2, 1): (118, 121),
    (2, 2): (118, 121),
    (2, 3): (118, 121),
    (2, 4): (118, 121, 124),
    (2, 5): (118, 121, 124),
    (2, 6): (118, 124, 126),
    (2, 7): (118, 126, 128),
    (2, 8): (126, 128, 129),
    (2, 9): (126, 128, 130),
    (2, 10): (126, 128, 130),
    (2, 11): (126, 128, 130),
    (2, 12): (126, 130, 132),
    (2, 13): (126, 130, 132),
    (2, 14): (126, 130, 132),
}
_PADDLE_CUDA = {(3, 0): (118, 126), (3, 2): (118, 126, 129), (3, 3): (118, 126, 129, 130)}
_LAST_TORCHAUDIO = (2, 11)  # It is built for PyTorch's stable ABI, and serves later releases.
_ARCHITECTURE = re.compile(r"(sm|compute)_(\d+)(\d)([af]?)")
JETSONS = ((5, 3), (6, 2), (7, 2), (8, 7), (10, 1), (11, 0))
_THOR = {(10, 1), (11, 0)}  # One GPU, which CUDA 13 renumbered.
_JETSON_TAKES_ANY = (13, 2)  # From this CUDA on, Xavier and Orin run other GPUs' code.


def release_of(version: str) -> Version | None:
    found = re.match(r"(\d+)\.(\d+)", version)
    return (int(found[1]), int(found[2])) if found else None


def cuda_of(variant: str | None) -> Version | None:
    """(12, 8) for `cu128`."""
    found = re.fullmatch(r"cu(\d\d)(\d)", variant or "")
    return (int(found[1]), int(found[2])) if found else None


def known_architectures(names: Sequence[str]) -> list[str]:
    return [name for name in names if _ARCHITECTURE.fullmatch(name)]


def runs_on(architectures: Sequence[str], capability: Version, cuda: Version | None = None) -> bool:
    """Machine code runs on later minor versions, but for a Jetson's; PTX on anything later."""
    is_apart = capability in JETSONS and not (
        capability in ((7, 2), (8, 7)) and cuda and cuda >= _JETSON_TAKES_ANY
    )
    for found in filter(None, map(_ARCHITECTURE.fullmatch, architectures)):
        built = (int(found[2]), int(found[3]))
        is_portable = found[1] == "compute" and not found[4]
        is_kin = built[0] == capability[0] and not is_apart and built not in JETSONS
        if built == capability or {built, capability} == _THOR:
            return True
        if built < capability and found[4] != "a" and (is_portable or is_kin):
            return True
    return False


def build_for(
    framework: str, version: str | None, capability: Version, served: Version | None
) -> tuple[Version, str] | None:
    """The release nearest to `version` that has a build for this GPU and driver, and that build."""
    table = {"torch": _TORCH_CUDA, "paddle": _PADDLE_CUDA}.get(framework, {})
    if not table or capability in JETSONS:
        return None
    ours = release_of(version or "") or max(table)
    for release in sorted(table, key=lambda r: (r != ours, r < ours, abs(_rank(r) - _rank(ours)))):
        fitting = [
            number
            for number in table[release]
            if _serves(framework, number, capability) and (not served or number // 10 <= served[0])
        ]
        if fitting:  # One that needs no newer driver, even to compile PTX; else the oldest.
            within = [n for n in fitting if served and divmod(n, 10) <= served]
            return release, f"cu{max(within) if within else min(fitting)}"
    return None


def index_of(framework: str, variant: str) -> str:
    return f"{_PADDLE_INDEX}{variant}/" if framework == "paddle" else _TORCH_INDEX + variant


def index_of_torch(torch: Package) -> str | None:
    """Where this build came from. PyPI's have no local part in their version."""
    local = torch.version.partition("+")[2]
    if not re.fullmatch(r"cpu|xpu|cu\d+|rocm[\d.]+", local):
        return None
    return _TORCH_INDEX + ("nightly/" if "dev" in torch.version else "") + local


def companion_of(name: str, torch_version: str) -> str | None:
    """The version of torchvision or torchaudio that was released with this PyTorch."""
    found = re.fullmatch(r"([12])\.(\d+)\.(\d+)(\+.*)?", torch_version)
    if not found or name not in COMPANIONS:
        return None
    major, minor, patch = map(int, found.groups()[:3])
    patch += (major, minor) == (2, 0)
    if name == "torchvision":
        return f"0.{minor + (15 if major == 2 else 1)}.{patch}"
    if (major, minor) > _LAST_TORCHAUDIO:
        return "{}.{}.*".format(*_LAST_TORCHAUDIO)
    return f"{major if major == 2 else 0}.{minor}.{patch}"


def _serves(framework: str, cuda: int, capability: Version) -> bool:
    if cuda >= 128:
        return (7, 5) <= capability < (13, 0)
    return ((6, 1) if framework == "paddle" else (5, 0)) <= capability < (10, 0)


def _rank(release: Version) -> int:
    return 100 * release[0] + release[1]
