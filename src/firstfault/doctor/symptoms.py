"""Recognise native errors in what a program printed or raised."""

from __future__ import annotations

import os
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace

from firstfault.doctor import known_messages, specifics, tracebacks, vendor_codes
from firstfault.doctor.tracebacks import Raised
from firstfault.observations.package import Failure
from firstfault.observations.symptom import Symptom, Topic
from firstfault.rules.device import advice_for

MOST = 12
_COLOUR = re.compile(r"\x1b\[[\d;]*[A-Za-z]")
_MOST_LINES = 1000  # A cap on time, for a log that repeats one error without end.
_LONGEST_LAST = 2000
_LOOK_BACK = 1500
_NAME = r"[^\s:'\"`,()]{1,300}"


def _of_loader(title: str, meaning: str, advice: str, topic: Topic = Topic.LIBRARY) -> Symptom:
    return Symptom(
        source="the loader",
        title=title,
        meaning=meaning,
        advice=advice,
        topic=topic,
        rule="library/load-failure",
    )


_NOT_FOUND = _of_loader(
    "{clue} was not found",
    "No file of exactly that name, built for this machine, is in the folders that are searched.",
    "Install that release of the library, or put its folder on LD_LIBRARY_PATH before the start.",
)
_NO_VERSION = _of_loader(
    "the symbol version {clue} was not found",
    "The library that was loaded is older than the one that its user was built against.",
    "Make a newer copy the first that is found, or install a build made for an older system.",
)
_NO_SYMBOL = _of_loader(
    "the symbol {clue} is undefined",
    "A library was built against another release, or another C++ ABI, of one that it uses.",
    "Rebuild it against what is installed, or install matching releases of the two.",
)
_OPTIONAL_OF_NCCL = Symptom(
    source="the loader",
    title="NCCL went on without {clue}, which is no error",
    meaning="NCCL tries optional plug-ins as it starts, and logs each absent one as INFO.",
    advice="Nothing is needed, unless your cluster's network calls for that plug-in. If the "
    "program failed, the cause is in another line.",
    is_harmless=True,
)
# Where a pattern has no `clue`, the loader has put the file's name just before it.
_PATTERNS = {
    r": cannot open shared object file": _NOT_FOUND,
    r"Unable to load any of \{(?:[\w.]{1,80}, ){0,8}?"
    r"(?P<clue>lib\w{1,60}\.so\.\d+)[,}]": _NOT_FOUND,
    rf"Library (?P<clue>{_NAME}) is not found or cannot be loaded": _NOT_FOUND,
    rf": undefined symbol: (?P<clue>{_NAME})": _NO_SYMBOL,
    rf": symbol (?P<clue>{_NAME}),? version \S+ not defined in file": _NO_SYMBOL,
    r": version \W(?P<clue>[\w.]{1,80})\W not found(?: \(required by (?P<file>[^)\n]+)\))?": (
        _NO_VERSION
    ),
    r": cannot enable executable stack": _of_loader(
        "{clue} asks for an executable stack",
        "From glibc 2.41 on, the loader refuses that to a library that is loaded after the start.",
        "Upgrade the library, or clear the flag with `patchelf --clear-execstack`.",
    ),
    r": wrong ELF class": _of_loader(
        "{clue} is built for another word size",
        "A 32-bit library cannot be loaded into a 64-bit process, nor the other way round.",
        "Install the build for this architecture.",
    ),
    r": (?:invalid ELF header|file too short|ELF load command|cannot read file data)": _of_loader(
        "{clue} is not a whole ELF file",
        "It was cut short, or is something else under that name, such as a Git LFS pointer.",
        "Download or install it again.",
    ),
    r": cannot allocate memory in static TLS block": _of_loader(
        "{clue} found no room for its thread-local storage",
        "It needs space that is set aside when a process starts, and earlier libraries took it.",
        "Import it before the others, or name it in LD_PRELOAD.",
        Topic.STATIC_TLS,
    ),
    r": failed to map segment from shared object": _of_loader(
        "{clue} could not be mapped",
        "Its folder is mounted `noexec`, as /tmp often is, or the address space is used up.",
        "Unpack it to another folder (`-Djava.io.tmpdir` in Java), or raise `ulimit -v`.",
    ),
    r": CPU ISA level is lower than required": _of_loader(
        "{clue} was built for a newer CPU",
        "It records an x86-64 level that this CPU does not reach.",
        "Install a build for an older level, or have the hypervisor pass the host's CPU through.",
    ),
    r"no (?P<clue>[\w.+-]{1,200}) in java\.library\.path": replace(
        _NOT_FOUND,
        source="Java",
        title="Java did not find the library {clue}",
        meaning="`System.loadLibrary` looks in java.library.path only, and never inside a JAR.",
        advice="Add the library's folder with `-Djava.library.path`.",
    ),
    r"MKL FATAL ERROR: Cannot load (?P<clue>libmkl\w+\.so(?:\.\d+)?)": replace(
        _NOT_FOUND,
        source="MKL",
        title="MKL could not load its part {clue}",
        meaning="MKL loads its kernels from beside the path by which it was itself opened.",
        advice="Keep all of MKL's files together, and put that folder on LD_LIBRARY_PATH.",
    ),
    r"OMP: Error #15: Initializing (?P<clue>[\w.+-]+)": replace(
        _NOT_FOUND,
        source="OpenMP",
        title="a second OpenMP runtime, {clue}, was started",
        meaning="Intel's and LLVM's runtimes end the process when they find another copy running.",
        advice="Install builds that share one runtime, such as all from one package channel.",
    ),
    r"(?P<clue>cuDNN) version incompatibility": replace(
        _NOT_FOUND,
        source="PyTorch",
        title="PyTorch loaded another cuDNN than it was built with",
        meaning="A cuDNN from outside the environment was found before the one that came with it.",
        advice="Take the other cuDNN's folder out of LD_LIBRARY_PATH.",
    ),
    r"(?P<clue>Torch not compiled with CUDA enabled)": Symptom(
        source="PyTorch",
        title="PyTorch was built without CUDA",
        meaning="The program asked for a GPU, and the installed build is for the CPU only.",
        advice="Install a CUDA build, or run the program on the CPU.",
        topic=Topic.DEVICE,
    ),
    r"(?P<clue>Illegal instruction|SIGILL\b)": Symptom(
        source="the kernel",
        title="a process died of an illegal instruction",
        meaning="Most often a library was built for CPU extensions that this machine lacks.",
        advice="For a Python program, `firstfault run` names the library and the instruction.",
        topic=Topic.CPU,
        rule="crash/signal",
    ),
}


_OF_OTHERS = {
    **known_messages.OF_LIMITS,
    **known_messages.OF_NCCL,
    **known_messages.OF_DEVICES,
    **known_messages.OF_PACKAGES,
}


def recognise(
    text: str, *, mkl_is_loaded: bool = False, raised: Sequence[Raised] | None = None
) -> list[Symptom]:
    """In the order of the text, each once. `raised` stands in for tracebacks that it leaves out."""
    text = _COLOUR.sub("", text)
    raised = tracebacks.find(text) if raised is None else raised
    placed = [
        *_messages(text),
        *_of_others(text, _OF_OTHERS, raised),
        *vendor_codes.find(text, mkl_is_loaded=mkl_is_loaded),
    ]
    for source, vague in known_messages.VAGUE.items():
        if all(symptom.source != source for _, symptom in placed):
            lines = {text.rfind("\n", 0, place) for place, _ in placed[:_MOST_LINES]}
            found = _of_others(text, vague, raised)
            placed += [pair for pair in found if text.rfind("\n", 0, pair[0]) not in lines]
    first: dict[tuple[str, str], Symptom] = {}
    for place, symptom in sorted(placed, key=lambda pair: pair[0]):
        # CUDA's runtime and its driver have a name each for one error.
        what = str(symptom.number) if symptom.code else symptom.title
        if (symptom.source, what) not in first:
            failure = tracebacks.failure_at(place, raised)
            first[symptom.source, what] = replace(
                specifics.of_driver(symptom, text), failure=failure
            )
    start, failure = tracebacks.root_failure(raised) or (0, None)
    is_known = any(place >= start for place, _ in placed) or any(
        re.search(pattern, failure.message if failure else "")
        for pattern in known_messages.VAGUE["NumPy"]  # Its reason comes before the traceback.
    )
    if failure and failure.importing and not is_known:
        unknown = _filled(known_messages.FAILED_IMPORT, {}, failure)
        first["Python", ""] = replace(unknown, failure=failure)
    return list(first.values())[:MOST]


def last_words(text: str) -> str:
    """A log's last exception, or else its last line."""
    text = _COLOUR.sub("", text)
    messages = [one.message for one in tracebacks.find(text) if one.message]
    return (messages or text.strip().splitlines() or [""])[-1].strip()[:_LONGEST_LAST]


def _of_others(
    text: str, patterns: Mapping[str, Symptom], raised: Sequence[Raised]
) -> Iterator[tuple[int, Symptom]]:
    for pattern, template in patterns.items():
        if found := re.search(pattern, text):
            groups = {name: value for name, value in found.groupdict().items() if value}
            failure = tracebacks.failure_at(found.start(), raised)
            yield found.start(), _filled(template, groups, failure)


def _filled(template: Symptom, groups: Mapping[str, str], failure: Failure | None) -> Symptom:
    modules = map(tracebacks.module_of, reversed(failure.files if failure else ()))
    tops = (module.partition(".")[0] for module in modules if module)
    package = next((top for top in tops if top not in ("numpy", "google")), "a package")
    clue = groups["clue"].lower() if "clue" in groups else template.clue
    values = {**groups, "package": package, "clue": clue}
    if "major" in groups:
        framework = "paddle" if template.source == "Paddle" else "torch"
        values["build"] = advice_for(framework, (int(groups["major"]), int(groups["minor"])))
    advice = template.advice.format(**values).replace("a package", "that package")
    return replace(template, title=template.title.format(**values), advice=advice, clue=clue)


def _messages(text: str) -> Iterator[tuple[int, Symptom]]:
    for pattern, template in _PATTERNS.items():
        for found in re.finditer(pattern, text):
            before = text[max(0, found.start() - _LOOK_BACK) : found.start()].rpartition("\n")[2]
            *earlier, subject = map(_file_name, before.split(": "))
            groups = found.groupdict()
            clue = groups.get("clue") or os.path.basename(subject)
            files = [*reversed(earlier), subject] if template is _NOT_FOUND else [subject]
            file = groups.get("file") or next((name for name in files if "/" in name), None)
            if clue and template is _NOT_FOUND and "NCCL INFO" in before:
                title = _OPTIONAL_OF_NCCL.title.format(clue=clue)
                yield found.start(), replace(_OPTIONAL_OF_NCCL, title=title)
            elif clue:
                symptom = replace(template, title=template.title.format(clue=clue), clue=clue)
                missing = groups.get("clue", subject) if template is _NOT_FOUND else None
                symptom = replace(symptom, file=file, missing=missing)
                if template is _NO_SYMBOL:
                    rest = text[found.end("clue") : found.end("clue") + _LOOK_BACK]
                    symptom = specifics.of_symbol(symptom, subject, rest)
                elif template is _NO_VERSION:
                    symptom = specifics.of_version(symptom, subject)
                yield found.start(), symptom


def _file_name(field: str) -> str:
    """The end of a field, without what a logger or a traceback put in front."""
    field = field.strip()
    if field.startswith(("/", "./", "../")) and os.path.exists(field):
        return field  # It may hold spaces.
    word = re.split(r"[\s'\"`(\[]", field)[-1]
    return re.sub(r"^\w+=", "", word)
