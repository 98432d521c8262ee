"""What files are called: in findings, and by other libraries."""

from __future__ import annotations

import functools
import os
import re

_SUFFIX = re.compile(r"\.so(\.[\w+-]+)*$")
_CONTENT_HASH = re.compile(r"(-[0-9a-f]{8})+(?=\.|$)")  # As auditwheel renames what it bundles.
_RELEASE = re.compile(r"[-_.]\d+(\.\d+)*$|(?<=[a-z])\d+(\.\d+)+$")
_ARCHITECTURE = re.compile(
    r"[-_.]?(x86[-_]?64|amd64|x64|aarch_?64|arm\w*|ppc\w*|s390x?|riscv\w*|loongarch\w*|i[3-6]86|x86)"
)
_FAMILIES = (
    *("libc", "libm", "libdl", "librt", "libpthread", "libutil", "libresolv", "libgcc_s"),
    *("libstdc++", "libgomp", "libiomp5", "libomp", "libgfortran", "libquadmath", "libatomic"),
    *("libtbb", "libtbbmalloc"),
)
DRIVER_LIBRARY = re.compile(r"lib(cuda|nvcuvid|nvidia-[\w-]+|amdhip64|ze_loader|OpenCL)\.so")
JVM_LIBRARY = re.compile(r"lib(jvm|java|jawt|awt|jli|jsig|net|nio|verify)\.so$")


@functools.cache
def stem(name: str) -> str:
    """`libfoo` for `libfoo.so.2`, `libfoo-1.2.so` and `libfoo-0a1b2c3d.so.2`."""
    bare = _CONTENT_HASH.sub("", _SUFFIX.sub("", os.path.basename(name)))
    return _RELEASE.sub("", bare).lower()


def is_content_hashed(name: str) -> bool:
    return bool(_CONTENT_HASH.search(name))


def is_compiler_runtime(name: str) -> bool:
    """Any build of these serves, as long as it has the symbols that are asked of it."""
    return stem(name) in _FAMILIES or name.startswith("ld-linux")


def without_architecture(name: str) -> str:
    return _ARCHITECTURE.sub("", os.path.basename(name))


class Labels:
    """Names files as the user would: by archive, or from the working directory."""

    def __init__(self) -> None:
        self.files: dict[str, str] = {}
        self.folders: dict[str, str] = {}
        self._here = os.path.join(os.getcwd(), "")

    def __call__(self, path: str) -> str:
        path = _tidy(path)
        if path in self.files:
            return self.files[path]
        for folder, label in self.folders.items():
            if is_under(path, folder):
                return f"{label}!/{path[len(folder) + 1 :]}"
        return path.removeprefix(self._here) if self._here != "/" else path

    def folder_of(self, path: str) -> str | None:
        """As it would be written in LD_LIBRARY_PATH; None inside an archive."""
        path = _tidy(path)
        return None if path in self.files else os.path.dirname(os.path.abspath(path))


def is_under(path: str, folder: str) -> bool:
    return path == folder or path.startswith(os.path.join(folder, ""))


def is_below(file: str, other: str) -> bool:
    """Whether one file lies in a folder below that of another."""
    return os.path.dirname(file).startswith(os.path.join(os.path.dirname(other), ""))


def _tidy(path: str) -> str:
    """Without `..`, where dropping it does not lead to another file."""
    short = os.path.normpath(path)
    if ".." in path and os.path.realpath(short) != os.path.realpath(path):
        return os.path.realpath(path)
    return short
