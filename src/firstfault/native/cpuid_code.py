"""x86-64 code for `void snapshot(char *out)`: CPUID's leaves, and then XCR0."""

import struct

LEAVES = ((0, 0), (1, 0), (7, 0), (7, 1), *((0x80000000 + number, 0) for number in range(5)))
SNAPSHOT_BYTES = 16 * len(LEAVES) + 4

_STORE = bytes.fromhex(
    "0fa2"  # cpuid
    "8907 895f04 894f08 89570c"  # [rdi] = eax, ebx, ecx, edx
    "4883c710"  # add rdi, 16
)
_SAVED_STATE = bytes.fromhex(
    "b801000000 0fa2 31c0"  # cpuid leaf 1; eax = 0
    "0fbae11b 7305"  # bt ecx, 27; jnc store: without OSXSAVE, xgetbv is illegal
    "31c9 0f01d0"  # ecx = 0; xgetbv
    "8907"  # store: [rdi] = eax
)
CODE = (
    b"\x53"  # push rbx
    + b"".join(struct.pack("<BIBI", 0xB8, eax, 0xB9, ecx) + _STORE for eax, ecx in LEAVES)
    + _SAVED_STATE
    + b"\x5b\xc3"  # pop rbx; ret
)
