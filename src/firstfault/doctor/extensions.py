"""Compiled packages that were built for another NumPy or PyTorch than the installed one."""

from __future__ import annotations

import glob
import mmap
import os
import re
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from functools import cached_property

from packaging.specifiers import SpecifierSet

from firstfault.doctor import symbols
from firstfault.doctor.elf import BadElf, Elf, ElfFiles
from firstfault.doctor.records import Distribution, Records
from firstfault.doctor.requirements import Requirements, is_possible
from firstfault.observations.package import OtherNumpy, OtherTorch, OtherVariant, Package
from firstfault.rules.releases import COMPANIONS, cuda_of, release_of

# `import_array` compiles both into a module. NumPy 2's headers import `numpy._core` instead.
_USES_NUMPY, _KNOWS_NUMPY_2 = b"module compiled against ABI version", b"numpy._core"
_NUMPY_1 = SpecifierSet("<2")
_MOST_READ = 6  # Of one distribution's modules, to find one that uses NumPy. One build made all.
_LAST_PYTHON_OF_NUMPY_1 = (3, 12)
_FIRST_TORCH_FOR_NUMPY_2 = (2, 3)
TORCH_LIBRARY = re.compile(r"lib(torch(_cpu|_cuda\w*|_hip|_xpu|_python)?|c10(_\w+)?)\.so$")
_TORCH_SYMBOL = re.compile(rb"_Z[A-Z]{0,4}(2at|3c10|5torch|6caffe2)|aoti_torch_|torch_|THP")


class Extensions:
    def __init__(self, records: Records, requirements: Requirements, files: ElfFiles) -> None:
        self._records, self._requirements, self._files = records, requirements, files

    @cached_property
    def for_numpy_1(self) -> dict[Distribution, str]:
        """Each one's first such file, if NumPy 2 is installed."""
        numpy = self._records.by_name.get("numpy")
        if numpy is None or (release_of(numpy.version) or (0,)) < (2, 0):
            return {}
        users = (one for one in self._records.all if one is not numpy and one.native_files)
        found = {one: self._file_for_numpy_1(one) for one in users if self._may_use_numpy_1(one)}
        return {one: file for one, file in found.items() if file}

    def other_numpy(self, culprit: Distribution, *, needs_newer: bool = False) -> OtherNumpy:
        records, stale = self._records, {} if needs_newer else self.for_numpy_1
        numpy, file = records.by_name["numpy"], stale.get(culprit)
        objector = self._requirements.objector(numpy, _NUMPY_1)
        python = records.python.version or ""
        is_too_new = (release_of(python) or (0,)) > _LAST_PYTHON_OF_NUMPY_1
        interpreter = Package(name="Python", version=python) if is_too_new else None
        return OtherNumpy(
            package=records.package(culprit),
            file=file and records.labels(file),
            numpy=records.package(numpy),
            needs_newer=needs_newer,
            also=tuple(records.package(one) for one in stale if one is not culprit),
            objector=records.package(objector) if objector else interpreter,
        )

    def for_other_torch(self) -> Iterator[tuple[Distribution, OtherTorch]]:
        """Those of which no file fits. Some ship one for each PyTorch, or for each device."""
        torch = self._records.by_name.get("torch")
        if torch is None or not self._torch_libraries:
            return
        for distribution in self._records.by_name.values():
            if distribution is not torch and (linked := self._linked_to_torch(distribution)):
                first = self.other_torch(distribution, linked[0])
                if first and all(self.other_torch(distribution, elf) for elf in linked[1:]):
                    yield distribution, first
                elif fault := self._other_stated_variant(distribution):
                    yield distribution, fault

    def other_torch(self, distribution: Distribution, elf: Elf) -> OtherTorch | None:
        if not (self._torch_libraries and "torch" in self._records.by_name):
            return None
        fault = replace(self._beside_torch(distribution), file=self._records.labels(elf.path))
        lacking = [
            n for n in elf.needed if TORCH_LIBRARY.match(n) and n not in self._torch_libraries
        ]
        runtime = next(
            filter(None, (re.match(r"libcudart.*\.so\.(\d+)", n) for n in elf.needed)), None
        )
        ours = cuda_of(fault.torch.variant)
        if (
            any("_cuda" in name for name in lacking)
            and "libc10_cuda.so" not in self._torch_libraries
        ):
            package = replace(fault.package, variant=fault.package.variant or "cuda")
            torch = replace(fault.torch, variant=fault.torch.variant or "cpu")
            return OtherVariant(
                **{**vars(fault), "package": package, "torch": torch, "library": lacking[0]}
            )
        if lacking:
            return replace(fault, library=lacking[0])
        if runtime and ours and int(runtime[1]) != ours[0] and not self._is_there(runtime.string):
            package = replace(fault.package, variant=fault.package.variant or f"CUDA {runtime[1]}")
            return OtherVariant(**{**vars(fault), "package": package, "library": runtime.string})
        with suppress(BadElf):
            return self._with_symbol(fault, distribution, elf)
        return None

    def _with_symbol(self, fault: OtherTorch, owner: Distribution, elf: Elf) -> OtherTorch | None:
        left = [symbol for symbol in elf.imports if _TORCH_SYMBOL.match(symbol[0])]
        own = filter(None, map(self._files.get, owner.native_files))
        for library in (*self._torch_libraries.values(), *own):
            left = library.lacks(left)
        if not left:
            return None
        name = left[0][0]
        twins = [t for e in self._torch_libraries.values() for t in symbols.lookalikes(name, e)]
        wanted, *offered = symbols.demangle([name, *twins], ["libstdc++.so.6"])
        has_other_abi = any(symbols.differ_in_string_abi(wanted, text) for text in offered)
        abi = not symbols.uses_cxx11(wanted) if has_other_abi else None
        return replace(fault, symbol=wanted.partition("(")[0] or wanted, cxx11_abi=abi)

    def _other_stated_variant(self, distribution: Distribution) -> OtherVariant | None:
        """These load, and then refuse PyTorch's CUDA or lack their kernels for it."""
        fault = self._beside_torch(distribution)
        ours, theirs = cuda_of(fault.package.variant), cuda_of(fault.torch.variant)
        if distribution.name not in COMPANIONS or theirs is None:
            return None
        if fault.package.variant == "cpu" or (ours and ours[0] != theirs[0]):
            return OtherVariant(**vars(fault))
        return None

    def _beside_torch(self, distribution: Distribution) -> OtherTorch:
        records = self._records
        torch = records.package(records.by_name["torch"])
        unmet = [u for u in self._requirements.unmet(distribution) if u.found == torch]
        demands = self._requirements.demands(distribution)
        is_declared = any(found is records.by_name["torch"] for _, _, found in demands)
        return OtherTorch(
            package=records.package(distribution),
            torch=torch,
            requires=unmet[0].specifier if unmet else None,
            is_optional=not is_declared and distribution.name not in COMPANIONS,
        )

    def _linked_to_torch(self, distribution: Distribution) -> list[Elf]:
        elves = filter(None, map(self._files.get, distribution.native_files))
        linked = [elf for elf in elves if any(map(TORCH_LIBRARY.match, elf.needed))]
        # A module is what Python asks for; an optional decoder beside it may lack more.
        return sorted(linked, key=lambda elf: not os.path.basename(elf.path).startswith("_"))

    def _is_there(self, library: str) -> bool:
        return any(os.path.basename(path) == library for path in self._records.listers)

    @cached_property
    def _torch_libraries(self) -> dict[str, Elf]:
        python = self._records.python
        package = python.find("torch")
        folders = [f"{folder}/lib" for folder in (python.prefix, package) if folder and package]
        paths = (path for folder in folders for path in glob.glob(f"{glob.escape(folder)}/lib*.so"))
        named = (path for path in paths if re.match(r"lib(torch|c10|shm)", os.path.basename(path)))
        return {os.path.basename(p): elf for p in named if (elf := self._files.get(p))}

    def _may_use_numpy_1(self, distribution: Distribution) -> bool:
        if distribution.name == "torch":  # It does not list NumPy, and its files are huge.
            return (release_of(distribution.version) or (0,)) < _FIRST_TORCH_FOR_NUMPY_2
        asked = [r for name, r, _ in self._requirements.demands(distribution) if name == "numpy"]
        if asked:
            return all(is_possible(releases & _NUMPY_1) for releases in asked)
        return not distribution.conda and any("numpy" in text for text in distribution.requires)

    def _file_for_numpy_1(self, distribution: Distribution) -> str | None:
        elves = filter(None, map(self._files.get, distribution.native_files))
        modules = [elf for elf in elves if b"PyCapsule_GetPointer\0" in elf.strings]
        # Only `import_array` and a few others compare a type with the capsule's.
        modules.sort(key=lambda elf: (b"PyCapsule_Type\0" not in elf.strings, elf.size))
        for elf in modules[:_MOST_READ]:
            with (
                suppress(OSError, ValueError),
                open(elf.path, "rb") as file,
                mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as data,
            ):
                if data.find(_USES_NUMPY) >= 0:
                    return None if data.find(_KNOWS_NUMPY_2) >= 0 else elf.path
        return None
