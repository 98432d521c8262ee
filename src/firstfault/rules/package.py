"""Installed packages that do not fit together."""

from __future__ import annotations

import os
from collections.abc import Iterable
from typing import NamedTuple

from firstfault.findings import Finding, Fix, Severity
from firstfault.observations import package as seen
from firstfault.observations.package import Case, Package
from firstfault.rules import installing, releases, words
from firstfault.rules.installing import install, pinned

_LONGEST_QUOTE = 300


class _Verdict(NamedTuple):
    rule: str
    title: str
    cause: str
    fix: str
    on_paper: Severity = Severity.WARNING  # Where nothing was run.
    if_it_imports: Severity = Severity.NOTE


def judge_packages(cases: Iterable[Case]) -> list[Finding]:
    return list(map(_finding, cases))


def _finding(case: Case) -> Finding:
    fault, verdict = case.fault, _verdict(case.fault)
    severity = verdict.if_it_imports if case.imports else verdict.on_paper
    error = case.error and " ".join(case.error.split())
    if error and len(error) > _LONGEST_QUOTE:
        error = error[: _LONGEST_QUOTE - 3] + "..."
    effect = case.breaks and f"As a result, {case.breaks}."
    return Finding(
        rule=verdict.rule,
        severity=Severity.ERROR if case.has_failed or case.breaks else severity,
        title=verdict.title,
        cause=words.sentences(
            verdict.cause,
            None if isinstance(fault, seen.OtherTorch) else effect,
            f"The failure reads: {error}" if error else "A real load failed." * case.has_failed,
            f"{fault.package.name} can still be imported." if case.imports else None,
        ),
        op=_other_party(fault),
        module=fault.package.name,
        fix=Fix(verdict.fix),
        reproduced=True if case.has_failed else None,
        evidence={
            "file": fault.file,
            "package": fault.package.name,
            "version": fault.package.version,
            "installer": fault.package.installer.tool,
        },
    )


def _other_party(fault: seen.PackageFault) -> str | None:
    """Where changing that one mends all, several faults are one finding."""
    if isinstance(fault, seen.Unmet):
        return fault.name
    return "numpy" if isinstance(fault, seen.OtherNumpy) else None


def _verdict(fault: seen.PackageFault) -> _Verdict:
    match fault:
        case seen.Unmet():
            return _unmet(fault)
        case seen.Collision():
            return _collision(fault)
        case seen.Incomplete():
            return _incomplete(fault)
        case seen.OtherNumpy():
            return _numpy(fault)
        case seen.OtherVariant() if not fault.requires:
            return _variant(fault)
        case seen.OtherTorch():
            return _torch(fault)
        case seen.FailedImport():
            return _import(fault)
    raise TypeError(f"no rule judges {type(fault).__name__}")


def _unmet(fault: seen.Unmet) -> _Verdict:
    package, found, wanted = fault.package, fault.found, fault.name + fault.specifier
    installer = (found or package).installer
    if found is None:
        return _Verdict(
            "package/requirement",
            f"{package} requires {wanted}, which is not installed",
            f"The metadata of {package.name} lists it, and no installer has a record of it.",
            installing.fix("Install it", [install(installer, wanted)], installer),
            Severity.NOTE,  # People leave out what they do not use, such as CUDA's libraries.
        )
    cause = f"The metadata of {package.name} asks for {wanted}."
    if not fault.is_stated:
        cause = f"The code of {package.name} is for {wanted}, though its metadata does not say so."
    fix = installing.fix(
        f"Install a release of {found.name} that suits all that require it",
        [install(installer, found.name + fault.agreed)],
        installer,
    )
    if fault.objector:
        cause += f" No release of {found.name} suits both it and {fault.objector}."
    if fault.objector or found.name in ("torch", "pytorch"):
        fix = _release_that_fits(package, found)
    return _Verdict(
        "package/requirement",
        f"{package} requires {wanted}, and {found.version} is installed",
        cause,
        fix,
        if_it_imports=Severity.WARNING if fault.is_linked else Severity.NOTE,
    )


def _collision(fault: seen.Collision) -> _Verdict:
    kept, others, name = fault.package, fault.others, os.path.basename(fault.file or "")
    if name == "__init__.py":
        name = f"package `{os.path.basename(os.path.dirname(fault.file or name))}`"
    everyone = words.with_and([str(package) for package in (kept, *others)])
    title = f"{everyone} have each installed {name}"
    if fault.holder and fault.holder != kept:
        title = f"{fault.holder} has overwritten the {name} of {kept}"
    more = f" and {words.count(len(fault.files) - 1, 'more file')}" if fault.files[1:] else ""
    whose = f"What is there now is that of {fault.holder}." if fault.holder else None
    removals = [installing.uninstall(other) for other in others]
    # An installer removes one of two records of a name, and which one is not known.
    removals += [installing.uninstall(kept)] * any(other.name == kept.name for other in others)
    severity = Severity.WARNING if fault.loses_gpu else Severity.NOTE
    return _Verdict(
        "package/collision",
        title,
        words.sentences(
            f"The records of {everyone} list {fault.file}{more}, with different contents.",
            whose,
            "No installer warns of that, and removing one of them deletes the file for all.",
        ),
        installing.fix(
            f"Keep only {kept}, and put its files back",
            [*removals, installing.reinstall(kept)],
            kept.installer,
        ),
        severity,
        severity,
    )


def _incomplete(fault: seen.Incomplete) -> _Verdict:
    package, names = fault.package, [os.path.basename(file) for file in fault.files]
    severity = Severity.WARNING if fault.is_gutted else Severity.NOTE
    return _Verdict(
        "package/incomplete",
        f"{package} is listed as installed, and its {names[0]} is gone",
        f"Its record lists {words.some(fault.files)}, which cannot be found. That happens when "
        "another package that had the same file is removed, or an installation is cut short.",
        installing.fix("Put its files back", [installing.reinstall(package)], package.installer),
        severity,
        severity,
    )


def _numpy(fault: seen.OtherNumpy) -> _Verdict:
    package, numpy, stale = fault.package, fault.numpy, (fault.package, *fault.also)
    if fault.needs_newer:
        return _Verdict(
            "package/abi",
            f"{package} was built for a newer NumPy than {numpy.version}",
            "A compiled module needs at least the NumPy that it was built for.",
            installing.fix(
                "Upgrade NumPy",
                [install(numpy.installer, f"numpy>{numpy.version}{_below_next_major(numpy)}")],
                numpy.installer,
            ),
        )
    names = words.with_and([other.name for other in stale])
    newer = [f"{other.name}>{other.version.partition('+')[0]}" for other in stale]
    if fault.objector:
        sentence = f"{fault.objector} rules NumPy 1 out, so upgrade {names}"
        command = install(package.installer, *newer, upgrade=not package.installer.is_conda)
        fix = installing.fix(sentence, [command], package.installer)
    else:
        command, after = install(numpy.installer, "numpy<2"), f"To keep NumPy 2, upgrade {names}."
        fix = installing.fix("Go back to NumPy 1", [command], numpy.installer, after)
    return _Verdict(
        "package/abi",
        f"{package} was built for NumPy 1, and NumPy {numpy.version} is installed",
        words.sentences(
            fault.file and f"{fault.file} was compiled with NumPy 1's headers.",
            "NumPy 2 changed its C interface, so such a module cannot use it.",
            f"The same holds for {words.with_and([*map(str, fault.also)])}."
            if fault.also
            else None,
        ),
        fix,
    )


def _variant(fault: seen.OtherVariant) -> _Verdict:
    package, torch = fault.package, fault.torch
    ours, theirs = _built_for(package.variant), _built_for(torch.variant)
    cause = "The two come from different builds of PyTorch's packages, and must come from one."
    if fault.library:
        cause = f"{fault.file} links to {fault.library}, which does not come with this PyTorch."
    elif package.variant == "cpu":
        cause = f"The operations of {package.name} fail on any tensor that is on a GPU."
    fix = _fit_to_torch(fault)
    if torch.variant == "cpu":
        fix = words.continued(fix, "To use a GPU, install a CUDA build of PyTorch instead.")
    return _Verdict(
        "package/variant",
        f"{package} is built for {ours}, and {torch} for {theirs}",
        cause,
        fix,
        Severity.NOTE if fault.is_optional else Severity.WARNING,
        Severity.NOTE if fault.is_optional else Severity.WARNING,
    )


def _torch(fault: seen.OtherTorch) -> _Verdict:
    package, torch = fault.package, fault.torch
    lacks = fault.library or (fault.symbol and f"`{fault.symbol}`")
    cause = f"{fault.file} needs {lacks}, which {torch} does not have." if lacks else ""
    if isinstance(fault, seen.OtherVariant):
        devices = _built_for(package.variant), _built_for(torch.variant)
        cause = words.sentences(cause, "It is for {}, and PyTorch for {}.".format(*devices))
    if fault.cxx11_abi is not None:
        cause += f" Unlike it, PyTorch was built with _GLIBCXX_USE_CXX11_ABI={fault.cxx11_abi:d}."
    return _Verdict(
        "package/abi",
        f"{package} was built for another PyTorch than {torch.version}",
        words.sentences(fault.requires and f"It requires torch{fault.requires}.", cause),
        _fit_to_torch(fault),
        Severity.NOTE if fault.is_optional else Severity.WARNING,
        Severity.NOTE if fault.is_optional else Severity.WARNING,
    )


def _import(fault: seen.FailedImport) -> _Verdict:
    package, provider, installer = fault.package, fault.provider, fault.package.installer
    if fault.name and provider is None:
        fix = f"Install the package that has `{fault.name}`."
        if fault.to_install:
            fix = installing.fix("Install it", [install(installer, fault.to_install)], installer)
        return _Verdict(
            "package/import",
            f"{package} imports `{fault.name}`, which is not installed",
            f"{fault.file} imports it as it starts.",
            fix,
        )
    if provider is None:
        return _Verdict(
            "package/import",
            f"{package} cannot be imported",
            f"It fails in {fault.file}. Its requirements are met, and its files show no cause.",
            installing.fix(
                "Start from that message. If a file of it is damaged, this puts it back",
                [installing.reinstall(package)],
                installer,
            ),
        )
    names = dict.fromkeys(other.name for other in (package, provider, *fault.companions))
    names.pop("Python", None)
    title = f"{package} needs `{fault.name}`, which {provider} does not have"
    cause = (
        f"{fault.file} asks for it as it starts. So it was written for another release of "
        f"{provider.name}, though its metadata allows this one."
    )
    if fault.name is None:
        title = f"{package} cannot be imported beside {provider}"
        cause = f"It fails in {fault.file}, and the failure points to {provider.name}."
    return _Verdict(
        "package/import",
        title,
        cause,
        installing.fix(
            f"Upgrade {words.with_and([*names])}",
            [install(installer, *names, upgrade=True)],
            installer,
            f"If there is nothing newer, find the release of {provider.name} that {package.name} "
            "was written for. No index was asked.",
        ),
    )


def _fit_to_torch(fault: seen.OtherTorch) -> str:
    package, torch = fault.package, fault.torch
    if fault.requires or package.name in releases.COMPANIONS:
        return _release_that_fits(package, torch)
    command = installing.rebuild(package)
    return installing.fix(f"Build it again, against {torch}", [command], package.installer)


def _release_that_fits(package: Package, kept: Package) -> str:
    """Of `package`. The other stays as it is."""
    version = releases.companion_of(package.name, kept.version)
    installer, sentence = package.installer, f"Install the {package.name} that goes with {kept}"
    if package.name in releases.COMPANIONS and installer.is_conda != kept.installer.is_conda:
        sentence, installer = f"{sentence}, from the same source", kept.installer
        commands = [installing.uninstall(package)]
    else:
        commands = []
    if version and kept.name == "torch":
        wanted, index = f"{package.name}=={version}", releases.index_of_torch(kept)
        commands.append(install(installer, wanted, replace=True, alone=True, index=index))
    else:  # The installer's resolver knows which release that is.
        is_upgrade = not installer.is_conda
        commands.append(install(installer, package.name, pinned(kept), upgrade=is_upgrade))
    return installing.fix(sentence, commands, installer)


def _below_next_major(numpy: Package) -> str:
    return ",<2" if numpy.version.startswith("1.") and not numpy.version.startswith("1.26") else ""


def _built_for(variant: str | None) -> str:
    if cuda := releases.cuda_of(variant):
        return "CUDA {}.{}".format(*cuda)
    return {"cpu": "the CPU only", "cuda": "CUDA", None: "another device"}.get(
        variant, f"{variant}"
    )
