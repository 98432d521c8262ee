"""What people paste from frameworks, NCCL and drivers, where it holds no vendor's code.

The texts are formatted with the groups of their pattern, and with `package`: the one that the
traceback points to.
"""

from __future__ import annotations

from firstfault.observations.symptom import Symptom, Topic

_N = r"\d{1,20}"
_MORE_SHARED = "Enlarge /dev/shm, with `--shm-size=8g` in Docker, or use fewer workers."
_MATCH_TORCH = "Install it together with torch, in one command and from one index."
_NUMPY_2 = (
    "A module that was compiled for NumPy 1 cannot use NumPy 2, whose C interface is another.",
    "Upgrade {package}, or go back with `pip install 'numpy<2'`.",
)


def _message(
    source: str,
    title: str,
    meaning: str,
    advice: str,
    topic: Topic | None = None,
    clue: str | None = None,
) -> Symptom:
    rule = {
        Topic.SHARED_MEMORY: "limit/shared-memory",
        Topic.OPEN_FILES: "limit/open-files",
        Topic.LOCKED_MEMORY: "limit/locked-memory",
        Topic.NUMPY_1: "package/abi",
        Topic.NUMPY_NEWER: "package/abi",
        Topic.PACKAGE: "package/import",
        Topic.IMPORT: "package/import",
    }.get(topic or Topic.DEVICE, "library/vendor-error")
    return Symptom(
        source=source,
        title=title,
        meaning=meaning,
        advice=advice,
        topic=topic,
        rule=rule,
        clue=clue,
    )


OF_LIMITS = {
    r"DataLoader worker \(pid \d+\) is killed by signal: Bus error|Unexpected bus error "
    r"encountered in worker": _message(
        "PyTorch",
        "a loader's worker died of a bus error",
        "Workers hand their batches over in /dev/shm, and die of SIGBUS when that is full. Docker "
        "gives it 64 MiB.",
        _MORE_SHARED,
        Topic.SHARED_MEMORY,
    ),
    r"unable to (?:write to|allocate shared memory\(shm\) for) file </torch_": _message(
        "PyTorch",
        "a tensor could not be put into shared memory",
        "Workers hand their batches over in /dev/shm, which had no room. Docker gives it 64 MiB.",
        _MORE_SHARED,
        Topic.SHARED_MEMORY,
    ),
    r"Error while creating shared memory segment|failed to extend /dev/shm/nccl|"
    r"NCCL WARN Call to posix_fallocate failed": _message(
        "NCCL",
        "NCCL could not create a segment of shared memory",
        "The ranks of one machine talk through /dev/shm, which had no room. Docker gives it "
        "64 MiB.",
        "Enlarge /dev/shm, with `--shm-size=8g` in Docker. NCCL_SHM_DISABLE=1 avoids it, at a cost "
        "in speed.",
        Topic.SHARED_MEMORY,
    ),
    r"Too many open files(?! in system)|received 0 items of ancdata": _message(
        "the kernel",
        "a process ran out of open files",
        "Each socket counts as one, and so does each tensor from a loader's worker while it lives.",
        "Raise `ulimit -n`, and copy the batches that you keep.",
        Topic.OPEN_FILES,
    ),
    r"ibv_(?:reg_mr|create_cq|create_qp)\w*(?:\([^\n]{0,200}?\))? failed(?![^\n]{0,20}(?:Bad "
    r"address|Invalid argument))|RLIMIT_MEMLOCK|failed to mlock": _message(
        "the kernel",
        "memory could not be locked",
        "InfiniBand and `mlock` pin memory, and the limit on that is a few MiB by default.",
        "Set `ulimit -l unlimited`, or `--ulimit memlock=-1` in Docker.",
        Topic.LOCKED_MEMORY,
    ),
}

OF_NCCL = {
    rf"Watchdog caught collective operation timeout: WorkNCCL\((?:SeqNum={_N}, )?"
    r"OpType=(?P<operation>\w{1,40})": _message(
        "NCCL",
        "NCCL's watchdog timed out in {operation}",
        "The rank that printed this waited for another that never made the same call. It is the "
        "victim: the other had died, was still busy, or had taken another branch.",
        "Read the log of the rank that has no such line. `firstfault run -- torchrun ...` names "
        "that rank and its line. A longer timeout helps only if it was busy, as with saving.",
    ),
    r"watchdog got stuck for \d+ seconds": _message(
        "NCCL",
        "NCCL's watchdog was itself stuck",
        "A CUDA or NCCL call did not return, or another thread held the interpreter's lock.",
        "Look for an earlier error on any rank, and for `Xid` lines in the kernel's log.",
    ),
    rf"Duplicate GPU detected ?: rank (?P<one>{_N}) and rank (?P<other>{_N})": _message(
        "NCCL",
        "ranks {one} and {other} use the same GPU",
        "NCCL needs one GPU for each rank. A rank that chooses none gets the first.",
        "Call `torch.cuda.set_device(local_rank)` before the first collective, and start no more "
        "ranks than there are GPUs.",
    ),
    r"no socket interface found": _message(
        "NCCL",
        "NCCL found no network interface",
        "None that is up has the name that NCCL_SOCKET_IFNAME gives.",
        "Unset NCCL_SOCKET_IFNAME, or set it to a name that `ip link` lists on every machine.",
    ),
    r"NCCL WARN [^\n]{0,60}?[Cc]onnect to (?P<address>[\w.:%]{1,60})[^\n]{0,20}? failed": _message(
        "NCCL",
        "NCCL could not connect to {address}",
        "It chose an interface that the other machines cannot reach, such as Docker's; or a "
        "firewall is in the way, or that rank had ended.",
        "Set NCCL_SOCKET_IFNAME to the interface that joins the machines.",
    ),
    r"NCCL WARN [^\n]{0,80}?Connection (?:closed|reset) by": _message(
        "NCCL",
        "another rank closed its connection",
        "That rank ended first. This one only noticed.",
        "Read the log of the rank that failed first.",
    ),
    r"NET/IB ?: Got completion [^\n]{0,120}?(?:error |status=)(?P<status>\d{1,3})": _message(
        "NCCL",
        "an InfiniBand transfer failed with status {status}",
        "With 12, the peer did not answer: it had ended, or the fabric does not reach it.",
        "If no rank failed first, check NCCL_IB_HCA and NCCL_IB_GID_INDEX. NCCL_IB_DISABLE=1 shows "
        "whether the fabric is at fault.",
    ),
    r"Error while attaching to shared memory segment": _message(
        "NCCL",
        "NCCL could not open another rank's segment of shared memory",
        "The ranks do not share one /dev/shm, or systemd removed the segment at a logout.",
        "Start containers with `--ipc=host`, or set `RemoveIPC=no` in logind.conf.",
    ),
    r"peer access is not supported between these two devices": _message(
        "NCCL",
        "two GPUs cannot reach each other's memory",
        "GeForce cards and some boards do not allow it.",
        "Set NCCL_P2P_DISABLE=1.",
    ),
}
_OTHER_OF_NCCL = {
    r"NCCL WARN (?P<words>[^\n]{1,120})": _message(
        "NCCL",
        "NCCL warned: {words}",
        "The first such line of any rank is nearer the cause than the error that follows it.",
        "Run with NCCL_DEBUG=INFO, and read what that rank printed just before.",
    )
}

OF_DEVICES = {
    rf"sm_(?P<major>{_N})(?P<minor>\d) is not compatible": _message(
        "PyTorch",
        "this PyTorch has no kernels for sm_{major}{minor}",
        "Each build holds machine code for some generations of GPU only.",
        "{build}",
        Topic.DEVICE,
    ),
    r"which is of (?:cuda|compute) capability (?:\(CC\) )?"
    rf"(?P<major>{_N})\.(?P<minor>\d)": _message(
        "PyTorch",
        "this PyTorch has no kernels for sm_{major}{minor}",
        "Each build holds machine code for some generations of GPU only.",
        "{build}",
        Topic.DEVICE,
    ),
    rf"Mismatched GPU Architecture[\s\S]{{0,200}}?GPU is (?P<major>{_N})(?P<minor>\d)": _message(
        "Paddle",
        "this Paddle has no kernels for sm_{major}{minor}",
        "Its builds hold machine code for some generations of GPU, and no PTX for later ones.",
        "{build}",
        Topic.DEVICE,
    ),
    r"Cannot re-initialize CUDA in forked subprocess": _message(
        "PyTorch",
        "a forked child used CUDA after its parent had",
        "CUDA does not survive a fork. A loader's workers are forks, and so are multiprocessing's "
        "on Linux before Python 3.14.",
        "Keep a data set's tensors on the CPU, and move each batch in the loop. Otherwise start "
        'the children with `multiprocessing.set_start_method("spawn")`.',
    ),
    r"couldn't communicate with the NVIDIA driver": _message(
        "NVML",
        "the NVIDIA driver's kernel module is not loaded",
        "It was not built for the running kernel, as after a kernel upgrade, or Secure Boot "
        "refused it.",
        "See `dkms status` and the kernel's log, and install the driver again.",
        Topic.DEVICE,
    ),
}

OF_PACKAGES = {
    r"_ARRAY_API not found|compiled using NumPy 1\.x cannot be run|numpy\.dtype size changed|"
    r"against ABI version 0x1000009 but": _message(
        "NumPy", "{package} was built for NumPy 1", *_NUMPY_2, Topic.NUMPY_1
    ),
    r"numpy\.(?:ndarray|ufunc) size changed, may indicate binary incompatibility\. Expected|"
    r"compiled against (?:NumPy C-)?API version 0x": _message(
        "NumPy",
        "{package} was built for a newer NumPy",
        "A compiled module needs at least the NumPy that it was built for.",
        "Upgrade NumPy, or build {package} again against the installed one.",
        Topic.NUMPY_NEWER,
    ),
    r"operator (?P<clue>torch[a-z]{1,20})::\w+ does not exist|Couldn't load custom C\+\+ ops|"
    r"partially initialized module 'torchvision' has no attribute 'extension'": _message(
        "PyTorch",
        "{clue} could not load its compiled operations",
        "It is of another release than PyTorch, or is built for CUDA beside a PyTorch for the CPU.",
        _MATCH_TORCH,
        Topic.PACKAGE,
        clue="torchvision",
    ),
    r"Could not run '(?P<clue>torch[a-z]{1,20})::\w+' with arguments from the 'CUDA'": _message(
        "PyTorch",
        "{clue} has no kernels for CUDA",
        "It is a build for the CPU, beside a PyTorch for CUDA.",
        _MATCH_TORCH,
        Topic.PACKAGE,
    ),
    r"PyTorch and (?P<clue>\w{1,20}) were compiled with different CUDA": _message(
        "PyTorch",
        "PyTorch and {clue} were built for different CUDA releases",
        "They came from different indexes, or one of them was upgraded alone.",
        _MATCH_TORCH,
        Topic.PACKAGE,
    ),
    r"Descriptors cannot (?:not )?be created directly": _message(
        "protobuf",
        "{package} was generated for protobuf 3",
        "protobuf 4 and later refuse code from a `protoc` before 3.19.",
        "Upgrade {package}, or go back with `pip install 'protobuf<3.21'`.",
        Topic.PACKAGE,
        clue="protobuf",
    ),
    r"MKL_THREADING_LAYER=INTEL is incompatible with libgomp": _message(
        "MKL",
        "MKL was set to Intel's threads, in a process that has GNU's",
        "Importing conda's NumPy sets MKL_THREADING_LAYER=INTEL, and child processes inherit it. "
        "One that loads PyTorch's libgomp first is then ended by mkl-service.",
        "Have MKL use GNU's threads too:\n    export MKL_THREADING_LAYER=GNU",
        Topic.THREADING,
    ),
}
# NumPy prints the reason before this, and a paste often leaves that out.
_OTHER_OF_NUMPY = {
    r"numpy\._?core\.(?:multiarray|umath|_multiarray_umath) failed to import": _message(
        "NumPy",
        "{package} was built for another NumPy",
        f"Most often it is for NumPy 1. {_NUMPY_2[0]}",
        _NUMPY_2[1],
        Topic.NUMPY_1,
    )
}
# These count only where nothing else of their source, or on their line, is known.
VAGUE = {"NCCL": _OTHER_OF_NCCL, "NumPy": _OTHER_OF_NUMPY}
FAILED_IMPORT = _message(
    "Python",
    "{package} failed as it was imported",
    "Its own code raised, before any of yours used it. Most often it was written for another "
    "release of a package that it uses.",
    "Upgrade {package}. `firstfault doctor -- COMMAND`, on that machine, names the other package.",
    Topic.IMPORT,
)
