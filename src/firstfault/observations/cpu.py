"""A CPU as a process sees it, and what happened when libraries ran on it."""

from __future__ import annotations

from dataclasses import dataclass

AES = "AES-NI"
ARS5_NOT_SUPPORTED = -1140  # MKL's status on a CPU without it.
# What each level of x86-64 adds, from v2 on.
LEVELS = (
    ("SSE3", "SSSE3", "SSE4.1", "SSE4.2", "POPCNT", "CMPXCHG16B"),
    ("AVX", "AVX2", "BMI1", "BMI2", "F16C", "FMA", "LZCNT", "MOVBE"),
    ("AVX-512F", "AVX-512BW", "AVX-512CD", "AVX-512DQ", "AVX-512VL"),
)


@dataclass(frozen=True, kw_only=True)
class Cpu:
    is_x86: bool = True
    vendor: str = ""
    brand: str = ""
    family: int = 0
    model: int = 0
    features: frozenset[str] = frozenset()  # Those that a program can use.
    not_enabled: frozenset[str] = frozenset()  # Present, but the kernel keeps no state for them.
    is_virtual: bool = False

    @property
    def isa_level(self) -> int:
        """3 for x86-64-v3; 0 for another architecture."""
        met = [self.features.issuperset(level) for level in LEVELS]
        return [*met, False].index(False) + 1 if self.is_x86 else 0


@dataclass(frozen=True, kw_only=True)
class Instruction:
    text: str
    extensions: tuple[str, ...] = ()
    absent: tuple[str, ...] | None = None  # Of those; None if the CPU's answer is not known.
    is_trap: bool = False  # It is defined to be illegal.


@dataclass(frozen=True, kw_only=True)
class Probe:
    """One library's attempt at a sum whose answer is known."""

    name: str  # Such as `torch` or `MKL ARS5`.
    state: str  # "passed", "wrong", "refused", "raised", "died" or "timed out"
    detail: str = ""
    status: int | None = None  # The library's own code, if it refused.
    library: str | None = None  # The file that was called, or in which it died.
    signal: str | None = None
    instruction: Instruction | None = None


@dataclass(frozen=True, kw_only=True)
class Ars5Failure:
    """MKL's ARS5 generator on a CPU without AES-NI."""

    cpu: Cpu
    library: str | None = None
    reported: bool = False  # A program or a log gave MKL's code for it.
    probe: Probe | None = None
    alternative: Probe | None = None  # Another generator, which worked.
