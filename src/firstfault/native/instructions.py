"""Name an x86-64 instruction and the extensions that it belongs to. Only the launcher does this."""

from __future__ import annotations

from firstfault.native.cpuid import KNOWN
from firstfault.observations.cpu import AES, Cpu, Instruction

_OF_EVERY_CPU = ("INTEL", "X64", "CMOV", "FPU", "MMX", "MULTIBYTENOP")
_TRAPS = ("ud0", "ud1", "ud2")


def decode(code: bytes, cpu: Cpu | None) -> Instruction | None:
    try:
        import iced_x86
    except ImportError:  # It is installed on x86-64 only.
        return None
    if not code:
        return None
    decoded = iced_x86.Decoder(64, code).decode()
    if decoded.is_invalid:
        return Instruction(text=f"bytes {code[:8].hex(' ')}", is_trap=True)
    names = {n: name for name, n in vars(iced_x86.CpuidFeature).items() if name.isupper()}
    needed = (names.get(number, "") for number in decoded.cpuid_features())
    ours = {_key(name): name for name in KNOWN} | {"AES": AES}
    extensions = tuple(
        ours.get(_key(name), name)
        for name in needed
        if name not in ("", "SSE", "SSE2") and not name.startswith(_OF_EVERY_CPU)
    )
    absent = tuple(name for name in extensions if cpu and name in KNOWN - cpu.features)
    is_known = cpu is not None and (absent or KNOWN.issuperset(extensions))
    text = f"{decoded:s}"
    return Instruction(
        text=text,
        extensions=extensions,
        absent=absent if is_known else None,
        is_trap=text.startswith(_TRAPS),
    )


def _key(name: str) -> str:
    return "".join(filter(str.isalnum, name)).upper()
