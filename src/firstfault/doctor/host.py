"""This machine's dynamic loader: where it looks, and what it refuses."""

from __future__ import annotations

import os
import platform
import re
import struct
import subprocess
import sys
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path

from firstfault.doctor.elf import AARCH64, X86_64
from firstfault.native.mappings import mapped_files
from firstfault.observations.cpu import Cpu

CACHE = "/etc/ld.so.cache"
_MACHINES = {"x86_64": X86_64, "aarch64": AARCH64}
_CACHE_MAGIC = b"glibc-ld.so.cache1.1"
_CACHE_HEADER_BYTES = 48
_CACHE_ENTRY = struct.Struct("<iII12x")
_LOADER = re.compile(r"/ld-(linux[^/]*|[\d.]+\.so)$")
_LIBC = re.compile(r"/libc(\.so\.6|-[\d.]+\.so)$")
_SEARCH_PATH = re.compile(r"search path=(.*)\t\t\((.*)\)")
_STEER_THE_SEARCH = ("GLIBC_TUNABLES", "LD_HWCAP_MASK")
_NOWHERE = "/dev/null"
_LIB64 = ("/lib64", "/usr/lib64")
_REFUSES_EXECUTABLE_STACK = (2, 41)


@dataclass(frozen=True, kw_only=True)
class Layout:
    """What is built into the loader, or chosen by it for this CPU."""

    default_folders: tuple[str, ...]
    subfolders: tuple[str, ...]
    platform: str  # What `$PLATFORM` stands for, such as `haswell`.
    lib: str  # And `$LIB`.


@dataclass(frozen=True, kw_only=True)
class Host:
    machine: str
    glibc: tuple[int, ...]
    loader: str | None  # The path of ld.so.
    layout: Layout
    cache: Mapping[str, list[str]]
    cpu: Cpu | None = None
    variables: Mapping[str, str] = field(default_factory=dict)

    @property
    def isa_level(self) -> int:
        """3 for x86-64-v3; 0 where unknown."""
        return self.cpu.isa_level if self.cpu else 0

    @property
    def library_path(self) -> list[str]:
        value = self.variables.get("LD_LIBRARY_PATH")
        return re.split("[:;]", value) if value else []

    @property
    def preloads(self) -> list[str]:
        return self.variables.get("LD_PRELOAD", "").replace(":", " ").split()

    @cached_property
    def subfolders(self) -> list[str]:
        """What is tried under each folder of a search path, in order.

        The levels are CPUID's: under an emulator, the loader that was asked ran on the real CPU.
        """
        levels = [f"glibc-hwcaps/x86-64-v{level}" for level in range(self.isa_level, 1, -1)]
        others = [name for name in self.layout.subfolders if "/x86-64-v" not in name]
        return [*(levels if self.glibc >= (2, 33) else []), *others]

    @property
    def refuses_executable_stack(self) -> bool:
        """In a library that `dlopen` brings in, unless the program has such a stack already."""
        tunables = self.variables.get("GLIBC_TUNABLES", "").split(":")
        return self.glibc >= _REFUSES_EXECUTABLE_STACK and "glibc.rtld.execstack=2" not in tunables


def glibc_version() -> tuple[int, ...] | None:
    with suppress(AttributeError, ValueError, OSError):
        if text := os.confstr("CS_GNU_LIBC_VERSION"):
            return tuple(map(int, re.findall(r"\d+", text)[:2]))
    return None


def unsupported() -> str | None:
    """Why libraries cannot be examined here."""
    if sys.platform != "linux":
        return f"only Linux's loader is known, and this is {platform.system()}"
    if platform.machine() not in _MACHINES or sys.maxsize < 2**32:
        bits = struct.calcsize("P") * 8
        return f"only x86-64 and AArch64 are known, and this is {bits}-bit {platform.machine()}"
    return None if glibc_version() else "only glibc's loader is known, and this system has another"


def this_host(cpu: Cpu | None, variables: Mapping[str, str]) -> Host:
    loader = next(filter(_LOADER.search, mapped_files()), None)
    try:
        cache = parse_cache(Path(CACHE).read_bytes())
    except OSError:
        cache = {}
    return Host(
        machine=_MACHINES[platform.machine()],
        glibc=glibc_version() or (),
        loader=loader,
        layout=_ask_loader(loader, variables),
        cache=cache,
        cpu=cpu,
        variables=variables,
    )


def parse_cache(data: bytes) -> dict[str, list[str]]:
    """Each name's paths, best first. What is malformed is left out, as the loader leaves it."""
    start = data.find(_CACHE_MAGIC)  # An older format may come first.
    table = data[start:] if start >= 0 else b""
    if len(table) < _CACHE_HEADER_BYTES:
        return {}
    (count,) = struct.unpack_from("<I", table, len(_CACHE_MAGIC))
    count = min(count, (len(table) - _CACHE_HEADER_BYTES) // _CACHE_ENTRY.size)
    entries = table[_CACHE_HEADER_BYTES : _CACHE_HEADER_BYTES + count * _CACHE_ENTRY.size]
    paths: dict[str, list[str]] = {}
    for _, *offsets in _CACHE_ENTRY.iter_unpack(entries):
        name, path = (os.fsdecode(table[at : max(at, table.find(0, at))]) for at in offsets)
        if name and path:
            paths.setdefault(name, []).append(path)
    return paths


def _ask_loader(loader: str | None, variables: Mapping[str, str]) -> Layout:
    """Have it log its search for a library that does not exist. It runs nothing for `--list`."""
    libc = next((path for path in mapped_files() if _LIBC.search(path)), None)
    question = {
        **{name: variables[name] for name in _STEER_THE_SEARCH if name in variables},
        "LD_DEBUG": "libs",
        "LD_PRELOAD": "libnone-such.so",
        "LD_LIBRARY_PATH": f"{_NOWHERE}/plain:{_NOWHERE}/platform/$PLATFORM:{_NOWHERE}/lib/$LIB",
    }
    log = ""
    with suppress(OSError, subprocess.SubprocessError):
        if loader and libc:
            asked = [loader, "--list", libc]
            done = subprocess.run(asked, capture_output=True, timeout=5, env=question)
            log = os.fsdecode(done.stderr)
    paths = {source: path.split(":") for path, source in _SEARCH_PATH.findall(log)}
    given, system = paths.get("LD_LIBRARY_PATH", []), paths.get("system search path", [])

    def below(name: str) -> list[str]:
        top = f"{_NOWHERE}/{name}"
        return [path[len(top) + 1 :] for path in given if path.startswith(top)]

    subfolders = below("plain")
    if not (subfolders and system and below("platform") and below("lib")):
        return _usual_layout()
    inner = {f"{folder}/{subfolder}" for folder in system for subfolder in subfolders}
    return Layout(
        default_folders=tuple(dict.fromkeys(folder for folder in system if folder not in inner)),
        subfolders=tuple(dict.fromkeys(subfolders)),
        platform=below("platform")[-1],
        lib=below("lib")[-1],
    )


def _usual_layout() -> Layout:
    """For a static Python, which has no loader to ask."""
    machine = platform.machine()
    triple = f"/lib/{machine}-linux-gnu"
    is_debian = os.path.isdir(f"/usr{triple}")
    folders = (triple, f"/usr{triple}", "/lib", "/usr/lib") if is_debian else _LIB64
    return Layout(default_folders=folders, subfolders=("",), platform=machine, lib=folders[0][1:])
