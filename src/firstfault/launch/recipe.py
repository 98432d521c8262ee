"""Gather what a Dockerfile needs to rebuild an examined environment."""

from __future__ import annotations

import os
import subprocess
from collections.abc import Sequence
from contextlib import suppress

from firstfault.errors import UsageError
from firstfault.launch.doctor import Checkup
from firstfault.observations.reproduction import Recipe


def recipe_of(checkup: Checkup) -> Recipe:
    facts, python = checkup.report.environment, checkup.examination.python
    if python is None:
        raise UsageError("no Dockerfile was written, as the environment could not be examined")
    interpreter = os.path.realpath(python.interpreter or "")
    # Python brings its own.
    files = {
        os.path.realpath(elf.path)
        for name, elf in checkup.examination.libraries.items()
        if not name.startswith("libpython")
    }
    owners = _owners(sorted(files))
    elsewhere = {"firstfault", *python.local_packages, *python.conda_owned}
    cpu = facts["cpu"] or {}
    return Recipe(
        system=facts["system"]["id"],
        release=facts["system"]["version"],
        machine=facts["system"]["machine"],
        python=python.version,
        is_system_python=interpreter.startswith("/usr/bin/"),
        packages={name: v for name, v in facts["packages"].items() if name not in elsewhere},
        local_packages=tuple(name for name in python.local_packages if name != "firstfault"),
        conda_packages=facts["conda_packages"],
        system_packages=_versions(sorted(set(owners.values()))),
        stray_libraries=tuple(sorted(files - owners.keys())),
        variables=facts["variables"],
        cpu=cpu.get("name"),
        hidden_features=tuple(cpu.get("hidden", ())),
        kernel=facts["platform"],
        driver=facts["runtime"]["nvidia_driver"],
        gpus=tuple(device["name"] for device in facts["devices"][1:]),
    )


def _owners(files: Sequence[str]) -> dict[str, str]:
    """The Debian package of each file. One may know it under /lib, which is now a link."""
    spellings = {name: file for file in files for name in (file, file.removeprefix("/usr"))}
    lines = (line.rpartition(": ") for line in _dpkg("--search", list(spellings)))
    return {
        spellings[path]: owner.partition(":")[0] for owner, _, path in lines if path in spellings
    }


def _versions(names: Sequence[str]) -> dict[str, str]:
    lines = (line.partition("\t") for line in _dpkg("--show", names))
    return {name.partition(":")[0]: version for name, _, version in lines}


def _dpkg(action: str, names: Sequence[str]) -> list[str]:
    with suppress(OSError, subprocess.SubprocessError):
        if names:
            command = ["dpkg-query", action, "--", *names]
            done = subprocess.run(command, capture_output=True, timeout=60)
            return os.fsdecode(done.stdout).splitlines()
    return []
