"""What the vendors' error codes mean for someone who runs a model."""

from __future__ import annotations

import re

from firstfault.observations.symptom import Topic

Explanation = tuple[str, str, Topic | None]  # Meaning, advice, and what to examine.

_EARLIER = "Run with CUDA_LAUNCH_BLOCKING=1, or on the CPU, to see the call that failed first."
_NO_MEMORY: Explanation = (
    "An allocation failed.",
    "Use a smaller batch, and see whether another process holds the memory.",
    None,
)
_BAD_ARGUMENT: Explanation = (
    "The library rejected an argument, such as a size, a stride, a type or a pointer.",
    "Check the shapes and types at the failing call, above all for an empty or a huge tensor.",
    None,
)
_UNSUPPORTED: Explanation = (
    "The library has no kernel for this combination of type, layout, size and hardware.",
    "Try float32 and contiguous tensors, then a newer release of the library.",
    None,
)
_NO_KERNEL: Explanation = (
    "The program holds no code that this GPU's architecture can run.",
    "Install a build that lists this GPU's compute capability.",
    Topic.DEVICE,
)
_OLD_DRIVER: Explanation = (
    "The NVIDIA driver is absent, or older than the CUDA release that the program was built with.",
    "Install or upgrade the driver, or install a build for an older CUDA.",
    Topic.DEVICE,
)
_MIXED: Explanation = (
    "A part of cuDNN is missing, or its parts come from different releases.",
    "Keep one cuDNN within the loader's reach; LD_LIBRARY_PATH often brings in a second.",
    Topic.LIBRARY,
)
_KERNEL_FAILED: Explanation = (
    "A kernel could not be started or did not finish. An earlier kernel may be the one at fault.",
    _EARLIER,
    None,
)
_NOT_STARTED: Explanation = (
    "The library could not set itself up: the GPU's memory is full, the driver does not answer, or "
    "an earlier kernel has ruined the context.",
    _EARLIER,
    Topic.DEVICE,
)
_INTERNAL: Explanation = (
    "The library failed inside. A full device and an earlier fault both show up this way.",
    "Look for an earlier error in the log, and for free memory.",
    None,
)

_CUDA: dict[tuple[int, ...], Explanation] = {
    (1,): _BAD_ARGUMENT,
    (2,): _NO_MEMORY,
    (3,): (
        "CUDA did not start in this process. That happens in a child forked after CUDA was used.",
        "Start workers with `spawn`, or fork before the first CUDA call.",
        Topic.DEVICE,
    ),
    (4,): (
        "CUDA was called while the process was already shutting it down.",
        "Free GPU objects and join threads before the program exits.",
        None,
    ),
    (9, 701, 720): (
        "A kernel was launched with a grid, a block or resources beyond the GPU's limits.",
        "Look for an empty or a very large dimension at the failing call.",
        None,
    ),
    (34,): (
        "The libcuda that was loaded is the toolkit's stand-in for linking, not the driver's.",
        "Take the `stubs` folder out of LD_LIBRARY_PATH.",
        Topic.DEVICE,
    ),
    (35, 36, 222): _OLD_DRIVER,
    (46,): (
        "The GPU takes no further process, as in exclusive mode, or it has failed.",
        "See `nvidia-smi` for its compute mode and its present user.",
        Topic.DEVICE,
    ),
    (98, 200, 209, 218): _NO_KERNEL,
    (100,): (
        "The driver shows this process no GPU.",
        "Check CUDA_VISIBLE_DEVICES and, in a container, that it was given the GPUs.",
        Topic.DEVICE,
    ),
    (101,): (
        "A GPU was asked for by a number that is too high. Visible GPUs are numbered from 0.",
        "Compare the device number, or the count of ranks, with CUDA_VISIBLE_DEVICES.",
        Topic.DEVICE,
    ),
    (214, 220): (
        "The GPU's memory or link had an error that could not be corrected.",
        "Run on another GPU, and have this one checked.",
        None,
    ),
    (700, 714, 715, 716, 717, 718, 719): (
        "A kernel faulted, most often by reading or writing outside its tensors. Every later CUDA "
        "call in the process fails too.",
        _EARLIER,
        None,
    ),
    (702,): (
        "A kernel ran for longer than a GPU that also drives a display allows.",
        "Split the work, or use a GPU without a display.",
        None,
    ),
    (710,): (
        "An assertion failed in a kernel. Most often an index or a label is out of range.",
        "Run the program under `firstfault run`, which names the index.",
        None,
    ),
    (802,): (
        "A service that the GPUs need is not running, such as the fabric manager of an NVSwitch.",
        "Start the fabric manager of the driver's own version.",
        Topic.DEVICE,
    ),
    (803, 804): (
        "libcuda and the driver's kernel module are of different releases.",
        "Reboot after a driver upgrade; in a container, take CUDA's `compat` folder off the path.",
        Topic.DEVICE,
    ),
    tuple(range(805, 811)): (
        "The connection to the Multi-Process Service failed.",
        "See the MPS server's log, or run without MPS.",
        None,
    ),
    tuple(range(900, 909)): (
        "Something was done during the capture of a CUDA graph that a graph cannot hold.",
        "Keep reads of values, allocations and other streams out of the captured part.",
        None,
    ),
    (999,): (
        "The driver failed without a reason, as it does after a suspend or a lost GPU.",
        "See the kernel's log for `NVRM` lines.",
        Topic.DEVICE,
    ),
}

# The first pattern that is found in a code's name applies.
_BY_NAME: dict[str, Explanation] = {
    "ARS5_NOT_SUPPORTED": (
        "MKL's ARS5 random number generator needs AES-NI, and the CPU did not report it.",
        "Switch AES-NI on in the firmware or the hypervisor, or use the Philox generator.",
        Topic.AES,
    ),
    "NONDETERM": (
        "MKL's non-deterministic generator got no numbers from the CPU's RDRAND instruction.",
        "Use a seeded generator, such as Philox.",
        Topic.CPU,
    ),
    "CPU_NOT_SUPPORTED": (
        "MKL has no code for this function on this CPU.",
        "Use another method, or see that a hypervisor hides no feature.",
        Topic.CPU,
    ),
    "LEAPFROG|SKIPAHEAD": (
        "This generator cannot be split into streams in the way that was asked for.",
        "Use skip-ahead with Philox or MRG32k3a.",
        None,
    ),
    "VSL_RNG_ERROR_.*(FILE|FORMAT)": (
        "A generator's saved state could not be read or written.",
        "Check the file, and that the same MKL release wrote it.",
        None,
    ),
    "PERIOD_ELAPSED": (
        "The quasi-random sequence has run out of points.",
        "Draw fewer points from one stream.",
        None,
    ),
    "VSL_RNG_ERROR": (
        "The stream, or the generator that it names, is not valid for this call.",
        "Check the generator's constant, and that the stream is open and not yet deleted.",
        None,
    ),
    "LIB_RM_VERSION_MISMATCH": (
        "The driver's libraries and its loaded kernel module are of different releases. The driver "
        "was upgraded, often by unattended upgrades, and the old module still runs.",
        "Reboot. If it stays, two drivers are installed, or a container has brought its own.",
        Topic.DEVICE,
    ),
    "NVML_ERROR_UNKNOWN": (
        "NVML cannot reach the GPUs. A running container loses them when systemd is reloaded.",
        "Restart the container. On a host, see the kernel's log for `NVRM` lines.",
        Topic.DEVICE,
    ),
    "NVML_ERROR_(DRIVER_NOT_LOADED|LIBRARY_NOT_FOUND)": _OLD_DRIVER,
    "GPU_IS_LOST|RESET_REQUIRED": (
        "The GPU has stopped answering, as when it overheats or loses power.",
        "See the kernel's log for `Xid` lines, and reboot.",
        Topic.DEVICE,
    ),
    "CUSOLVER_STATUS_INTERNAL_ERROR": (
        "cuSOLVER failed inside. From `cusolverDnCreate`, it means that the GPU had no memory left "
        "for its handle, or that the build is too old for this GPU.",
        "Free some memory, or make one small `linalg` call at the start, so that the handle "
        "exists. From any other call, check the matrix for NaN.",
        Topic.DEVICE,
    ),
    "CUSOLVER_STATUS_(EXECUTION_FAILED|INVALID_VALUE)": (
        "A decomposition failed. Most often its matrix holds NaN or inf, or is too large.",
        "`firstfault run` names the first NaN. For a large batch of matrices, split it.",
        None,
    ),
    "ZERO_PIVOT|MATRIX_SINGULAR": (
        "The matrix is singular.",
        "Add a small multiple of the identity, or solve by least squares.",
        None,
    ),
    "CUFFT_INTERNAL_ERROR": (
        "cuFFT could not make its plan. The GPU's memory is full, or this cuFFT is too old for the "
        "GPU, as that of CUDA 11.7 is for an RTX 40, L4 or H100.",
        "Install a build for CUDA 11.8 or later; if it is one, free some memory.",
        Topic.DEVICE,
    ),
    "CUFFT_INVALID_SIZE": (
        "cuFFT takes no such size: an axis is empty or huge, or in float16 is no power of two.",
        "Check the shape at the failing call, and transform in float32.",
        None,
    ),
    "MISSING_DEPENDENCY|NVRTC_FAILURE|NVJITLINK_FAILURE|CURAND_STATUS_VERSION": (
        "A CUDA library that it uses is absent, or is of another release.",
        "Keep one CUDA within the loader's reach; LD_LIBRARY_PATH often brings in a second.",
        None,
    ),
    "SUBLIBRARY|STATUS_VERSION_MISMATCH|PREREQUISITE": _MIXED,
    "ARCH_MISMATCH": _NO_KERNEL,
    "INCOMPATIBLE_CUDA": _OLD_DRIVER,
    "ALLOC|MEM_FAILURE|out_of_memory|NO_WORKSPACE|INSUFFICIENT_RESOURCES": _NO_MEMORY,
    "NOT_INITIALIZED|SETUP_FAILED|INITIALIZATION_FAILED": _NOT_STARTED,
    "EXEC(UTION)?_FAILED|MAPPING_ERROR|LAUNCH_FAILURE|PREEXISTING": _KERNEL_FAILED,
    "unimplemented|last_impl": (*_UNSUPPORTED[:2], Topic.CPU),
    "NOT_SUPPORTED|NOT_IMPLEMENTED": _UNSUPPORTED,
    "ncclUnhandledCudaError": (
        "A CUDA call inside NCCL failed; this code does not say which.",
        "Run with NCCL_DEBUG=INFO to see the CUDA error.",
        Topic.DEVICE,
    ),
    "ncclSystemError": (
        "A socket, shared memory or a network adapter failed under NCCL.",
        "Run with NCCL_DEBUG=INFO; check the size of /dev/shm, and NCCL_SOCKET_IFNAME.",
        None,
    ),
    "ncclInvalidUsage": (
        "The ranks do not agree, as when two of them use one GPU.",
        "Give each rank its own device before the first collective.",
        None,
    ),
    "ncclRemoteError|ncclTimeout": (
        "Another rank ended or stopped answering, or the network between them failed.",
        "Read the log of the rank that failed first.",
        None,
    ),
    "(?i)internal|runtime_error|UNKNOWN": _INTERNAL,
    "(?i)invalid|BAD|NULL": _BAD_ARGUMENT,
}


def explanation(vendor: str, name: str, number: int) -> Explanation:
    if vendor == "CUDA":  # The runtime and the driver number their errors alike.
        found = next((text for numbers, text in _CUDA.items() if number in numbers), None)
    else:
        found = next((text for part, text in _BY_NAME.items() if re.search(part, name)), None)
    advice = f"Look the name up in the {vendor} manual, under the call that returned it."
    return found or ("firstfault knows this code by its name only.", advice, None)
