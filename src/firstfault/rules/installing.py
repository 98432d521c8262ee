"""Commands for pip, uv and conda, as one would type them."""

from __future__ import annotations

import shlex
from collections.abc import Sequence

from firstfault.observations.package import Installer, Package

_FROM_SOURCE = {
    "pip": ("--no-build-isolation", "--no-cache-dir", "--no-binary"),
    "uv": ("--no-build-isolation", "--no-cache", "--no-binary"),
}


def install(
    installer: Installer,
    *requirements: str,
    upgrade: bool = False,
    replace: bool = False,
    alone: bool = False,
    index: str | None = None,
) -> str:
    """`replace`: even where that version is there already. `alone`: without what they require."""
    if installer.is_conda:
        verb = "update" if upgrade and not any("=" in r for r in requirements) else "install"
        return _command(installer, verb, *["--force-reinstall"] * replace, *requirements)
    options = [
        *(["--target", installer.target] if installer.target else []),
        *["--upgrade"] * (upgrade or bool(installer.target)),
        *["--reinstall" if installer.tool == "uv" else "--force-reinstall"] * replace,
        *["--no-deps"] * alone,
    ]
    source = ["--index-url", index] if index else []
    return _command(installer, "install", *options, *requirements, *source)


def reinstall(package: Package) -> str:
    return install(package.installer, pinned(package), replace=True, alone=True)


def rebuild(package: Package) -> str:
    """From its source, against what is installed."""
    if package.installer.is_conda:
        return install(package.installer, package.name, upgrade=True)
    source = [*_FROM_SOURCE[package.installer.tool], package.name, pinned(package, public=True)]
    return install(package.installer, *source, replace=True, alone=True)


def uninstall(*packages: Package) -> str:
    installer, names = packages[0].installer, [package.name for package in packages]
    if installer.is_conda:
        return _command(installer, "remove", "--force", *names)
    return _command(installer, "uninstall", *["-y"] * (installer.tool == "pip"), *names)


def search_first(folders: str) -> str:
    return f'export LD_LIBRARY_PATH={shlex.quote(folders)}"${{LD_LIBRARY_PATH:+:$LD_LIBRARY_PATH}}"'


def pinned(package: Package, *, public: bool = False) -> str:
    """`public`: without a local part, such as `+cu121`."""
    return f"{package.name}=={package.version.partition('+')[0] if public else package.version}"


def fix(sentence: str, commands: Sequence[str], installer: Installer, after: str = "") -> str:
    undone = "Change pyproject.toml too, or `uv sync` undoes it." if installer.is_locked else ""
    remarks = " ".join(filter(None, [after, undone]))
    return "\n".join(filter(None, [f"{sentence}:", f"    {' && '.join(commands)}", remarks]))


def _command(installer: Installer, verb: str, *words: str) -> str:
    if installer.is_conda:
        start = [
            installer.tool,
            verb,
            *(["--prefix", installer.prefix] if installer.prefix else []),
        ]
    elif installer.tool == "uv":
        start = ["uv", "pip", verb, *(["--python", installer.python] if installer.python else [])]
    else:
        start = [*([installer.python, "-m"] if installer.python else []), "pip", verb]
    return shlex.join([*start, *words])
