"""What `firstfault doctor` finds: libraries, the CPU, devices and limits."""

from functools import partial

from firstfault.findings.catalogue.rule import Needs, Rule

_rule = partial(Rule, needs=Needs.DOCTOR, language="sh")
_NO_GPU = "It has been tested against a simulated driver, and never on a GPU."

RULES = (
    _rule(
        id="library/missing",
        summary="a library that is needed and not installed",
        details=(
            "A file needs a shared library that the dynamic loader does not find. No release of "
            "that library is among the examined files or the system's. The finding lists where it "
            "was looked for."
        ),
        limits=(
            "A library whose name is computed at run time is seen only when a program runs. A "
            "wheel's libraries may come from the wheels that it requires, so they are not checked "
            "unless those are given too."
        ),
    ),
    _rule(
        id="library/soname",
        summary="a library that is there under a slightly different name",
        details=(
            "The loader takes only the exact name. A file that needs `libmkl_rt.so` does not "
            "accept `libmkl_rt.so.2`, even if that is already loaded. Nor does one that needs "
            "`libcublas.so.11` accept `libcublas.so.12`."
        ),
        faulty="gcc -shared jni.c -lmkl_rt    # against a build whose soname is libmkl_rt.so",
        fixed="gcc -shared jni.c -l:libmkl_rt.so.2    # against the one that is shipped",
        limits=(
            "Two names count as the same library only if they differ in nothing but a version or "
            "auditwheel's hash."
        ),
    ),
    _rule(
        id="library/unreachable",
        summary="a library that is installed where the loader does not look",
        details=(
            "The file exists, but no RPATH, RUNPATH or search path leads to it, and nothing loads "
            "it first. A RUNPATH applies only to the file that has it, not to that file's "
            "dependencies. A wheel that bundles cuDNN's front library and not its parts has this "
            "fault too, on a GPU."
        ),
        faulty="gcc main.c -Llib -lmodel",
        fixed="gcc main.c -Llib -lmodel -Wl,-rpath,'$ORIGIN/lib'",
        limits=(
            "If a package loads libraries itself, and names this one or lists a folder of them, it "
            "is trusted to load it in time."
        ),
    ),
    _rule(
        id="library/shadowed",
        summary="a bundled library in whose place another build is loaded",
        details=(
            "A package ships its own copy of a library, but the loader picks another build, "
            "through LD_LIBRARY_PATH, LD_PRELOAD or the system's folders. It is an error if that "
            "build lacks a symbol. Otherwise it is a warning, because upgrading the bundled copy "
            "would change nothing."
        ),
        faulty="LD_LIBRARY_PATH=/usr/local/cuda/lib64 python train.py",
        fixed="env -u LD_LIBRARY_PATH python train.py",
        limits=(
            "A compiler's runtime, such as libstdc++, is reported only if a symbol is missing as a "
            "result."
        ),
    ),
    _rule(
        id="library/duplicate",
        summary="two different builds under one soname",
        details=(
            "Two packages ship different builds of a library under the same name (soname), and a "
            "process can hold only one. Whichever is loaded first serves both packages, so the "
            "order of imports decides what runs."
        ),
        limits=(
            "Whether a program imports both packages is not known. A compiler's runtime is "
            "reported only if a symbol is missing as a result."
        ),
    ),
    _rule(
        id="library/openmp",
        summary="two OpenMP runtimes in one process",
        details=(
            "Intel's and LLVM's runtimes end the process with `OMP: Error #15` when a second copy "
            "of either starts. Two copies of GNU's libgomp do run, but share neither threads nor "
            "settings. libgomp beside one of the others is not reported, nor is a wheel's own copy "
            "of it."
        ),
        limits="Whether a program starts both is not known.",
    ),
    _rule(
        id="library/symbol",
        summary="a symbol that no loaded library defines",
        details=(
            "This is the loader's `undefined symbol`. The file was built against another release "
            "of a dependency, or for the other C++ string ABI. The finding demangles the symbol. "
            "If the same function exists for the other ABI, it names the ABI of each side."
        ),
        faulty="g++ -shared -D_GLIBCXX_USE_CXX11_ABI=0 op.cpp -lengine",
        fixed="g++ -shared -D_GLIBCXX_USE_CXX11_ABI=1 op.cpp -lengine",
        limits=(
            "With lazy binding, a missing function fails only when it is called. A symbol that "
            "another examined library could provide through RTLD_GLOBAL is taken as defined."
        ),
    ),
    _rule(
        id="library/symbol-version",
        summary="a symbol version, such as GLIBCXX_3.4.30, that the loaded library lacks",
        details=(
            "The library that the loader picks is older than the one that the file was built "
            "against. The finding gives the newest version that it has, and names a newer copy if "
            "there is one."
        ),
        limits="A library without any versions is accepted, as the loader accepts it.",
    ),
    _rule(
        id="library/architecture",
        summary="a file that is built for another processor",
        details=(
            "The loader skips such a file without a word, and then reports that the library does "
            "not exist. A JAR or package that also holds a build for this machine is not reported."
        ),
        limits="Nothing else is checked in such a file.",
    ),
    _rule(
        id="library/executable-stack",
        summary="a library that asks for an executable stack",
        details=(
            "From glibc 2.41 on, `dlopen` refuses such a library. One assembly file without a "
            "`.note.GNU-stack` section is enough to mark the whole library. On an older glibc this "
            "is a note."
        ),
        faulty="gcc -shared model.c kernel.s",
        fixed="gcc -shared model.c kernel.s -Wl,-z,noexecstack",
        limits="It does not predict a refusal by SELinux.",
    ),
    _rule(
        id="library/corrupt",
        summary="a library or an archive that cannot be read",
        details=(
            "The file is truncated or malformed, or is something else under a library's name, such "
            "as a Git LFS pointer. The other files are still examined."
        ),
        limits="Only the parts that the loader reads are checked, not the code.",
    ),
    _rule(
        id="library/load-failure",
        summary="a load that failed, for a cause that no other rule found",
        details=(
            "A program, or doctor's test of a library, failed with a message from the loader; or a "
            "framework could not be imported. The files on this machine do not show why, so the "
            "finding only explains the message."
        ),
        limits="If the program still exits with 0, this is a note.",
    ),
    _rule(
        id="library/vendor-error",
        summary="an error code or a message of MKL, oneDNN, CUDA, its libraries or NCCL",
        details=(
            "A program failed with the code, and its cause was not found on this machine. The "
            "finding says what the code means, and what was examined."
        ),
        limits="Rare codes are known by name only. If the program exits with 0, this is a note.",
    ),
    _rule(
        id="cpu/missing-feature",
        summary="a library that needs a CPU feature that is not there",
        details=(
            "MKL's ARS5 generator needs AES-NI, and the CPU lacks it. Or doctor's test of a "
            "library died of an instruction that the CPU does not have, or a file says that it "
            "needs a newer x86-64 level. If this CPU model should have the feature, the firmware "
            "or a hypervisor has most likely switched it off."
        ),
        faulty="qemu-x86_64 -cpu Skylake-Client,-aes ./program",
        fixed="qemu-x86_64 -cpu Skylake-Client ./program",
        limits="x86-64 only. Most libraries do not record their needs, so only running them tells.",
    ),
    _rule(
        id="cpu/hidden-feature",
        summary="a feature that this CPU model has, and CPUID does not list",
        details=(
            "The firmware or a hypervisor hides the feature. This is only a note, unless something "
            "is found that needs it."
        ),
        limits="Intel's models from Nehalem and AMD's from Bulldozer on are known.",
    ),
    _rule(
        id="cpu/probe",
        summary="a library that loads, and then crashes or computes a wrong answer",
        details=(
            "doctor probes MKL, NumPy, PyTorch, Paddle and ONNX Runtime: each multiplies two "
            "matrices in a child process, and the result is compared with the known one. Random "
            "draws are checked for their mean and spread."
        ),
        limits=(
            "Only the current environment is probed. A probe that runs out of time is not reported "
            "as a fault."
        ),
    ),
    _rule(
        id="device/driver",
        summary="an NVIDIA driver that is too old for the framework, or does not start",
        details=(
            "The framework was built for a newer major CUDA release than the driver supports. Or "
            "`cuInit` fails, as it does with a stub library that is meant only for linking, or "
            "after a driver upgrade without a reboot. Or NVML and the kernel module are of "
            "different releases."
        ),
        limits=_NO_GPU,
    ),
    _rule(
        id="device/architecture",
        summary="a GPU that the framework has no kernels for",
        details=(
            "The build holds neither machine code nor PTX for the GPU's compute capability. A "
            "Jetson runs only its own machine code, unless CUDA is 13.2 or later. Paddle's wheels "
            "hold no PTX. The fix names a published build for this GPU and this driver."
        ),
        limits=f"For Paddle, and for PyTorch in the current environment. {_NO_GPU}",
    ),
    _rule(
        id="device/cpu-build",
        summary="a CPU-only build on a machine with a GPU",
        details="The driver shows a GPU, and no installed framework was built with CUDA.",
        limits=_NO_GPU,
    ),
    _rule(
        id="device/hidden",
        summary="GPUs that the environment hides",
        details=(
            "The driver shows no GPU, but does show some once CUDA_VISIBLE_DEVICES is unset. "
            "Hiding only some of the GPUs is not reported."
        ),
        faulty="CUDA_VISIBLE_DEVICES=1 python train.py    # on a machine with one GPU",
        fixed="CUDA_VISIBLE_DEVICES=0 python train.py",
        limits=_NO_GPU,
    ),
    _rule(
        id="limit/shared-memory",
        summary="a loader's worker or NCCL that found no room in /dev/shm",
        details=(
            "Workers hand their batches over in /dev/shm, and NCCL's ranks talk through it. The "
            "finding gives its size, and the least that was seen free."
        ),
        faulty="docker run image python train.py",
        fixed="docker run --shm-size=8g image python train.py",
        limits="Only after a failure. With over 1 GiB free, the message is only decoded.",
    ),
    _rule(
        id="limit/open-files",
        summary="a process that ran out of open files",
        details=(
            "Each tensor from a loader's worker holds a descriptor while it lives. The finding "
            "gives the limit, and how far it can be raised."
        ),
        faulty="ulimit -n 256; python train.py",
        fixed="ulimit -n 65536; python train.py",
        limits="Only after a failure. It does not tell a leak from a limit that is too low.",
    ),
    _rule(
        id="limit/locked-memory",
        summary="InfiniBand or mlock, which could not lock memory",
        details="NCCL pins the memory that a network adapter reads. The finding gives the limit.",
        faulty="docker run image torchrun train.py",
        fixed="docker run --ulimit memlock=-1 image torchrun train.py",
        limits="Only after a failure. It has never been tried with InfiniBand.",
    ),
)
