"""Ask the CPU itself. /proc/cpuinfo describes the host, even to an emulated process."""

from __future__ import annotations

import mmap
import os
import struct
import sys
from collections.abc import Iterable

from firstfault.native.cpuid_code import CODE, LEAVES, SNAPSHOT_BYTES
from firstfault.observations.cpu import AES, Cpu

_EAX, _EBX, _ECX, _EDX = range(4)
_EXTENDED = 0x80000000
# Each feature as `bit:name`, by leaf and register.
_FEATURES = {
    ((1, 0), _ECX): (
        "0:SSE3 1:PCLMULQDQ 9:SSSE3 12:FMA 13:CMPXCHG16B 19:SSE4.1 20:SSE4.2 22:MOVBE 23:POPCNT "
        f"25:{AES} 28:AVX 29:F16C 30:RDRAND"
    ),
    ((7, 0), _EBX): (
        "3:BMI1 5:AVX2 8:BMI2 16:AVX-512F 17:AVX-512DQ 18:RDSEED 19:ADX 21:AVX-512IFMA "
        "28:AVX-512CD 29:SHA 30:AVX-512BW 31:AVX-512VL"
    ),
    ((7, 0), _ECX): (
        "1:AVX-512VBMI 6:AVX-512VBMI2 8:GFNI 9:VAES 10:VPCLMULQDQ 11:AVX-512VNNI 12:AVX-512BITALG "
        "14:AVX-512VPOPCNTDQ"
    ),
    ((7, 0), _EDX): "22:AMX-BF16 23:AVX-512FP16 24:AMX-TILE 25:AMX-INT8",
    ((7, 1), _EAX): "4:AVX-VNNI 5:AVX-512BF16",
    ((_EXTENDED + 1, 0), _ECX): "5:LZCNT 6:SSE4a 11:XOP 16:FMA4",
}
_BITS = {
    register: {int(bit): name for bit, name in (entry.split(":") for entry in entries.split())}
    for register, entries in _FEATURES.items()
}
KNOWN = frozenset(name for names in _BITS.values() for name in names.values())
# The registers that the kernel must save for a feature, as bits of XCR0; first match counts.
_STATE = (("AMX", 0x60000), ("AVX-512", 0xE6), (("AVX", "FMA", "F16C", "V", "XOP"), 0x6))
_HYPERVISOR_BIT = 31
_AT_HWCAP, _AT_HWCAP2 = 16, 26
_ARM_BITS = {
    _AT_HWCAP: {1: "NEON", 3: "AES", 8: "LSE", 10: "FP16", 20: "DOTPROD", 22: "SVE"},
    _AT_HWCAP2: {1: "SVE2", 13: "I8MM", 14: "BF16", 23: "SME"},
}


def this_cpu() -> Cpu | None:
    if sys.platform != "linux" or sys.maxsize < 2**32:
        return None
    try:
        machine = os.uname().machine
        if machine == "aarch64":
            return _arm()
        return decode(_snapshot()) if machine == "x86_64" else None
    except (ImportError, OSError, AttributeError):  # No ctypes, or no executable memory.
        return None


def decode(snapshot: bytes) -> Cpu | None:
    """From what `cpuid_code.CODE` wrote."""
    if len(snapshot) < SNAPSHOT_BYTES:
        return None
    rows = dict(zip(LEAVES, struct.iter_unpack("4I", snapshot[: 16 * len(LEAVES)]), strict=True))
    (saved_state,) = struct.unpack_from("I", snapshot, 16 * len(LEAVES))

    def leaf(number: int, subleaf: int = 0) -> tuple[int, ...]:
        """A CPU answers a leaf that it does not have with the data of another."""
        is_there = number <= rows[number & _EXTENDED, 0][_EAX]
        return rows[number, subleaf] if is_there and subleaf <= rows[number, 0][_EAX] else (0,) * 4

    present = {
        name
        for (key, register), names in _BITS.items()
        for bit, name in names.items()
        if leaf(*key)[register] >> bit & 1
    }
    not_enabled = {name for name in present if _state_of(name) & ~saved_state}
    signature = leaf(1)[_EAX]
    family, model = signature >> 8 & 0xF, signature >> 4 & 0xF
    return Cpu(
        vendor=_text(leaf(0)[register] for register in (_EBX, _EDX, _ECX)),
        brand=_text(word for number in (2, 3, 4) for word in leaf(_EXTENDED + number)),
        family=family + (signature >> 20 & 0xFF if family == 15 else 0),
        model=model + (signature >> 12 & 0xF0 if family in (6, 15) else 0),
        features=frozenset(present - not_enabled),
        not_enabled=frozenset(not_enabled),
        is_virtual=bool(leaf(1)[_ECX] >> _HYPERVISOR_BIT),
    )


def _state_of(feature: str) -> int:
    return next((bits for prefix, bits in _STATE if feature.startswith(prefix)), 0)


def _text(words: Iterable[int]) -> str:
    raw = b"".join(struct.pack("I", word) for word in words)
    return " ".join(raw.partition(b"\0")[0].decode("ascii", "replace").split())


def _snapshot() -> bytes:
    import ctypes

    with mmap.mmap(-1, mmap.PAGESIZE, flags=mmap.MAP_PRIVATE) as page:
        page.write(CODE)
        address = ctypes.addressof(ctypes.c_char.from_buffer(page))
        protection = mmap.PROT_READ | mmap.PROT_EXEC
        if ctypes.CDLL(None).mprotect(ctypes.c_void_p(address), mmap.PAGESIZE, protection):
            raise OSError("memory cannot be made executable")
        snapshot = ctypes.create_string_buffer(SNAPSHOT_BYTES)
        ctypes.CFUNCTYPE(None, ctypes.c_char_p)(address)(snapshot)
    return snapshot.raw


def _arm() -> Cpu:
    """There the kernel reads the feature registers, and hands every process the result."""
    import ctypes

    getauxval = ctypes.CDLL(None).getauxval
    getauxval.restype, getauxval.argtypes = ctypes.c_ulong, [ctypes.c_ulong]
    features = {
        name
        for kind, names in _ARM_BITS.items()
        for bit, name in names.items()
        if getauxval(kind) >> bit & 1
    }
    return Cpu(is_x86=False, brand="AArch64", features=frozenset(features))
