"""The features that every CPU of a model has. A model that is not listed is held to nothing."""

from __future__ import annotations

import re

from firstfault.observations.cpu import AES, Cpu

_INTEL, _AMD = "GenuineIntel", ("AuthenticAMD", "HygonGenuine")
_NEHALEM = frozenset(["SSE4.1", "SSE4.2", "POPCNT"])
_WITH_AES = _NEHALEM | {AES}
_WITH_AVX = _WITH_AES | {"AVX"}
_WITH_AVX2 = _WITH_AVX | {"AVX2", "FMA"}
_WITH_AVX512 = _WITH_AVX2 | {"AVX-512F"}

# Family 6, by model number.
_INTEL_MODELS = {
    "Nehalem": ((0x1A, 0x1E, 0x1F, 0x2E, 0x25), _NEHALEM),
    "Westmere": ((0x2C, 0x2F), _WITH_AES),
    "Sandy Bridge": ((0x2A, 0x2D), _WITH_AVX),
    "Ivy Bridge": ((0x3A, 0x3E), _WITH_AVX),
    "Haswell": ((0x3C, 0x3F, 0x45, 0x46), _WITH_AVX2),
    "Broadwell": ((0x3D, 0x47, 0x4F, 0x56), _WITH_AVX2),
    "Skylake": ((0x4E, 0x5E), _WITH_AVX2),
    "Kaby, Coffee or Comet Lake": ((0x8E, 0x9E, 0xA5, 0xA6), _WITH_AVX2),
    "Ice, Tiger or Rocket Lake": ((0x7D, 0x7E, 0x8C, 0x8D, 0xA7), _WITH_AVX2),
    "Alder or Raptor Lake": ((0x97, 0x9A, 0xB7, 0xBA, 0xBE, 0xBF), _WITH_AVX2),
    "Meteor, Arrow or Lunar Lake": ((0xAA, 0xAC, 0xB5, 0xBD, 0xC5, 0xC6), _WITH_AVX2),
    "Skylake or Cascade Lake server": ((0x55,), _WITH_AVX512),
    "Ice Lake server": ((0x6A, 0x6C), _WITH_AVX512),
    "Sapphire, Emerald or Granite Rapids": ((0x8F, 0xCF, 0xAD, 0xAE), _WITH_AVX512),
    "Goldmont or Tremont": ((0x5C, 0x5F, 0x7A, 0x86, 0x96, 0x9C), _WITH_AES),
}
_AMD_FAMILIES = {
    0x15: ("Bulldozer", _WITH_AVX),
    0x16: ("Jaguar", _WITH_AVX),
    0x17: ("Zen or Zen 2", _WITH_AVX2),
    0x18: ("Zen", _WITH_AVX2 - {AES}),
    0x19: ("Zen 3 or Zen 4", _WITH_AVX2),
    0x1A: ("Zen 5", _WITH_AVX512),
}
_BUDGET = re.compile("Pentium|Celeron")
_GENERIC = re.compile("QEMU Virtual CPU|Common (32-bit )?KVM")


def design(cpu: Cpu) -> tuple[str | None, frozenset[str]]:
    """Its generation, and what it should report."""
    if cpu.vendor in _AMD and cpu.family in _AMD_FAMILIES:
        return _AMD_FAMILIES[cpu.family]
    for generation, (models, features) in _INTEL_MODELS.items():
        if (cpu.vendor, cpu.family) == (_INTEL, 6) and cpu.model in models:
            return generation, features - _left_out(generation, cpu.brand)
    return None, frozenset()


def is_generic(cpu: Cpu) -> bool:
    """A hypervisor's lowest common CPU, which says nothing of the real one."""
    return bool(_GENERIC.search(cpu.brand))


def _left_out(generation: str, brand: str) -> set[str]:
    """Intel sold cheaper parts of one design with features switched off for good."""
    is_budget = bool(_BUDGET.search(brand))
    left_out = {"AVX", "AVX2", "FMA", "AVX-512F"} if is_budget else set()
    is_early = generation in ("Westmere", "Sandy Bridge", "Ivy Bridge")
    if (is_early and "Xeon" not in brand) or (
        generation == "Haswell" and (is_budget or "i3" in brand)
    ):
        left_out.add(AES)
    return left_out
