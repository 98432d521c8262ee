"""What pip, uv and conda have recorded of an environment: its distributions, and their files."""

from __future__ import annotations

import base64
import csv
import json
import os
import re
import shutil
from collections import defaultdict
from collections.abc import Iterator
from contextlib import suppress
from functools import cached_property
from importlib.metadata import PathDistribution
from pathlib import Path
from typing import Any, NamedTuple

from packaging.requirements import InvalidRequirement, Requirement
from packaging.utils import canonicalize_name

from firstfault.doctor.elf import LIBRARY_NAME
from firstfault.doctor.names import Labels, is_under
from firstfault.doctor.packages import PythonEnvironment, installed_in, listing, read_text
from firstfault.observations.package import Installer, Package

_CONDA_TOOL = re.compile(r"^# cmd: \S*?\b(micromamba|mamba|conda)(?:\.exe)? ", re.MULTILINE)
_CONDA_METADATA = re.compile(r"(.*/site-packages/[^/]+\.(?:dist|egg)-info)(?:/|$)")
_VARIANT = re.compile(r"cpu|cu\d{3}|rocm[\d.]*\d|xpu")
_STATED_VERSION = re.compile(r"""^__version__ *= *['"][^'"+]*\+([^'"]*)""", re.MULTILINE)


class Listed(NamedTuple):
    """A file, as it was when installed."""

    size: int | None
    sha256: str | None


class Distribution:
    """One of Python's, one of conda's, or one that conda installed for Python."""

    def __init__(
        self,
        name: str,
        version: str,
        folder: str | None,
        conda: dict[str, Any] | None = None,
        prefix: str = "",
    ) -> None:
        self.name, self.version = name, version
        self.folder = folder  # Its `.dist-info`.
        self.conda = conda
        self.root = prefix if conda or not folder else os.path.dirname(folder)

    @cached_property
    def native_files(self) -> dict[str, Listed]:
        return {
            os.path.normpath(os.path.join(self.root, path)): listed
            for path, listed in self._rows(".so")
            if LIBRARY_NAME.search(path)
        }

    @cached_property
    def modules(self) -> list[str]:
        """Its top-level packages, the likeliest first."""
        pattern = re.compile(r"(?:.*/site-packages/)?(\w+)/__init__\.py")
        found = (pattern.fullmatch(path) for path, _ in self._rows("/__init__.py"))
        own = self.name.replace("-", "_")
        names = {match[1] for match in found if match}
        return sorted(names, key=lambda name: (name.lower() != own, name[0] == "_", name))

    @cached_property
    def requires(self) -> list[str]:
        """As its Python metadata has them."""
        with suppress(OSError, ValueError, TypeError):
            if self.folder and os.path.isdir(self.folder):
                return PathDistribution(Path(self.folder)).requires or []
        return []

    def requirements(self, *, with_extras: bool = False) -> Iterator[Requirement]:
        for text in self.requires:
            with suppress(InvalidRequirement):
                if with_extras or "extra" not in text.partition(";")[2]:
                    yield Requirement(text)

    def listed(self, path: str) -> Listed | None:
        if path in self.native_files:
            return self.native_files[path]
        relative = os.path.relpath(path, self.root)
        return next((entry for name, entry in self._rows(relative) if name == relative), None)

    def _rows(self, part: str) -> Iterator[tuple[str, Listed]]:
        """Only those that hold `part`: PyTorch has 12,000, and parsing them all is slow."""
        if self.conda:
            for path in self.conda["files"]:
                if part in path:
                    entry = self._conda_paths.get(path, {})
                    digest = entry.get("sha256_in_prefix") or entry.get("sha256")
                    yield path, Listed(entry.get("size_in_bytes"), digest)
            return
        with suppress(csv.Error):
            for row in csv.reader(line for line in self._record if part in line):
                path, digest, size = [*row, "", ""][:3]
                yield path, Listed(int(size) if size.isdecimal() else None, _hexadecimal(digest))

    @cached_property
    def _record(self) -> list[str]:
        return read_text(f"{self.folder}/RECORD").splitlines()

    @cached_property
    def _conda_paths(self) -> dict[str, dict[str, Any]]:
        with suppress(KeyError, TypeError):
            return {entry["_path"]: entry for entry in (self.conda or {})["paths_data"]["paths"]}
        return {}


class Records:
    def __init__(self, python: PythonEnvironment) -> None:
        self.python, self.labels = python, Labels()
        self.by_name: dict[str, Distribution] = {}  # Those that are in effect.
        self.stale: list[Distribution] = []  # Earlier records of a name, in the same folder.
        self.by_conda_name: dict[str, Distribution] = {}  # pip's, where it has replaced conda's.
        self.all: list[Distribution] = []
        self._read()

    def owners(self, path: str) -> list[Distribution]:
        for name in dict.fromkeys([os.path.abspath(path), *self._aliases(path)]):
            if LIBRARY_NAME.search(name):
                found = self.listers.get(name, [])
            else:
                found = [one for one in self.all if is_under(name, one.root) and one.listed(name)]
            if found:
                return found
        return []

    def owner(self, path: str | None) -> Distribution | None:
        return next(iter(self.owners(path)), None) if path else None

    def provider(self, module: str) -> Distribution | None:
        """The distribution that has this module, or the nearest package above it."""
        parts = module.split(".")
        for length in range(len(parts), 0, -1):
            for site in self.python.sites:
                base = os.path.join(site, *parts[:length])
                if found := self.owner(f"{base}/__init__.py") or self.owner(f"{base}.py"):
                    return found
        return None

    @cached_property
    def listers(self) -> dict[str, list[Distribution]]:
        """Of each native file."""
        found = defaultdict(list)
        for distribution in (*self.all, *self.stale):
            for path in distribution.native_files:
                found[path].append(distribution)
        return dict(found)

    def package(self, distribution: Distribution) -> Package:
        conda = distribution.conda
        return Package(
            name=conda["name"] if conda else distribution.name,
            version=conda["version"] if conda else distribution.version,
            installer=self.installer(distribution),
            variant=self._variant(distribution),
        )

    def installer(self, distribution: Distribution | None = None) -> Installer:
        """Without a distribution, the one with which to add a wheel."""
        python, prefix = self.python, self.python.prefix
        if distribution and distribution.conda:
            tools = _CONDA_TOOL.findall(read_text(f"{prefix}/conda-meta/history"))
            is_active = prefix == os.environ.get("CONDA_PREFIX")
            return Installer(
                tool=tools[-1] if tools else "conda",
                prefix=None if is_active or not prefix else _as_typed(self.labels(prefix)),
            )
        stated = read_text(f"{distribution.folder}/INSTALLER").strip() if distribution else ""
        is_of_uv = re.search(r"^uv *=", read_text(f"{prefix}/pyvenv.cfg"), re.MULTILINE)
        tool = stated if stated in ("pip", "uv") else "uv" if is_of_uv else "pip"
        site = distribution.root if distribution else next(iter(python.sites), "-packages")
        on_path = os.path.dirname(shutil.which("python") or "")
        is_usual = not python.interpreter or os.path.dirname(python.interpreter) == on_path
        return Installer(
            tool=tool,
            python=None if is_usual else _as_typed(self.labels(python.interpreter or "")),
            target=self.labels(site) if distribution and not site.endswith("-packages") else None,
            is_locked=tool == "uv" and os.path.isfile(f"{prefix}/../uv.lock"),
        )

    def _variant(self, distribution: Distribution) -> str | None:
        """PyPI allows no `+cu130` in a version, so PyTorch's packages state it in their source."""
        local = distribution.version.partition("+")[2]
        if distribution.conda:
            local = re.sub(r"cuda(\d\d)\.?(\d)", r"cu\1\2", str(distribution.conda.get("build")))
        elif not local and distribution.name.startswith("torch"):
            stated = read_text(f"{distribution.root}/{distribution.name}/version.py")
            local = next(iter(_STATED_VERSION.findall(stated)), "")
        found = _VARIANT.search(local)
        return found[0] if found else None

    def _aliases(self, path: str) -> Iterator[str]:
        """The same file, by the way that the records name it."""
        real = os.path.realpath(path)
        yield real
        for root in filter(None, [*self.python.sites, self.python.prefix]):
            if is_under(real, top := os.path.realpath(root)):
                yield root + real[len(top) :]

    def _read(self) -> None:
        prefix = self.python.prefix or ""
        of_folder: dict[str, dict[str, Any]] = {}
        replaced: dict[str, str] = {}
        for record in _conda_records(prefix):
            matches = (_CONDA_METADATA.match(path) for path in record["files"] if "-info" in path)
            folders = {os.path.join(prefix, found[1]) for found in matches if found}
            of_folder |= dict.fromkeys(folders, record)
            if not folders:
                alone = Distribution(record["name"], record["version"], None, record, prefix)
                self.by_conda_name[alone.name] = alone
            for folder in folders:
                replaced[record["name"]] = canonicalize_name(os.path.basename(folder).split("-")[0])
        self.all += self.by_conda_name.values()
        for site in self.python.sites:
            for folder, name, version in sorted(installed_in([site]), key=_newest_first):
                found = Distribution(name, version, folder, of_folder.get(folder), prefix)
                if name not in self.by_name:
                    self.by_name[name] = found
                elif os.path.dirname(self.by_name[name].folder or "") == site:
                    self.stale.append(found)
        self.all[:0] = self.by_name.values()
        self.by_conda_name |= {k: self.by_name[n] for k, n in replaced.items() if n in self.by_name}


def _conda_records(prefix: str) -> Iterator[dict[str, Any]]:
    for name in listing(f"{prefix}/conda-meta") if prefix else ():
        with suppress(OSError, ValueError, KeyError, TypeError):
            if name.endswith(".json"):
                record = json.loads(Path(prefix, "conda-meta", name).read_bytes())
                texts = [record["name"], record["version"], *record.setdefault("files", [])]
                if all(
                    isinstance(text, str) for text in [*texts, *record.setdefault("depends", [])]
                ):
                    yield record


def _newest_first(entry: tuple[str, str, str]) -> float:
    try:
        return -os.stat(entry[0]).st_mtime
    except OSError:
        return 0


def _hexadecimal(digest: str) -> str | None:
    with suppress(ValueError):
        if digest.startswith("sha256="):
            return base64.urlsafe_b64decode(digest[7:] + "==").hex()
    return None


def _as_typed(path: str) -> str:
    """A bare name would be looked up on PATH, or among conda's named environments."""
    return path if "/" in path else f"./{path}"
