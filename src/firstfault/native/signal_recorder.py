"""Signal handlers that record a fatal signal without running any Python (Linux on x86-64).

A Python handler would need the interpreter lock and a sound heap, and a crash promises neither.
Each handler here is the same few instructions, which walk a table of C library calls.
"""

from __future__ import annotations

import mmap
import os
import struct
import sys
from _signal import SIGABRT, SIGFPE, SIGILL, SIGSEGV  # type: ignore[import-not-found,unused-ignore]
from typing import Any

from firstfault.native import cpuid_code

SIGNALS = (SIGILL, SIGABRT, 7, SIGFPE, SIGSEGV)  # 7 is SIGBUS, which Windows does not name.

# The details file holds a siginfo_t, the start of a ucontext_t, and then /proc/self/maps.
# After SIGILL there follow a zero byte, what CPUID said, and the bytes of the instruction.
SIGINFO_BYTES, CONTEXT_BYTES = 128, 256
FRAMES_SUFFIX = "-frames"
_FAULT_ADDRESS_AT, _LONGEST_INSTRUCTION = 16, 15
_MOST_FRAMES = 64
_PAGE = 4096
_MOST_MAP_PAGES = 256
_PATH_BYTES = 4096
_SA_SIGINFO, _SA_ONSTACK = 0x4, 0x08000000
_SIGACTION = struct.Struct("Q128xi12x")
_STACK = struct.Struct("Qi4xQ")
_STACK_BYTES = 2**20  # A frame for each of the 64 signals, of up to 12 KiB with AMX.

# A table starts with two cells for the handler's siginfo and ucontext arguments. Each row after
# them points to five cells: the function, three arguments and the result. A row with no result is
# the last. It is jumped to, not called, so that `backtrace` finds no frame of ours in its way.
_PROLOGUE = bytes.fromhex(
    "53 55 4889e5 4883e4f0"  # push rbx; push rbp; mov rbp, rsp; and rsp, -16
    "48bb"  # movabs rbx, <table>
)
_WALK = bytes.fromhex(
    "488933 48895308 4883c310"  # mov [rbx], rsi; mov [rbx+8], rdx; add rbx, 16
    "488b03 488b00"  # row: rax = **rbx
    "488b7b08 488b3f"  # rdi = **(rbx+8)
    "488b7310 488b36"  # rsi = **(rbx+16)
    "488b5318 488b12"  # rdx = **(rbx+24)
    "48837b2000 740f"  # cmp qword [rbx+32], 0; je last
    "ffd0 488b4b20 488901"  # call rax; **(rbx+32) = rax
    "4883c328 ebcf"  # add rbx, 40; jmp row
    "4889ec 5d 5b ffe0"  # last: mov rsp, rbp; pop rbp; pop rbx; jmp rax
)
_HANDLER_BYTES = 128


class SignalRecorder:
    @classmethod
    def create(cls) -> SignalRecorder | None:
        if sys.platform != "linux" or os.uname().machine != "x86_64" or sys.maxsize < 2**32:
            return None
        try:
            return cls()
        except (ImportError, OSError, AttributeError):  # No ctypes, or no executable memory.
            return None

    def __init__(self) -> None:
        import ctypes

        self._ctypes = ctypes
        self._libc = ctypes.CDLL(None)
        self._code = mmap.mmap(-1, _PAGE, flags=mmap.MAP_PRIVATE)
        self._code_address = ctypes.addressof(ctypes.c_char.from_buffer(self._code))
        self._kept: list[Any] = []
        self._cells: dict[int, int] = {}
        self._details_path = self._memory(_PATH_BYTES)
        self._frames_path = self._memory(_PATH_BYTES)
        self._page = self._cell(self._memory(_PAGE))
        self._frames = self._cell(self._memory(8 * _MOST_FRAMES))
        self._backtrace = self._memory(struct.pack("Q", self._address_of("getpid")))
        # A handler that was there first, such as a sanitizer's, may recover; leave it alone.
        self._signals = [number for number in SIGNALS if self._is_default(number)]
        self._before_details = {n: self._memory(_SIGACTION.size) for n in self._signals}
        self._before_backtrace = {n: self._memory(_SIGACTION.size) for n in self._signals}
        self._stack = self._memory(_STACK.pack(self._memory(_STACK_BYTES), 0, _STACK_BYTES))
        self._details = {n: self._details_handler(n) for n in self._signals}
        self._backtraces = {n: self._backtrace_handler(n) for n in self._signals}
        code, protection = ctypes.c_void_p(self._code_address), mmap.PROT_READ | mmap.PROT_EXEC
        if self._libc.mprotect(code, _PAGE, protection):
            raise OSError("memory cannot be made executable")
        # The handlers can run after the interpreter has freed its objects.
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(self))

    def write_to(self, path: str) -> None:
        for buffer, name in ((self._details_path, path), (self._frames_path, path + FRAMES_SUFFIX)):
            raw = os.fsencode(name)[: _PATH_BYTES - 1] + b"\0"
            self._ctypes.memmove(buffer, raw, len(raw))

    def install_details(self) -> None:
        self._install(self._details, self._before_details)
        # Python runs the program's handlers on faulthandler's stack, which 8 at once overflow.
        self._libc.sigaltstack(self._ctypes.c_void_p(self._stack), None)

    def install_backtrace(self) -> None:
        self._install(self._backtraces, self._before_backtrace)

    def remove_details(self) -> None:
        self._install(self._before_details, {})

    def remove_backtrace(self) -> None:
        self._install(self._before_backtrace, {})

    def allow_backtraces(self) -> None:
        """Call once the framework has loaded its own libgcc.

        The first `backtrace` loads libgcc. In a handler that could deadlock, and at start-up it
        could put the system's copy in the place of a newer one that the framework ships.
        """
        if hasattr(self._libc, "backtrace"):
            self._libc.backtrace((self._ctypes.c_void_p * 1)(), 1)
            self._ctypes.memmove(self._backtrace, self._function("backtrace"), 8)

    def _details_handler(self, number: int) -> int:
        output, maps, count = self._memory(8), self._memory(8), self._memory(8)
        maps_path = self._cell(self._memory(b"/proc/self/maps\0"))
        copy_page = self._call("read", maps, self._page, self._cell(_PAGE), into=count)
        copy_page += self._call("write", output, self._page, count)
        table = self._memory(16 + 40 * (2 * _MOST_MAP_PAGES + 12))
        siginfo, context = table, table + 8
        return self._handler(
            table,
            self._open(self._details_path, output)
            + self._call("write", output, siginfo, self._cell(SIGINFO_BYTES))
            + self._call("write", output, context, self._cell(CONTEXT_BYTES))
            + self._call("open", maps_path, self._cell(os.O_RDONLY), into=maps)
            + copy_page * _MOST_MAP_PAGES
            + (self._instruction(output, siginfo) if number == SIGILL else b"")
            + self._pass_on(number, self._before_details[number]),
        )

    def _instruction(self, output: int, siginfo: int) -> bytes:
        """Only this process can ask its CPU: under an emulator, the launcher has another."""
        snapshot = self._cell(self._code_address + self._code.tell())
        self._code.write(cpuid_code.CODE)
        size = 1 + cpuid_code.SNAPSHOT_BYTES
        answer, info = self._memory(size), self._memory(SIGINFO_BYTES)
        address = info + _FAULT_ADDRESS_AT
        return (
            struct.pack("5Q", snapshot, *[self._cell(answer + 1)] * 3, self._memory(8))
            + self._call("write", output, self._cell(answer), self._cell(size))
            + self._call("memcpy", self._cell(info), siginfo, self._cell(SIGINFO_BYTES))
            + self._call("write", output, address, self._cell(_LONGEST_INSTRUCTION))
        )

    def _backtrace_handler(self, number: int) -> int:
        """Two handlers: nothing can follow `backtrace` in one, so the second saves its result."""
        output = self._memory(8)
        save = self._handler(
            self._memory(16 + 40 * 8),
            self._open(self._frames_path, output)
            + self._call("write", output, self._frames, self._cell(8 * _MOST_FRAMES))
            + self._pass_on(number, self._before_backtrace[number]),
        )
        most = self._cell(_MOST_FRAMES)
        unwind = struct.pack("5Q", self._backtrace, self._frames, most, most, 0)
        return self._handler(self._memory(16 + 40 * 8), self._pass_on(number, save) + unwind)

    def _pass_on(self, number: int, action: int) -> bytes:
        """The signal is blocked while we run, so `action` gets it when we return."""
        signal = self._cell(number)
        return self._call("sigaction", signal, self._cell(action)) + self._call("raise", signal)

    def _open(self, path: int, into: int) -> bytes:
        flags = self._cell(os.O_WRONLY | os.O_CREAT | os.O_TRUNC)
        return self._call("open", self._cell(path), flags, self._cell(0o600), into=into)

    def _handler(self, table: int, rows: bytes) -> int:
        """The address of a `struct sigaction` whose handler walks `rows`."""
        rows += struct.pack("5Q", self._function("getpid"), *[self._cell(0)] * 3, 0)
        self._ctypes.memmove(table + 16, rows, len(rows))
        entry = self._code_address + self._code.tell()
        self._code.write((_PROLOGUE + struct.pack("Q", table) + _WALK).ljust(_HANDLER_BYTES))
        return self._memory(_SIGACTION.pack(entry, _SA_SIGINFO | _SA_ONSTACK))

    def _call(self, function: str, *arguments: int, into: int | None = None) -> bytes:
        padding = [self._cell(0)] * (3 - len(arguments))
        result = into or self._memory(8)
        return struct.pack("5Q", self._function(function), *arguments, *padding, result)

    def _function(self, name: str) -> int:
        return self._cell(self._address_of(name))

    def _address_of(self, name: str) -> int:
        return self._ctypes.cast(getattr(self._libc, name), self._ctypes.c_void_p).value or 0

    def _cell(self, value: int) -> int:
        """The address of a constant."""
        if value not in self._cells:
            self._cells[value] = self._memory(struct.pack("Q", value))
        return self._cells[value]

    def _memory(self, content: bytes | int) -> int:
        buffer = self._ctypes.create_string_buffer(content)
        self._kept.append(buffer)
        return self._ctypes.addressof(buffer)

    def _is_default(self, number: int) -> bool:
        current = self._ctypes.create_string_buffer(_SIGACTION.size)
        self._libc.sigaction(number, None, current)
        return bool(_SIGACTION.unpack(current.raw)[0] == 0)

    def _install(self, actions: dict[int, int], previous: dict[int, int]) -> None:
        pointer = self._ctypes.c_void_p
        for number, action in actions.items():
            self._libc.sigaction(number, pointer(action), pointer(previous.get(number)))
