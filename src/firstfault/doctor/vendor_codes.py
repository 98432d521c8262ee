"""Find vendors' error codes in text.

vendor_codes.tsv has the numbers and names of mkl_vsl_defines.h (MKL 2022), dnnl_common_types.h,
cuDNN 8's and 9's headers, nccl.h, and CUDA 13's driver_types.h, cuda.h, cublas_api.h,
cusolver_common.h, cufft.h, cusparse.h, curand.h and nvml.h.
"""

from __future__ import annotations

import functools
import re
from collections.abc import Iterator
from pathlib import Path

from firstfault.doctor.vendor_meanings import explanation
from firstfault.observations.symptom import Symptom

_NAME = re.compile(
    r"(?:VSL_|dnnl_|cudaError|CUDA_ERROR_|CU[A-Z]{3,6}_STATUS_|CUFFT_|NVML_|nccl)\w+"
)
_WORD = r"(?:error|failure|failed|status|code|returned|result)"
_THEN_NUMBER = (
    rf"\W{{0,3}}{_WORD}(?:[^\w\n-]{{0,4}}(?:{_WORD}|with|is))*[^\w\n-]{{0,4}}(\d{{1,4}})(?![\w.]\w)"
)
_NEGATIVE = r"[^\n]{0,80}?(?<![\w.])"
_PLAINLY_NUMBERED = ("NCCL", "cuSOLVER", "cuFFT", "cuSPARSE", "cuRAND", "NVML")
# Matched against lower-case text. Each starts with a literal, which keeps a long log quick.
_NUMBERED = (
    *(("MKL", rf"{word}{_NEGATIVE}(-\d{{4}})\b(?!\.\d)") for word in ("mkl", "v(?:sl|[sdi]rng)")),
    # LAPACK's and PARDISO's small negative numbers mean other things than VSL's.
    ("MKL", rf"v(?:sl|[sdi]rng){_NEGATIVE}(-\d)\b(?!\.\d)"),
    ("oneDNN", rf"dnn(?:l|(?<=onednn)|(?<=mkldnn)|(?<=mkl-dnn)){_THEN_NUMBER}"),
    ("CUDA driver", rf"cu(?:da driver(?: api)?|init|(?=result)){_THEN_NUMBER}"),
    ("CUDA runtime", rf"cuda(?: runtime)?{_THEN_NUMBER}"),
    ("CUDA runtime", r"cudaerror_t\W{1,3}(\d{1,3})\b"),
    ("CUDA runtime", r"cudagetdevicecount[^\n]{0,160}?(?:error|returned) (\d{1,3})\b"),
    ("cuBLAS", rf"cublas(?:lt)?{_THEN_NUMBER}"),
    ("cuDNN", rf"cudnn{_THEN_NUMBER}"),
    *((name, name.lower() + _THEN_NUMBER) for name in _PLAINLY_NUMBERED),
)
# What the libraries, and the frameworks around them, print in place of a name.
_PHRASES = {
    "CUDA error: invalid argument": "cudaErrorInvalidValue",
    "CUDA error: out of memory": "cudaErrorMemoryAllocation",
    "CUDA out of memory": "cudaErrorMemoryAllocation",
    "CUDA error: initialization error": "cudaErrorInitializationError",
    "invalid configuration argument": "cudaErrorInvalidConfiguration",
    "CUDA driver is a stub library": "cudaErrorStubLibrary",
    "CUDA driver version is insufficient": "cudaErrorInsufficientDriver",
    "NVIDIA driver on your system is too old": "cudaErrorInsufficientDriver",
    "Found no NVIDIA driver": "cudaErrorInsufficientDriver",
    "busy or unavailable": "cudaErrorDevicesUnavailable",
    "invalid device function": "cudaErrorInvalidDeviceFunction",
    "no CUDA-capable device is detected": "cudaErrorNoDevice",
    "No CUDA GPUs are available": "cudaErrorNoDevice",
    "invalid device ordinal": "cudaErrorInvalidDevice",
    "device kernel image is invalid": "cudaErrorInvalidKernelImage",
    "no kernel image is available": "cudaErrorNoKernelImageForDevice",
    "uncorrectable ECC error": "cudaErrorECCUncorrectable",
    "PTX JIT compilation failed": "cudaErrorInvalidPtx",
    "PTX was compiled with an unsupported toolchain": "cudaErrorUnsupportedPtxVersion",
    "an illegal memory access was encountered": "cudaErrorIllegalAddress",
    "too many resources requested for launch": "cudaErrorLaunchOutOfResources",
    "launch timed out and was terminated": "cudaErrorLaunchTimeout",
    "device-side assert triggered": "cudaErrorAssert",
    "an illegal instruction was encountered": "cudaErrorIllegalInstruction",
    "CUDA error: misaligned address": "cudaErrorMisalignedAddress",
    "unspecified launch failure": "cudaErrorLaunchFailure",
    "system not yet initialized": "cudaErrorSystemNotReady",
    "unsupported display driver / cuda driver combination": "cudaErrorSystemDriverMismatch",
    "forward compatibility was attempted": "cudaErrorCompatNotSupportedOnDevice",
    "CUDA unknown error": "cudaErrorUnknown",
    "CUDA error: unknown error": "cudaErrorUnknown",
    "Driver/library version mismatch": "NVML_ERROR_LIB_RM_VERSION_MISMATCH",
    "NVMLError_LibRmVersionMismatch": "NVML_ERROR_LIB_RM_VERSION_MISMATCH",
    "Failed to initialize NVML: Unknown Error": "NVML_ERROR_UNKNOWN",
    "NVML Shared Library Not Found": "NVML_ERROR_LIBRARY_NOT_FOUND",
    "Cuda failure 'out of memory'": "cudaErrorMemoryAllocation",
    "Cuda failure 'invalid argument'": "cudaErrorInvalidValue",
    "unhandled cuda error": "ncclUnhandledCudaError",
    "unhandled system error": "ncclSystemError",
    "could not create a primitive descriptor": "dnnl_unimplemented",
}


@functools.cache
def _table() -> list[tuple[str, int, str]]:
    lines = Path(__file__).with_suffix(".tsv").read_text().splitlines()
    return [(source, int(n), name) for source, n, name in (line.split("\t") for line in lines)]


def name_of(source: str, number: int) -> str | None:
    return next((name for s, n, name in _table() if s.startswith(source) and n == number), None)


def find(text: str, *, mkl_is_loaded: bool = False) -> Iterator[tuple[int, Symptom]]:
    """Each code, with the place where the text first gives it."""
    places: dict[str, int] = {}
    names = {name for _, _, name in _table()}

    def note(name: str | None, place: int) -> None:
        if name in names and name:
            places[name] = min(place, places.get(name, place))

    for found in _NAME.finditer(text):
        note(found[0], found.start())
    lowered = text.lower()
    bare = r"(?<![\w.])(-1[01]\d\d)\b(?!\.\d)" if mkl_is_loaded else r"\A\s*(-\d{4})\s*\Z"
    for source, pattern in (*_NUMBERED, ("MKL", bare)):
        for found in re.finditer(pattern, lowered):
            note(name_of(source, int(found[1])), found.start())
    for phrase, name in _PHRASES.items():
        if (place := lowered.find(phrase.lower())) >= 0:
            note(name, place)
    return ((place, symptom_of(name)) for name, place in places.items())


def symptom_of(name: str) -> Symptom:
    rows = [(source, number) for source, number, other in _table() if other == name]
    source, number = rows[0]
    vendor = source.split()[0]
    meaning, advice, topic = explanation(vendor, name, number)
    numbers = f"{vendor} error {number}"
    if vendor == "cuDNN":  # Version 9 renumbered them.
        numbers = "cuDNN error " + ", ".join(f"{n} in version {s[-1]}" for s, n in rows)
    return Symptom(
        source=vendor,
        title=f"{numbers}: {name}",
        meaning=meaning,
        advice=advice,
        topic=topic,
        code=name,
        number=number,
    )
