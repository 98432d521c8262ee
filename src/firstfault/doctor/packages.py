"""Python environments and what is installed in them, read from their files alone."""

from __future__ import annotations

import glob
import os
import re
import sys
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from firstfault.files import MIB, decoded

_METADATA_FOLDER = re.compile(r"([^-]+)-([^-]+?)(?:-py[\d.]+)?\.(?:dist|egg)-info")
_REQUIREMENT = re.compile(r"^Requires-Dist: *([\w.-]+)(?!.*\bextra\b)", re.MULTILINE)
_LARGEST_TEXT = 4 * MIB


@dataclass(frozen=True, kw_only=True)
class PythonEnvironment:
    prefix: str | None  # None where it is shared with the system, as /usr is.
    sites: tuple[str, ...]
    interpreter: str | None = None
    version: str | None = None

    @property
    def packages(self) -> dict[str, str]:
        found = {name: version for _, name, version in reversed(list(installed_in(self.sites)))}
        return dict(sorted(found.items()))

    @property
    def local_packages(self) -> list[str]:
        """Those that were installed from a folder, a file or a repository, not from an index."""
        from_conda = self.conda_owned
        return sorted(
            name
            for folder, name, _ in installed_in(self.sites)
            if os.path.exists(f"{folder}/direct_url.json") and name not in from_conda
        )

    @property
    def conda_owned(self) -> list[str]:
        return sorted(
            name
            for folder, name, _ in installed_in(self.sites)
            if read_text(f"{folder}/INSTALLER").strip() == "conda"
        )

    @property
    def conda_packages(self) -> dict[str, str]:
        """Each one's `version=build`."""
        records = listing(f"{self.prefix}/conda-meta") if self.prefix else []
        parts = (name[:-5].rsplit("-", 2) for name in records if name.endswith(".json"))
        return {part[0]: f"{part[1]}={part[2]}" for part in parts if len(part) == 3}

    def find(self, module: str) -> str | None:
        """The folder of a package that `import` would find."""
        folders = (os.path.join(site, module) for site in self.sites)
        return next((f for f in folders if os.path.isfile(f"{f}/__init__.py")), None)


def current_environment() -> PythonEnvironment:
    return running_environment(sys.prefix, sys.executable, sys.version.split()[0], sys.path)


def running_environment(
    prefix: str, interpreter: str, version: str, import_path: Sequence[str]
) -> PythonEnvironment:
    """The working directory and the standard library's sources hold nothing to examine."""
    folders = (os.path.abspath(entry) for entry in import_path if entry)
    sites = [
        folder
        for folder in dict.fromkeys(folders)
        if os.path.isdir(folder) and not os.path.isfile(f"{folder}/os.py")
        if folder != os.getcwd() or folder.endswith("-packages")
    ]
    return PythonEnvironment(
        prefix=prefix if _is_prefix(prefix) else None,
        sites=tuple(sites),
        interpreter=interpreter,
        version=version,
    )


def environment_at(folder: str) -> PythonEnvironment | None:
    """If this is a venv, a conda prefix, or a folder that packages were installed into."""
    if not _is_prefix(folder):
        is_site = os.path.isdir(folder) and (
            folder.endswith(("/site-packages", "/dist-packages"))
            or any(name.endswith(".dist-info") for name in listing(folder))
        )
        return PythonEnvironment(prefix=None, sites=(folder,)) if is_site else None
    patterns = (
        "lib/python*/site-packages",
        "lib64/python*/site-packages",
        "lib/python*/lib-dynload",
    )
    found = [site for p in patterns for site in sorted(glob.glob(f"{glob.escape(folder)}/{p}"))]
    sites = [site for site in found if os.path.realpath(site) == _real_below(folder, site)]
    interpreter = next(
        filter(os.path.exists, [f"{folder}/bin/python", f"{folder}/bin/python3"]), None
    )
    settings = read_text(f"{folder}/pyvenv.cfg")
    stated = re.search(r"^version(?:_info)? *= *(\d+\.\d+\.\d+)", settings, re.MULTILINE)
    from_conda = PythonEnvironment(prefix=folder, sites=()).conda_packages.get("python", "")
    return PythonEnvironment(
        prefix=folder,
        sites=tuple(sites),
        interpreter=interpreter,
        version=stated[1] if stated else from_conda.partition("=")[0] or None,
    )


def unmet_requirements(sites: Sequence[str]) -> tuple[str, ...]:
    installed = list(installed_in(sites))
    texts = (read_text(f"{folder}/METADATA") for folder, _, _ in installed)
    required = {_canonical(name) for text in texts for name in _REQUIREMENT.findall(text)}
    return tuple(sorted(required - {name for _, name, _ in installed}))


def read_text(path: str) -> str:
    """Empty if it cannot be read."""
    if not os.path.isfile(path):
        return ""
    try:
        with open(path, "rb") as file:
            return decoded(file.read(_LARGEST_TEXT))
    except OSError:
        return ""


def _is_prefix(folder: str) -> bool:
    return os.path.isfile(f"{folder}/pyvenv.cfg") or os.path.isdir(f"{folder}/conda-meta")


def _real_below(prefix: str, path: str) -> str:
    """Its real path, were there no link below the prefix, such as `lib64` or `python3.1`."""
    return os.path.join(os.path.realpath(prefix), os.path.relpath(path, prefix))


def installed_in(sites: Sequence[str]) -> Iterator[tuple[str, str, str]]:
    """Each distribution's folder of metadata, its name and its version."""
    for site in sites:
        for entry in listing(site):
            if found := _METADATA_FOLDER.fullmatch(entry):
                yield os.path.join(site, entry), _canonical(found[1]), found[2]


def _canonical(name: str) -> str:
    return re.sub(r"[-_.]+", "-", name).lower()


def listing(folder: str) -> list[str]:
    try:
        return sorted(os.listdir(folder))
    except OSError:
        return []
