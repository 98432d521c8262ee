"""Libraries that load their own parts by name, long after they were loaded themselves."""

from __future__ import annotations

import re
from collections.abc import Iterator, Mapping

from firstfault.doctor.elf import Elf
from firstfault.doctor.names import stem

# The first that a convolution needs, by cuDNN's major release. Before 8 it was one file.
_OF_CUDNN = {8: "libcudnn_ops_infer.so.8", 9: "libcudnn_ops.so.9"}


def loaded_by_name(files: Mapping[Elf, str]) -> Iterator[tuple[Elf, str, str]]:
    """Each such library, its path and a part. A wheel that bundles cuDNN gets only its front."""
    for elf, path in files.items():
        name = elf.soname or ""
        major = re.search(r"\.so\.(\d+)", name) if stem(name) == "libcudnn" else None
        if part := _OF_CUDNN.get(int(major[1]) if major else 0):
            yield elf, path, part
