"""What it takes to tell two machines apart, or to rebuild one."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field


@dataclass(frozen=True)
class Difference:
    what: str
    first: str | None  # None where it is absent.
    second: str | None
    why: str | None = None  # What ties it to a finding.


@dataclass(frozen=True, kw_only=True)
class Recipe:
    system: str | None  # `ID` of /etc/os-release.
    release: str | None
    machine: str = "x86_64"
    python: str | None = None
    is_system_python: bool = False
    packages: Mapping[str, str] = field(default_factory=dict)  # Those that pip can fetch.
    local_packages: tuple[str, ...] = ()
    conda_packages: Mapping[str, str] = field(default_factory=dict)
    system_packages: Mapping[str, str] = field(default_factory=dict)
    stray_libraries: tuple[str, ...] = ()  # In use, and of no package.
    variables: Mapping[str, str] = field(default_factory=dict)
    cpu: str | None = None
    hidden_features: tuple[str, ...] = ()
    kernel: str | None = None
    driver: str | None = None
    gpus: tuple[str, ...] = ()
