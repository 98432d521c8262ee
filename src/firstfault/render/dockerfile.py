"""A Dockerfile that pins an environment, and says what it leaves behind.

Every name and version is checked, and quoted for the shell, so that none can become a command.
"""

from __future__ import annotations

import re
import shlex
import textwrap
from collections.abc import Iterable, Iterator

from firstfault.observations.reproduction import Recipe
from firstfault.render.terminal import printable

_IMAGES = {name: name for name in ("debian", "ubuntu", "fedora", "almalinux", "alpine")}
_IMAGES |= {"rocky": "rockylinux/rockylinux", "amzn": "amazonlinux", "rhel": "almalinux"}
_PLATFORMS = {"x86_64": "linux/amd64", "aarch64": "linux/arm64"}
_WITH_APT = ("debian", "ubuntu")
_PLAIN = re.compile(r"\w[\w.+!=-]*")
# They name paths or devices of this machine.
_OF_MACHINE = ("LD_LIBRARY_PATH", "LD_PRELOAD", "CUDA_VISIBLE_DEVICES", "NVIDIA_VISIBLE_DEVICES")
_WIDTH = 100


def dockerfile(recipe: Recipe) -> str:
    system = recipe.system if recipe.system in _IMAGES and _is_plain(recipe.release) else None
    parts = [
        _comment("Written by `firstfault doctor --dockerfile`. An image cannot carry:"),
        *(_comment(text, bullet=True) for text in _left_behind(recipe, system)),
        "",
        *_base(recipe, system),
        *_python_packages(recipe),
        *(
            f"ENV {name}={_quoted(value)}"
            for name, value in recipe.variables.items()
            if name not in _OF_MACHINE
        ),
    ]
    return "\n".join(parts)


def _left_behind(recipe: Recipe, system: str | None) -> Iterator[str]:
    hidden = ", ".join(recipe.hidden_features)
    yield (
        f"The CPU: {recipe.cpu or 'unknown'}"
        + (f", which does not report {hidden}" if hidden else "")
        + ". A container sees the CPU of its host."
    )
    gpus = ", ".join(recipe.gpus) or "no GPU was found"
    yield f"The GPU driver: {recipe.driver or 'none'}; {gpus}."
    yield f"The kernel: {recipe.kernel}."
    if system is None or system == "rhel":
        yield f"The OS, {recipe.system} {recipe.release}, for which no image is known."
    if recipe.conda_packages:
        yield "Conda channels: every conda package is asked of conda-forge."
    if recipe.local_packages:
        yield f"Packages that did not come from an index: {', '.join(recipe.local_packages)}."
    if odd := [name for name, v in recipe.packages.items() if not _is_plain(f"{name}=={v}")]:
        yield f"Packages whose name or version is not valid: {', '.join(odd)}."
    if recipe.stray_libraries:
        yield f"Libraries of no known system package: {', '.join(recipe.stray_libraries)}."
    if recipe.system_packages:
        versions = ", ".join(f"{name} {v}" for name, v in recipe.system_packages.items())
        yield f"The versions of system packages, as mirrors keep only the newest: {versions}."
    for name in _OF_MACHINE:
        if name in recipe.variables:
            yield f"{name}={recipe.variables[name]}"


def _base(recipe: Recipe, system: str | None) -> Iterator[str]:
    platform = _PLATFORMS.get(recipe.machine)
    start = f"FROM --platform={platform}" if platform else "FROM"
    image = f"{_IMAGES[system]}:{recipe.release}" if system else "debian:stable"
    python = recipe.python if _is_plain(recipe.python) else "3"
    libraries = list(filter(_is_plain, recipe.system_packages)) if system in _WITH_APT else []
    if recipe.conda_packages:
        pins = (f"{name}={version}" for name, version in recipe.conda_packages.items())
        yield from (f"{start} condaforge/miniforge3 AS conda", f"{start} {image}")
        yield "COPY --from=conda /opt/conda /opt/conda"
        yield _install(system, ["ca-certificates", *libraries])
        create = "RUN /opt/conda/bin/conda create --yes --prefix /opt/env"
        yield _command(create, filter(_is_plain, pins))
    elif recipe.is_system_python:
        yield f"{start} {image}"
        minor = "python" + ".".join(str(python).split(".")[:2])
        yield _install(system, [f"{minor}-venv" if system in _WITH_APT else "python3", *libraries])
        yield f"RUN {minor} -m venv /opt/env"
    else:
        yield f"{start} {image}"
        tools = "python3-venv" if system in (*_WITH_APT, None) else "python3"
        yield _install(system, ["ca-certificates", tools, *libraries])
        yield "RUN python3 -m venv /opt/uv && /opt/uv/bin/pip install uv"
        yield f"RUN /opt/uv/bin/uv venv --seed --python {python} /opt/env"
    yield "ENV PATH=/opt/env/bin:$PATH"


def _install(system: str | None, packages: list[str]) -> str:
    if system == "alpine":
        return _command("RUN apk add --no-cache", packages)
    if system in (*_WITH_APT, None):
        install = "DEBIAN_FRONTEND=noninteractive apt-get install --yes --no-install-recommends"
        return _command(f"RUN apt-get update && {install}", packages)
    return _command("RUN dnf install --assumeyes", packages)


def _python_packages(recipe: Recipe) -> Iterator[str]:
    pins = [pin for name, v in recipe.packages.items() if _is_plain(pin := f"{name}=={v}")]
    if local := [pin for pin in pins if "+" in pin]:
        yield _comment(
            f"{', '.join(local)}: a build with a `+` label is on its maker's own index. Name that "
            "with `--build-arg PIP_EXTRA_INDEX_URL=...`."
        )
        yield "ARG PIP_EXTRA_INDEX_URL"
    if pins:
        yield _command("RUN python -m pip install --no-cache-dir --no-deps", pins)


def _command(start: str, arguments: Iterable[str]) -> str:
    return " \\\n    ".join([start, *map(shlex.quote, arguments)])


def _comment(text: str, bullet: bool = False) -> str:
    first, later = ("# - ", "#   ") if bullet else ("# ", "# ")
    return textwrap.fill(
        printable(text),
        _WIDTH,
        initial_indent=first,
        subsequent_indent=later,
        break_long_words=False,
        break_on_hyphens=False,
    )


def _quoted(value: str) -> str:
    return '"' + re.sub(r'["$\\]', r"\\\g<0>", printable(value)) + '"'


def _is_plain(word: str | None) -> bool:
    return bool(word and _PLAIN.fullmatch(word))
