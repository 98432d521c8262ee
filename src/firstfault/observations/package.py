"""Installed packages that do not fit together, and imports that failed in one."""

from __future__ import annotations

from dataclasses import dataclass


@dataclass(frozen=True, kw_only=True)
class Installer:
    """What put a package there, and how to point it at that place again."""

    tool: str = "pip"  # Or uv, conda, mamba or micromamba.
    python: str | None = None  # None if it is the one on PATH.
    prefix: str | None = None  # None if it is the active conda environment.
    target: str | None = None  # A folder outside any environment.
    is_locked: bool = False  # By the uv.lock of a project.

    @property
    def is_conda(self) -> bool:
        return self.tool not in ("pip", "uv")


@dataclass(frozen=True, kw_only=True)
class Package:
    name: str  # As its installer knows it.
    version: str
    installer: Installer = Installer()
    variant: str | None = None  # Such as `cpu` or `cu130`.

    def __str__(self) -> str:
        return f"{self.name} {self.version}"


@dataclass(frozen=True, kw_only=True)
class PackageFault:
    package: Package
    file: str | None = None


@dataclass(frozen=True, kw_only=True)
class Unmet(PackageFault):
    name: str
    specifier: str
    found: Package | None
    agreed: str = ""  # The specifiers of all that require it.
    objector: Package | None = None  # One that no release would suit together with `package`.
    is_stated: bool = True  # In its metadata.
    is_linked: bool = False  # Compiled code depends on the release, so an import proves little.


@dataclass(frozen=True, kw_only=True)
class Collision(PackageFault):
    """`package` is the one to keep."""

    others: tuple[Package, ...]
    holder: Package | None  # Whose build the file is now.
    files: tuple[str, ...]
    loses_gpu: bool = False


@dataclass(frozen=True, kw_only=True)
class Incomplete(PackageFault):
    files: tuple[str, ...]
    is_gutted: bool  # What the package is there for is among them.


@dataclass(frozen=True, kw_only=True)
class OtherNumpy(PackageFault):
    numpy: Package
    needs_newer: bool = False  # Otherwise it was built for NumPy 1.
    also: tuple[Package, ...] = ()
    objector: Package | None = None  # One that rules NumPy 1 out.


@dataclass(frozen=True, kw_only=True)
class OtherTorch(PackageFault):
    torch: Package
    library: str | None = None  # One that it links to, and this PyTorch does not have.
    symbol: str | None = None
    cxx11_abi: bool | None = None  # PyTorch's, where the two differ.
    requires: str | None = None  # A specifier that this PyTorch does not meet.
    is_optional: bool = False  # The package does not say that it needs PyTorch.


@dataclass(frozen=True, kw_only=True)
class OtherVariant(OtherTorch):
    """For CUDA beside a build for the CPU, the reverse, or for another CUDA."""


@dataclass(frozen=True, kw_only=True)
class FailedImport(PackageFault):
    provider: Package | None = None  # The package that lacks what was asked of it.
    name: str | None = None  # What was asked for.
    to_install: str | None = None  # A requirement that is absent.
    companions: tuple[Package, ...] = ()


@dataclass(frozen=True, kw_only=True)
class HiddenModule:
    """A file beside the program, which is imported in place of a module of the same name."""

    name: str
    asked: str  # What it lacks.
    file: str
    hidden: str
    is_standard: bool


@dataclass(frozen=True)
class Case:
    """A fault, and how much is known of whether it matters."""

    fault: PackageFault
    error: str | None = None  # What a real import or program ended with.
    breaks: str | None = None  # What the loader would say.
    has_failed: bool = False  # For real, and not only on paper.
    imports: bool = False  # A test import worked.


@dataclass(frozen=True, kw_only=True)
class Failure:
    """A Python exception, as its traceback gives it."""

    message: str
    files: tuple[str, ...] = ()  # Outermost first.
    importing: str | None = None  # The last module that was running its own top level.
