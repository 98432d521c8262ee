"""Read what the dynamic loader reads from an ELF file, without loading it.

Written with `struct`: PyTorch alone has a hundred thousand dynamic symbols, and a parser that makes
an object of each takes many times as long as the whole examination.
"""

from __future__ import annotations

import os
import re
import stat
import struct
from collections.abc import Iterator
from contextlib import suppress
from functools import cached_property
from typing import NamedTuple

from firstfault.doctor.exports import VERSION_MASK, GnuHash, SymbolTable

MAGIC = b"\x7fELF"
X86_64, AARCH64 = "x86-64", "AArch64"
LIBRARY_NAME = re.compile(r"\.so(\.\d[\w+-]*)*$")
EXTENSION_NAME = re.compile(r"\.(cpython-(\d+)[^.]*|abi3)\.so$")
_MACHINES = {3: "32-bit x86", 8: "MIPS", 20: "PowerPC", 21: "PowerPC 64", 22: "s390", 40: "Arm"}
_MACHINES |= {43: "SPARC", 62: X86_64, 183: AARCH64, 243: "RISC-V", 258: "LoongArch"}
_OTHER_FORMATS = dict.fromkeys([b"\xcf\xfa", b"\xce\xfa", b"\xca\xfe"], "macOS")
_OTHER_FORMATS |= {b"MZ": "Windows", b"\x01\xdf": "AIX", b"\x01\xf7": "AIX"}
_EXECUTABLE, _SHARED = 2, 3
_LINUX_ABIS = (0, 3)
_LOAD, _DYNAMIC, _INTERPRETER, _NOTE, _STACK = 1, 2, 3, 4, 0x6474E551
_NEEDED, _HASH, _STRTAB, _SYMTAB, _RELA, _RELASZ, _STRSZ = 1, 4, 5, 6, 7, 8, 10
_SONAME, _RPATH, _RUNPATH, _GNU_HASH = 14, 15, 29, 0x6FFFFEF5
_VERSYM, _FLAGS_1, _VERDEF, _VERNEED = 0x6FFFFFF0, 0x6FFFFFFB, 0x6FFFFFFC, 0x6FFFFFFE
_NO_DEFAULT_FOLDERS, _PIE = 0x800, 0x8000000
_BUILD_ID, _PROPERTIES, _ISA_NEEDED = 3, 5, 0xC0008002
_DYNSYM_SECTION, _SYMBOL_BYTES, _WEAK_VERSION = 11, 24, 2
_COPY_RELOCATION = {X86_64: 5, AARCH64: 1024}
_MOST_VERSIONS = 4096
_LARGEST_TABLE = 512 * 2**20

Symbol = tuple[bytes, str | None]  # A name and its version.


class BadElf(Exception):
    """The message completes the sentence "The file ..."."""


class NotElf(BadElf):
    @property
    def is_damage(self) -> bool:
        """A linker script, or another system's library, can have such a name and be sound."""
        return not str(self).startswith(("is text", "is built for", "is not a regular"))


class _Segment(NamedTuple):
    kind: int
    flags: int
    offset: int
    address: int
    physical: int
    file_size: int
    memory_size: int
    alignment: int


class Elf:
    """Of a file for another machine than x86-64 or AArch64, only the header is read."""

    def __init__(self, path: str) -> None:
        self.path = path
        self.interpreter: str | None = None
        self.soname: str | None = None
        self.needed: list[str] = []
        self.rpath: str | None = None
        self.runpath: str | None = None
        self.versions_needed: dict[int, tuple[str, str, bool]] = {}  # Library, version, is weak.
        self.versions_defined: dict[int, str] = {}
        self.executable_stack = False
        self.build_id: str | None = None
        self.isa_level = 0  # 3 for x86-64-v3.
        self.strings = b"\0"
        self._segments: list[_Segment] = []
        self._tags: dict[int, int] = {}
        try:
            status = os.stat(path)
            if not stat.S_ISREG(status.st_mode):
                raise NotElf("is not a regular file")
            self.size = status.st_size
            with open(path, "rb", buffering=0) as file:
                self._descriptor = file.fileno()
                self._parse()
        except OSError as error:
            raise BadElf(f"cannot be read: {error.strerror}") from None
        except struct.error:
            raise BadElf("has a malformed table") from None

    @property
    def is_program(self) -> bool:
        if self._type == _EXECUTABLE or self._tags.get(_FLAGS_1, 0) & _PIE:
            return True
        return bool(self.interpreter) and not (self.soname or LIBRARY_NAME.search(self.path))

    @property
    def is_loadable(self) -> bool:
        """Not an object file, a core dump or separate debug information."""
        is_linked = self._type in (_EXECUTABLE, _SHARED)
        return is_linked and (bool(self._tags) or self.is_program or not self._segments)

    @property
    def skips_default_folders(self) -> bool:
        return bool(self._tags.get(_FLAGS_1, 0) & _NO_DEFAULT_FOLDERS)

    @cached_property
    def imports(self) -> list[Symbol]:
        """The symbols that another file must define."""
        table = self._symbols
        places = [*table.undefined(), *(n for n in self._copied_symbols() if n < len(table))]
        names = {index: version for index, (_, version, _) in self.versions_needed.items()}
        return [(table.name(place), names.get(table.version(place))) for place in places]

    def lacks(self, symbols: list[Symbol]) -> list[Symbol]:
        """Those that this file does not define. A definition with no version serves any."""
        if not symbols:
            return symbols
        versions_of, names = self._symbols.finder(len(symbols)), self.versions_defined
        return [
            (name, version)
            for name, version in symbols
            if not (found := versions_of(name))
            or (version and all(index > 1 and names.get(index) != version for index in found))
        ]

    def defines(self, name: bytes) -> bool:
        return bool(self._tags and self._symbols.versions_of(name))

    @property
    def exported_names(self) -> Iterator[bytes]:
        return self._symbols.defined_names()

    @cached_property
    def _symbols(self) -> SymbolTable:
        count = self._symbol_count if _SYMTAB in self._tags else 0
        table = self._read_later(_SYMTAB, count * _SYMBOL_BYTES)
        index = None
        with suppress(BadElf, struct.error):  # The names can do without it.
            buckets, first, bloom = struct.unpack("<III", self._read_later(_GNU_HASH, 12))
            if buckets and first < count:
                start = 4 + 2 * bloom
                size = 4 * (start + buckets + count - first)
                words = memoryview(self._read_later(_GNU_HASH, size)).cast("I")[start:]
                index = GnuHash(first, words[:buckets], words[buckets:])
        return SymbolTable(self.strings, table, self._read_later(_VERSYM, count * 2), index)

    def _copied_symbols(self) -> list[int]:
        """A program appears to define each variable that it takes from a library."""
        if not self.is_program:
            return []
        words = memoryview(self._read_later(_RELA, self._tags.get(_RELASZ, 0) // 24 * 24)).cast("I")
        copy = _COPY_RELOCATION.get(self.machine)
        return [words[6 * n + 3] for n, kind in enumerate(words[2::6]) if kind == copy]

    def _read_later(self, tag: int, size: int) -> bytes:
        if tag not in self._tags or not size:
            return b""
        try:
            with open(self.path, "rb", buffering=0) as file:
                self._descriptor = file.fileno()
                return self._at(self._tags[tag], size)
        except OSError as error:
            raise BadElf(f"cannot be read: {error.strerror}") from None

    def _parse(self) -> None:
        header = os.pread(self._descriptor, 64, 0)
        if not header.startswith(MAGIC):
            raise NotElf(_not_elf(header))
        if len(header) < 64:
            raise BadElf(f"is cut short after {len(header)} bytes")
        bits, order, _, abi = header[4:8]
        if bits not in (1, 2) or order not in (1, 2):
            raise BadElf("has a malformed ELF header")
        self._type, machine = struct.unpack_from("<HH" if order == 1 else ">HH", header, 16)
        self.machine = _MACHINES.get(machine, f"machine {machine}")
        self.is_for_linux = abi in _LINUX_ABIS
        if self.machine in _COPY_RELOCATION and (bits, order) != (2, 1):
            self.machine = f"{'32-bit' if bits == 1 else 'big-endian'} {self.machine}"
        if self.machine not in _COPY_RELOCATION or self._type not in (_EXECUTABLE, _SHARED):
            return
        segments_at, sections_at, size, count, sections = struct.unpack_from(
            "<QQ6xHH2xH", header, 32
        )
        if size != 56 or not count:
            raise BadElf("has malformed program headers")
        table = self._read(segments_at, size * count)
        self._segments = [_Segment(*row) for row in struct.iter_unpack("<IIQQQQQQ", table)]
        self._parse_segments()
        if self._tags:
            self._parse_versions()
            self._symbol_count = self._count_symbols(sections_at, sections)
            self._check_tables()

    def _parse_segments(self) -> None:
        end = max((s.offset + s.file_size for s in self._segments if s.kind == _LOAD), default=0)
        if end > self.size:
            raise BadElf(f"is cut short: it has {self.size:,} bytes of at least {end:,}")
        self.executable_stack = self.machine == X86_64  # The default, where no segment says.
        for segment in self._segments:
            if segment.kind == _STACK:
                self.executable_stack = bool(segment.flags & 1)
            elif segment.kind == _INTERPRETER:
                raw = self._read(segment.offset, segment.file_size)
                self.interpreter = os.fsdecode(raw.partition(b"\0")[0])
            elif segment.kind == _NOTE and segment.offset + segment.file_size <= self.size:
                self._parse_notes(self._read(segment.offset, segment.file_size))
            elif segment.kind == _DYNAMIC and segment.file_size:
                self._parse_dynamic(self._at(segment.address, segment.file_size // 16 * 16))

    def _parse_dynamic(self, table: bytes) -> None:
        needed = []
        for tag, value in struct.iter_unpack("<qQ", table):
            if not tag:
                break
            self._tags[tag] = value
            if tag == _NEEDED:
                needed.append(value)
        if _STRTAB not in self._tags:
            raise BadElf("has a dynamic section without names")
        self.strings = self._at(self._tags[_STRTAB], self._tags.get(_STRSZ, 0)) + b"\0"
        self.needed = [self._text(offset) for offset in needed]
        self.soname, self.rpath, self.runpath = (
            self._text(self._tags[tag]) if tag in self._tags else None
            for tag in (_SONAME, _RPATH, _RUNPATH)
        )

    def _parse_notes(self, notes: bytes) -> None:
        at = 0
        while at + 16 <= len(notes):
            name_size, size, kind = struct.unpack_from("<III", notes, at)
            start = at + 12 + (name_size + 3) // 4 * 4
            body = notes[start : start + size] if notes[at + 12 : at + 16] == b"GNU\0" else b""
            if kind == _BUILD_ID and body:
                self.build_id = body.hex()
            elif kind == _PROPERTIES and self.machine == X86_64:
                marker = struct.pack("<II", _ISA_NEEDED, 4)
                levels = body.partition(marker)[2][:1]
                self.isa_level = (levels[0] & 0xF).bit_length() if levels else 0
            at = start + (size + 3) // 4 * 4

    def _parse_versions(self) -> None:
        for at, (_, file, first, _) in self._chain(self._tags.get(_VERNEED), "<IIII"):
            for _, (flags, index, name, _) in self._chain(at + first, "<4xHHII"):
                need = (self._text(file), self._text(name), bool(flags & _WEAK_VERSION))
                self.versions_needed[index & VERSION_MASK] = need
        for at, (index, first, _) in self._chain(self._tags.get(_VERDEF), "<4xH6xII"):
            (name,) = struct.unpack("<I", self._at(at + first, 4))
            self.versions_defined[index & VERSION_MASK] = self._text(name)

    def _chain(self, at: int | None, layout: str) -> Iterator[tuple[int, tuple[int, ...]]]:
        """Records whose last field is the distance to the next."""
        for _ in range(_MOST_VERSIONS):
            if at is None:
                return
            record = struct.unpack(layout, self._at(at, struct.calcsize(layout)))
            yield at, record
            at = at + record[-1] if record[-1] else None
        raise BadElf("has a version table without end")

    def _count_symbols(self, sections_at: int, sections: int) -> int:
        """The loader needs no count, so the file need not give one."""
        if sections and sections_at + 64 * sections <= self.size:
            table = self._read(sections_at, 64 * sections)
            for kind, address, size in struct.iter_unpack("<4xI8xQ8xQ24x", table):
                if kind == _DYNSYM_SECTION and address == self._tags.get(_SYMTAB):
                    return int(size // _SYMBOL_BYTES)
        if _HASH in self._tags:
            return int(struct.unpack("<4xI", self._at(self._tags[_HASH], 8))[0])
        if _GNU_HASH not in self._tags:
            return 0
        buckets, first, bloom = struct.unpack("<III", self._at(self._tags[_GNU_HASH], 12))
        at = self._tags[_GNU_HASH] + 16 + 8 * bloom
        last = max(memoryview(self._at(at, 4 * buckets)).cast("I"), default=0)
        if last < first:
            return int(first)
        while not self._at(at + 4 * (buckets + last - first), 1)[0] & 1:
            last += 1
        return last + 1

    def _check_tables(self) -> None:
        """Now, so that reading them later fails only if the file has changed."""
        sizes = {_SYMTAB: self._symbol_count * _SYMBOL_BYTES, _VERSYM: self._symbol_count * 2}
        for tag, size in {**sizes, _RELA: self._tags.get(_RELASZ, 0)}.items():
            if tag in self._tags and size:
                self._check_span(self._offset(self._tags[tag]), size)

    def _text(self, offset: int) -> str:
        if offset >= len(self.strings):
            raise BadElf("has a name outside its string table")
        return os.fsdecode(self.strings[offset : self.strings.find(0, offset)])

    def _offset(self, address: int) -> int:
        for segment in self._segments:
            if segment.kind == _LOAD and 0 <= address - segment.address < segment.file_size:
                return segment.offset + address - segment.address
        raise BadElf("has a table outside its segments")

    def _at(self, address: int, size: int) -> bytes:
        return self._read(self._offset(address), size)

    def _check_span(self, offset: int, size: int) -> None:
        if offset + size > self.size or size > _LARGEST_TABLE:
            raise BadElf(f"is cut short: a table lies beyond its {self.size:,} bytes")

    def _read(self, offset: int, size: int) -> bytes:
        self._check_span(offset, size)
        data = os.pread(self._descriptor, size, offset)
        if len(data) < size:
            raise BadElf("changed while it was being read")
        return data


def _not_elf(start: bytes) -> str:
    if not start:
        return "is empty"
    if start.startswith(b"version https://git-lfs"):
        return "is a Git LFS pointer, not the library itself"
    if start[:2] in _OTHER_FORMATS:
        return f"is built for {_OTHER_FORMATS[start[:2]]}"
    is_text = all(32 <= byte < 127 or byte in b"\t\r\n" for byte in start)
    return "is text, not an ELF file" if is_text else "is not an ELF file"


class ElfFiles:
    """Reads each file once, by whatever path it is reached."""

    def __init__(self) -> None:
        self._by_path: dict[str, Elf | BadElf | None] = {}
        self._by_identity: dict[tuple[int, int], Elf | BadElf] = {}

    def read(self, path: str) -> Elf | BadElf | None:
        """None if nothing is there."""
        if path not in self._by_path:
            self._by_path[path] = self._read(path)
        return self._by_path[path]

    def get(self, path: str) -> Elf | None:
        found = self.read(path)
        return found if isinstance(found, Elf) else None

    def _read(self, path: str) -> Elf | BadElf | None:
        try:
            status = os.stat(path)
        except (OSError, ValueError):
            return None
        identity = (status.st_dev, status.st_ino)
        if identity not in self._by_identity:
            try:
                self._by_identity[identity] = Elf(path)
            except BadElf as problem:
                self._by_identity[identity] = problem
        return self._by_identity[identity]
