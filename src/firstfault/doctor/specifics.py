"""Say what a message's own names and numbers mean, where its kind says too little."""

from __future__ import annotations

import os
import re
import shlex
from dataclasses import replace

from firstfault.observations.symptom import Symptom
from firstfault.rules import installing, providers, releases, words

_OR = ", or "
_CONDA = re.compile(r"/[^\s:'\"(]*?(?:conda|forge|mamba)\d?(?:/envs/[^/\s]+)?(?=/(?:lib|bin)/)")


def of_symbol(symptom: Symptom, user: str, rest: str) -> Symptom:
    """`rest` is what follows the symbol. NVIDIA names a symbol's version for its library."""
    user = os.path.basename(user) or "A library"
    if found := re.fullmatch(r"__nvJitLink[A-Za-z]+_(\d{2})_(\d{1,2})", symptom.clue or ""):
        major, release = found[1], f"{found[1]}.{found[2]}"
        wheel = f"nvidia-nvjitlink{'-cu12' * (major == '12')}>={release},<{int(major) + 1}"
        return replace(
            symptom,
            meaning=f"{user} needs libnvJitLink.so.{major} of CUDA {release} or later, and an "
            "older one was loaded.",
            advice="Take any older CUDA toolkit out of LD_LIBRARY_PATH, which is searched before "
            f"the wheels. If there is none, upgrade the wheel:\n    pip install '{wheel}'",
        )
    if found := re.match(r",? version (lib[\w+-]+\.so[.\d]*\d)", rest):
        meaning = f"{user} was built against another release of {found[1]} than the one loaded."
        return replace(symptom, meaning=meaning)
    return symptom


def of_version(symptom: Symptom, provider: str) -> Symptom:
    """`provider` is the library that lacks it."""
    version = symptom.clue or ""
    if not version.startswith(("GLIBCXX_", "CXXABI_")):
        return symptom
    gcc = providers.gcc_of(version)
    meaning = words.sentences(
        f"The libstdc++ that was loaded{f', {provider},' if '/' in provider else ''} is too old "
        f"for {os.path.basename(symptom.file or '') or 'the library that uses it'}.",
        f"{version} came with GCC {gcc}." if gcc else None,
    )
    own = _CONDA.match(provider)
    conda = own or _CONDA.match(symptom.file or "")
    wanted = f"conda-forge::libstdcxx-ng{f'>={gcc}' if gcc else ''}"
    command = shlex.join(["conda", "install", *(["--prefix", conda[0]] if conda else []), wanted])
    if own:
        advice = f"Upgrade the environment's libstdc++:\n    {command}"
    elif conda:
        advice = (
            "Give the environment a newer libstdc++, and have it found before the system's:\n"
            f"    {command} && {installing.search_first(f'{conda[0]}/lib')}"
        )
    else:
        advice = f"{symptom.advice} In a conda environment:\n    {command}"
    return replace(symptom, meaning=meaning, advice=advice)


def of_driver(symptom: Symptom, text: str) -> Symptom:
    """PyTorch gives the newest CUDA that the driver serves, and not the one that it needs."""
    found = re.search(r"too old \(found version (\d{4,5})\)", text)
    if symptom.code != "cudaErrorInsufficientDriver" or not found:
        return symptom
    major, minor = int(found[1]) // 1000, int(found[1]) % 1000 // 10
    needs = [f"{n} or later for CUDA {c}" for c, n in releases.LEAST_DRIVER.items() if c > major]
    return replace(
        symptom,
        meaning=f"The NVIDIA driver serves CUDA {major}.{minor}, and PyTorch was built for a "
        "later one. `torch.version.cuda` says which.",
        advice=f"Upgrade the driver{f', to release {_OR.join(needs)}' if needs else ''}. "
        f"Or install a build of PyTorch for CUDA {major}.",
    )
