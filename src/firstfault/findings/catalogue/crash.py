"""Processes that die."""

from firstfault.findings.catalogue.rule import Needs, Rule

RULES = (
    Rule(
        id="crash/signal",
        needs=Needs.PROCESS,
        summary="a process that died of SIGSEGV, SIGBUS, SIGFPE, SIGILL or SIGABRT",
        details=(
            "The finding gives the step, the Python line and the native library. It says what lay "
            "at the address that failed: a read-only memory map, a file that shrank, shared memory "
            "that is full, a null pointer or the end of the stack. For SIGILL it gives the "
            "instruction, the CPU extension that it needs, and whether this CPU model should have "
            "that extension. DataLoader workers are covered too."
        ),
        faulty='x = torch.from_numpy(np.load(path, mmap_mode="r")[:32])\nx.clamp_(-1, 1)',
        fixed='x = torch.from_numpy(np.load(path, mmap_mode="r")[:32].copy())\nx.clamp_(-1, 1)',
        limits=(
            "The library and the address are known on Linux on x86-64 only. If the command "
            "still exits with 0, this is a note."
        ),
    ),
    Rule(
        id="crash/killed",
        needs=Needs.PROCESS,
        summary="a process that was ended by SIGKILL",
        details=(
            "SIGKILL comes from the kernel's out-of-memory killer, a scheduler or a person. The "
            "finding gives the step, the last line that was seen and how memory use developed. If "
            "the kernel counted an out-of-memory kill during the run, the finding is "
            "`crash/out-of-memory` instead."
        ),
        limits=(
            "A process cannot react to SIGKILL, so the line is that of the last PyTorch call that "
            "was seen. A very short run may have no step, line or memory figures."
        ),
    ),
    Rule(
        id="crash/exit",
        needs=Needs.DOCTOR,
        summary="a command that failed under doctor, for a cause that no other rule found",
        details=(
            "`doctor -- COMMAND` found nothing in the libraries, packages or limits that accounts "
            "for the failure. The finding quotes the last exception or line, and decodes it if "
            "`explain` knows it."
        ),
        limits="Any status but 0 counts, even where the command means no failure by it.",
    ),
    Rule(
        id="crash/out-of-memory",
        needs=Needs.PROCESS,
        summary="an allocation that failed, or a kill for lack of memory",
        details=(
            "The finding gives the step, the line and the size asked for. It says why that was so "
            "large: a broadcast, a one-hot of a marker, or one long sample. Or it names the "
            "variable that keeps what earlier steps made. It lists what held the rest: parameters, "
            "gradients, optimizer state, activations by layer. If the step is simply too large, it "
            "estimates what a smaller batch, checkpointing and bfloat16 would take."
        ),
        faulty="losses.append(loss)",
        fixed="losses.append(loss.item())",
        limits=(
            "After a kill, it names the holder only if a leak had already been found. No fix is "
            "tested, and the sizes with each remedy are estimates."
        ),
    ),
)
