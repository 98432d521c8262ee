"""Native libraries that do not load, or load the wrong thing."""

from __future__ import annotations

import itertools
import os
import shlex
from collections.abc import Iterable, Sequence
from dataclasses import asdict
from enum import Enum
from typing import Any, NamedTuple

from firstfault.findings import Finding, Fix, Severity
from firstfault.observations import library as seen
from firstfault.observations.library import Route, Sighting
from firstfault.rules import installing, providers, words

_MOST_FOLDERS = 4
_MOST_KEPT = 40  # Of each list in the evidence.
_LONGEST_SYMBOL = 200
_LONG_STRING = "std::__cxx11::basic_string<char, std::char_traits<char>, std::allocator<char> >"


class _Verdict(NamedTuple):
    rule: str
    title: str
    cause: str
    fix: str
    subject: str | None = None  # Findings of one rule about one subject are one finding.
    severity: Severity = Severity.ERROR


def judge_libraries(sightings: Iterable[Sighting]) -> list[Finding]:
    groups: dict[tuple[str, str], list[tuple[Sighting, _Verdict]]] = {}
    for sighting in sightings:
        verdict = _verdict(sighting)
        key = (verdict.rule, verdict.subject or sighting.fault.file)
        groups.setdefault(key, []).append((sighting, verdict))
    return [_finding(group) for group in groups.values()]


def _finding(group: list[tuple[Sighting, _Verdict]]) -> Finding:
    sighting, verdict = min(
        group,
        key=lambda pair: (
            not pair[0].is_loaded,
            list(Severity).index(pair[1].severity),
            not pair[0].reproduced,
        ),
    )
    fault = sighting.fault
    others = list(dict.fromkeys(s.fault.file for s, _ in group if s.fault.file != fault.file))
    tried = words.with_and([_base(name) for name in sighting.tried_on])
    packages = {file: str(package) for file, package in sighting.owners}
    return Finding(
        rule=verdict.rule,
        severity=verdict.severity if sighting.is_loaded else Severity.NOTE,
        title=verdict.title,
        cause=words.sentences(
            verdict.cause,
            fault.loaded_by and f"{_base(fault.file)} is loaded by {fault.loaded_by}.",
            *_ownership(sighting),
            f"The same holds for {words.some([_base(o) for o in others])}." if others else None,
            "The real loader failed in this way." if sighting.reproduced else None,
            f"With the fix, a test load of {tried} works." if tried else None,
            sighting.failed_import and f"A test of `import {sighting.failed_import}` failed.",
            None
            if sighting.is_loaded
            else "It may be optional: nothing is known to load it every time.",
        ),
        op=verdict.subject,
        module=_base(fault.file),
        fix=_fix(sighting, verdict),
        reproduced=sighting.reproduced,
        evidence=_plain({**asdict(fault), "also": others, "packages": packages}),
    )


def _ownership(sighting: Sighting) -> list[str]:
    files: dict[str, list[str]] = {}
    for file, package in sighting.owners:
        files.setdefault(str(package), []).append(_base(file))
    return [f"{name} installed {words.with_and(names)}." for name, names in files.items()]


def _fix(sighting: Sighting, verdict: _Verdict) -> Fix:
    command = None if sighting.fix_verified else providers.package_fix(sighting)
    return Fix(command) if command else Fix(verdict.fix, sighting.fix_verified)


def _plain(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_plain(item) for item in value[:_MOST_KEPT]]
    return value.value if isinstance(value, Enum) else value


def _verdict(sighting: Sighting) -> _Verdict:
    match fault := sighting.fault:
        case seen.Unresolved():
            return _unresolved(fault, sighting.folders)
        case seen.Displaced():
            return _displaced(fault)
        case seen.Twins():
            return _twins(fault)
        case seen.OpenMpRuntimes():
            return _openmp(fault)
        case seen.MissingSymbols():
            return _symbols(fault)
        case seen.MissingVersions():
            return _versions(fault)
        case seen.WrongMachine():
            return _machine(fault)
        case seen.ExecutableStack():
            return _stack(fault)
        case seen.NeedsNewerCpu():
            return _newer_cpu(fault)
        case seen.Corrupt():
            return _corrupt(fault)
    raise TypeError(f"no rule judges {type(fault).__name__}")


def _unresolved(fault: seen.Unresolved, folders: Sequence[str]) -> _Verdict:
    # Only a file that lists a library is known to need it.
    is_listed = fault.file != seen.UNKNOWN_FILE
    asker, verb = (fault.file, "needs") if is_listed else (fault.file.capitalize(), "asks for")
    needs = f"{_base(fault.file)} {verb} {fault.name}"
    cause = words.sentences(
        f"{asker} {verb} {fault.name}.",
        _searched(fault.searched) or "No such file exists.",
        fault.dead_link and "{} is a link to {}, which does not exist.".format(*fault.dead_link),
    )
    if fault.exact:
        copy = fault.exact[0]
        if copy.loaded_later:
            title, fix = "is loaded after it", f"Load {copy.file} before {_base(fault.file)}."
        elif copy.folder is None:
            title = "lies where the loader does not look"
            fix = (
                f"Load {copy.file} first, or add its folder to the run path of {_base(fault.file)}."
            )
        else:
            title = "is installed where the loader does not look"
            what = (
                "its folder, and those of the others that are needed,"
                if folders[1:]
                else "its folder"
            )
            path = ":".join(folders) or copy.folder
            fix = f"Put {what} on the search path before the start:\n{_export(path)}"
        inherited = f"The RUNPATH of {fault.runpath_of} leads there, but RUNPATH is not inherited."
        cause = words.sentences(
            cause,
            f"It is at {copy.file}.",
            fault.runpath_of and inherited,
            f"{fault.near[0].file} has another name, and does not serve." if fault.near else None,
        )
        return _Verdict("library/unreachable", f"{needs}, which {title}", cause, fix, fault.name)
    if fault.near:
        copy = fault.near[0]
        there = " and ".join(near.file for near in fault.near[:2])
        cause += f" What is there instead: {there}. The loader takes only the exact name."
        name = _base(copy.file) if copy.name == fault.name else copy.name
        title = f"{needs}, but what is there is {name}"
        if name == fault.name:
            title = f"{needs}, and the file of that name has no soname"
        return _Verdict("library/soname", title, cause, _near_miss_fix(fault), fault.name)
    cause += " No other release of it was found."
    fix = f"Install the package that provides {_base(fault.name)}."
    return _Verdict("library/missing", f"{needs}, which was not found", cause, fix, fault.name)


def _near_miss_fix(fault: seen.Unresolved) -> str:
    copy, user = fault.near[0], _base(fault.file)
    if copy.name == fault.name and copy.folder:
        link = shlex.join(["ln", "-sf", _base(copy.file), f"{copy.folder}/{fault.name}"])
        return f"That file is the right library without its link. Make the link:\n    {link}"
    if copy.name == fault.name:
        return f"Link {fault.name} with `-Wl,-soname,{fault.name}`, so that it answers once loaded."
    if copy.name.startswith(f"{fault.name}."):
        if fault.file == seen.UNKNOWN_FILE:
            return f"Use a build of whatever asks for {fault.name} that asks for {copy.name}."
        command = shlex.join(["patchelf", "--replace-needed", fault.name, copy.name, user])
        return f"Use a build of {user} that was linked against {copy.name}, or:\n    {command}"
    return (
        f"Install the release that provides {fault.name}, or a build of {user} for {copy.name}. "
        "A link from one name to the other would join two different ABIs."
    )


def _searched(steps: Sequence[tuple[Route, str]]) -> str | None:
    parts = []
    for route, group in itertools.groupby(steps, key=lambda step: step[0]):
        folders = list(dict.fromkeys(folder for _, folder in group))
        shown = ", ".join(folders[:_MOST_FOLDERS]) + (", ..." if folders[_MOST_FOLDERS:] else "")
        is_plain = route in (Route.CACHE, Route.DEFAULT)
        parts.append(route.value if is_plain else f"{route.value} ({shown})")
    return f"It was looked for in: {'; '.join(parts)}." if parts else None


def _displaced(fault: seen.Displaced) -> _Verdict:
    user, intended = _base(fault.file), fault.intended
    lacks = (
        f"It lacks {_symbol_list(fault.lacking, fault.clues)}, which {user} needs."
        if fault.lacking
        else None
    )
    severity = Severity.ERROR if fault.lacking and fault.order_is_known else Severity.WARNING
    cause = f"{fault.file} needs {fault.name} and comes with {intended.file}."
    if fault.route not in (Route.LIBRARY_PATH, Route.PRELOAD, Route.CACHE, Route.DEFAULT):
        first = fault.first_user or fault.used
        when = "But" if fault.order_is_known else f"If {first} is loaded first,"
        loaded = f", loaded for {first}," if fault.first_user and fault.order_is_known else ""
        cause += (
            f" {when} {fault.used}{loaded} already holds that soname, and the loader hands over "
            "that other build."
        )
        fix = (
            f"Use releases that share one build of {fault.name}, or give each build its own soname."
        )
        title = f"two different builds of {fault.name} compete for one process"
        return _Verdict(
            "library/duplicate", title, words.sentences(cause, lacks), fix, fault.name, severity
        )
    if fault.route is Route.PRELOAD:
        fix = f"Take {fault.used} out of LD_PRELOAD."
    elif fault.route is Route.LIBRARY_PATH:
        fix = f"Take {fault.used_folder} out of LD_LIBRARY_PATH."
    elif intended.folder and not fault.first_user:
        fix = f"Give {user} a run path to its copy, or put that first:\n{_export(intended.folder)}"
    else:
        fix = f"Load {intended.file} first."
    cause += f" The loader takes {fault.used} instead, through {fault.route.value}."
    if intended.name != fault.name:
        cause += (
            f" The bundled file is named {intended.name}, so it never answers to {fault.name}: "
            f"changing its version changes nothing, and without the outside copy {user} fails."
        )
        fix = f"Use a build of {user} that was linked against {intended.name}."
    source = "a system copy" if fault.route in (Route.CACHE, Route.DEFAULT) else None
    title = (
        f"the bundled {_base(intended.file)} is shadowed by "
        f"{source or f'a copy from {fault.route.value}'}"
    )
    return _Verdict(
        "library/shadowed", title, words.sentences(cause, lacks), fix, fault.name, severity
    )


def _twins(fault: seen.Twins) -> _Verdict:
    return _Verdict(
        "library/duplicate",
        f"two different builds of {fault.name} compete for one process",
        f"{fault.file} and {fault.other} differ and have one soname. Whatever asks for "
        f"{fault.name} gets the one that was loaded first.",
        "Keep one of the two.",
        fault.name,
        Severity.WARNING,
    )


def _openmp(fault: seen.OpenMpRuntimes) -> _Verdict:
    names = f"{_base(fault.file)} and {_base(fault.other)}"
    user = f" {fault.other_loaded_by} loads {_base(fault.other)}." if fault.other_loaded_by else ""
    kind, effect = "Intel's or LLVM's", "If both start, the second ends the process with Error #15."
    if fault.are_gnu or fault.tolerated:
        kind = "GNU's" if fault.are_gnu else kind
        effect = "Each keeps its own threads, and a limit set in one does not hold in the other."
    return _Verdict(
        "library/openmp",
        f"two OpenMP runtimes, {names}, can meet in one process",
        f"{fault.file} and {fault.other} are both {kind} OpenMP runtime. {effect}{user}",
        "Install builds that share one runtime, such as all from one package channel.",
        names,
        Severity.NOTE if fault.tolerated else Severity.WARNING,
    )


def _symbols(fault: seen.MissingSymbols) -> _Verdict:
    user, first, twin = _base(fault.file), _short(fault.symbols[0]), fault.abi_twin
    needed = _symbol_list(fault.symbols, fault.mangled)
    cause = f"{fault.file} needs {needed}, which no loaded library defines."
    if twin:
        theirs, ours = (0, 1) if twin.wants_cxx11 else (1, 0)
        return _Verdict(
            "library/symbol",
            f"{user} and {_base(twin.library)} were built for different C++ ABIs",
            f"{cause} {twin.library} has `{_short(twin.symbol)}`: the same function, compiled with "
            f"_GLIBCXX_USE_CXX11_ABI={theirs}, where {user} was compiled with {ours}.",
            f"Rebuild {user} with `-D_GLIBCXX_USE_CXX11_ABI={theirs}`, or get such a build.",
        )
    fix = f"Rebuild {user}, linking it to the library that defines the symbol."
    if fault.expected_in:
        cause += (
            f" It most likely belongs to {fault.expected_in}{_through(fault.route)}, which would "
            f"then be another release than the one that {user} was built against."
        )
        fix = f"Install matching releases of {user} and {_base(fault.expected_in)}."
    if fault.defined_in:
        cause += f" {fault.defined_in} has it, and is not loaded."
    name = first.partition("(")[0] or first
    return _Verdict("library/symbol", f"{user} needs the undefined symbol `{name}`", cause, fix)


def _versions(fault: seen.MissingVersions) -> _Verdict:
    user, version = _base(fault.file), fault.versions[-1]
    newest = f" Its newest of that series is {fault.newest}." if fault.newest else ""
    cause = (
        f"{fault.file} needs the symbol version {', '.join(fault.versions[-3:])} of {fault.name}. "
        f"The loader takes {fault.provider}{_through(fault.route)}, which lacks it.{newest}"
    )
    if fault.defined_in:
        cause += f" {fault.defined_in} has it."
        preload = shlex.quote(os.path.abspath(fault.defined_in))
        fix = f"Have that one loaded first:\n    export LD_PRELOAD={preload}"
    elif version.startswith("GLIBC_"):
        fix = f"Install a build of {user} for an older Linux, or move to a newer system image."
    else:
        fix = f"Install a {fault.name} that has {version}, or rebuild {user} against this one."
    title = f"{user} needs {version}, which the loaded {fault.name} lacks"
    return _Verdict("library/symbol-version", title, cause, fix, fault.provider)


def _machine(fault: seen.WrongMachine) -> _Verdict:
    host = fault.host_machine
    cause = f"{fault.file} is for the {fault.machine} architecture, and this machine is {host}."
    if fault.needed_by:
        cause += f" {fault.needed_by} needs it; the loader passes over it, and finds no other."
    return _Verdict(
        "library/architecture",
        f"{_base(fault.file)} is built for {fault.machine}, not for {fault.host_machine}",
        cause,
        f"Install the build for {fault.host_machine}.",
        fault.machine,
    )


def _stack(fault: seen.ExecutableStack) -> _Verdict:
    verdict = _Verdict(
        "library/executable-stack",
        f"{_base(fault.file)} asks for an executable stack, which glibc {fault.glibc} refuses",
        f"{fault.file} does not mark its stack as data only. From glibc 2.41 on, `dlopen` of such "
        "a library fails with `cannot enable executable stack`.",
        "Upgrade it, or link it with `-z noexecstack`. Unless it runs code on the stack, this "
        f"does too:\n    {shlex.join(['patchelf', '--clear-execstack', fault.file])}",
    )
    if fault.refused:
        return verdict
    return verdict._replace(
        title=f"{_base(fault.file)} asks for an executable stack, which newer systems refuse",
        cause=f"{verdict.cause} It is granted here, with glibc {fault.glibc}.",
        subject="executable stack",
        severity=Severity.NOTE,
    )


def _newer_cpu(fault: seen.NeedsNewerCpu) -> _Verdict:
    return _Verdict(
        "cpu/missing-feature",
        f"{_base(fault.file)} needs an x86-64-v{fault.level} CPU",
        f"{fault.file} records that it needs level v{fault.level}, and CPUID does not list "
        f"{', '.join(fault.absent)}. The loader refuses it.",
        f"Install a build of {_base(fault.file)} for an older CPU.",
        f"x86-64-v{fault.level}",
    )


def _corrupt(fault: seen.Corrupt) -> _Verdict:
    needed = f" {fault.needed_by} needs it, and the search ends there." if fault.needed_by else ""
    return _Verdict(
        "library/corrupt",
        f"{_base(fault.file)} is corrupt, or is not what its name says",
        f"{fault.file} {fault.problem}.{needed}",
        "Download or install it again.",
    )


def _symbol_list(readable: Sequence[str], all_of_them: Sequence[str]) -> str:
    return words.some([_short(readable[0]), *all_of_them[1:]])


def _short(symbol: str) -> str:
    symbol = symbol.replace(_LONG_STRING, "std::__cxx11::string")
    return symbol if len(symbol) <= _LONGEST_SYMBOL else symbol[: _LONGEST_SYMBOL - 3] + "..."


def _through(route: Route | None) -> str:
    return f" (found through {route.value})" if route and route is not Route.PATH else ""


def _export(folder: str) -> str:
    return f"    {installing.search_first(folder)}"


def _base(file: str) -> str:
    return os.path.basename(file)
