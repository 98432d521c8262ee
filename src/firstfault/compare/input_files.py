"""The files that --input takes: arrays, text and sound."""

from __future__ import annotations

import re
import wave
import zipfile
from contextlib import suppress
from pathlib import Path

import numpy as np

from firstfault import files
from firstfault.compare.job import one_line, require
from firstfault.compare.metrics import Array
from firstfault.errors import UsageError
from firstfault.storage.tensor_file import PAIRS, Stored, read_tensors

SOUNDS = (".wav", ".flac", ".ogg", ".mp3")
_LARGEST_BYTES = 4 * files.GIB  # Once unpacked.
_LARGEST_TEXT_BYTES = 16 * files.MIB
_E5M2_NANS = dict.fromkeys([125, 126, 127, 253, 254, 255], np.nan)
# NumPy lacks these. For each: the bits of exponent and fraction, the bias, and the special codes.
_SMALL_FLOATS: dict[str, tuple[int, int, int, dict[int, float]]] = {
    "float8_e4m3fn": (4, 3, 7, {127: np.nan, 255: np.nan}),
    "float8_e4m3fnuz": (4, 3, 8, {128: np.nan}),
    "float8_e5m2": (5, 2, 15, {124: np.inf, 252: -np.inf, **_E5M2_NANS}),
    "float8_e5m2fnuz": (5, 2, 16, {128: np.nan}),
    "float8_e8m0fnu": (8, 0, 127, {255: np.nan}),
    PAIRS: (2, 1, 1, {}),
}


def is_unnamed(name: str) -> bool:
    """As `numpy.savez` names the arrays that it gets without a keyword."""
    return re.fullmatch(r"arr_\d+", name) is not None


def check_size(file: Path) -> None:
    """Before it is read. `.npz` and `.pt` are ZIP archives."""
    with suppress(OSError, zipfile.BadZipFile):  # Its reader names such a fault.
        files.check_size(file, file.stat().st_size, "an input", _LARGEST_BYTES)
        with zipfile.ZipFile(file) as archive:
            unpacked = sum(member.file_size for member in archive.infolist())
        files.check_size(file, unpacked, "an input", _LARGEST_BYTES)


def read_arrays(file: Path) -> dict[str, Array]:
    suffix = file.suffix.lower()
    if suffix not in (".npy", ".npz", ".safetensors"):
        raise UsageError(f"{file} is no input for this model; give .npy, .npz or .safetensors")
    check_size(file)
    try:
        if suffix == ".safetensors":
            arrays = {name: array_of(t) for name, t in read_tensors(file.read_bytes()).items()}
        elif isinstance(loaded := np.load(file, allow_pickle=False), np.ndarray):
            arrays = {"arr_0": loaded}
        else:
            with loaded:
                arrays = dict(loaded)
    except Exception as error:  # NumPy, zipfile and zlib each have their own.
        raise UsageError(f"cannot read arrays from {file}: {one_line(error)}") from None
    if not arrays or any(array.dtype.kind not in "biufc" for array in arrays.values()):
        raise UsageError(f"{file} must hold arrays of numbers, and at least one")
    return {name: a.astype(a.dtype.newbyteorder("="), order="C") for name, a in arrays.items()}


def array_of(stored: Stored) -> Array:
    if stored.dtype == "bfloat16":
        wide = np.frombuffer(stored.data, np.uint16).astype(np.uint32) << 16
        return wide.view(np.float32).reshape(stored.shape)
    if stored.dtype in _SMALL_FLOATS:
        codes = np.frombuffer(stored.data, np.uint8).reshape(stored.shape)
        if stored.dtype == PAIRS:
            shape = (*codes.shape[:-1], 2 * codes.shape[-1])
            codes = np.stack([codes & 15, codes >> 4], axis=-1).reshape(shape)
        return np.asarray(_numbers_of(*_SMALL_FLOATS[stored.dtype])[codes])
    return np.frombuffer(stored.data, stored.dtype).reshape(stored.shape)


def _numbers_of(exponent_bits: int, fraction_bits: int, bias: int, odd: dict[int, float]) -> Array:
    """The number that each code stands for, in float32."""
    codes = np.arange(256)
    exponent, fraction = (codes >> fraction_bits) % 2**exponent_bits, codes % 2**fraction_bits
    is_normal = (exponent > 0) | (fraction_bits == 0)
    numbers = (is_normal + fraction / 2**fraction_bits) * 2.0 ** (exponent + ~is_normal - bias)
    numbers[codes >> (exponent_bits + fraction_bits) > 0] *= -1
    numbers[list(odd)] = list(odd.values())
    return np.asarray(numbers, np.float32)


def read_text(file: Path) -> str:
    try:
        text = files.decoded(files.read_bytes(file, "a text", _LARGEST_TEXT_BYTES), "strict")
    except UnicodeDecodeError as error:
        raise UsageError(f"cannot read {file} as UTF-8 text: {one_line(error)}") from None
    if "\0" in text:
        raise UsageError(f"{file} holds NUL characters; save it as UTF-8")
    if not text.strip():
        raise UsageError(f"{file} holds no text")
    return "\n".join(text.strip().splitlines())


def read_sound(file: Path, rate: int) -> Array:
    """One channel of float32 at this rate, whatever the file has."""
    require("soundfile", "soxr", purpose="reading sound")
    import soundfile
    import soxr

    try:
        with files.opened(file) as stream, soundfile.SoundFile(stream) as sound:
            files.check_size(file, 4 * sound.frames * sound.channels, "an input", _LARGEST_BYTES)
            samples, own_rate = sound.read(dtype="float32", always_2d=True), sound.samplerate
    except RuntimeError as error:
        reason = getattr(error, "error_string", None) or one_line(error)
        raise UsageError(f"cannot read sound from {file}: {reason}") from None
    if not samples.size or not np.isfinite(samples).all():
        raise UsageError(f"{file} holds {'samples that are NaN' if samples.size else 'no samples'}")
    mono: Array = samples.mean(axis=1)
    return mono if own_rate == rate else np.asarray(soxr.resample(mono, own_rate, rate))


def made_sound(rate: int) -> Array:
    """Three seconds of a gliding tone with overtones and pauses, roughly like a voice."""
    time = np.arange(3 * rate) / rate
    phase = 2 * np.pi * np.cumsum(140 + 40 * np.sin(2 * np.pi * 0.7 * time)) / rate
    voice = sum(np.sin(n * phase) / n for n in range(1, 20)) * np.sin(2 * np.pi * 2 * time) ** 2
    noise = np.random.default_rng(0).standard_normal(time.size)
    return np.asarray(0.2 * voice + 0.005 * noise, np.float32)


def write_wav(file: Path, samples: Array, rate: int) -> None:
    with wave.open(str(file), "wb") as out:
        out.setparams((1, 2, rate, 0, "NONE", ""))
        scaled = samples / max(1.0, float(np.abs(samples).max()))
        out.writeframes((scaled * 32767).round().astype("<i2").tobytes())
