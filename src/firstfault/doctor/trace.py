"""Read what glibc's loader wrote under `LD_DEBUG=files,libs`."""

from __future__ import annotations

import os
import re
from collections.abc import Iterable
from dataclasses import dataclass, field

from firstfault.observations.library import Route

VARIABLES = {"LD_DEBUG": "files,libs"}
_LINE = re.compile(r" *(\d+):\t *(.*)")
_REQUEST = re.compile(r"file=(.*?) \[\d+\];  (needed|dynamically loaded) by (.*) \[\d+\]")
_MAPPED = re.compile(r"file=(.*?) \[\d+\];  (generating|destroying) link map")
_SEARCH = re.compile(r"search path=(.*)\t\t\((\S+)")
_ROUTES = {"LD_LIBRARY_PATH)": Route.LIBRARY_PATH, "RPATH": Route.RPATH, "RUNPATH": Route.RUNPATH}
# Folders that the loader adds under each one that it was given.
_SUBFOLDER = r"/(glibc-hwcaps/[\w-]+|(tls|x86_64|haswell|avx512_1|aarch64|atomics)(/\w+)*)"


@dataclass(eq=False)
class Request:
    """One attempt to load. Compared by identity: a `dlopen` is its own root, and may be retried."""

    name: str
    requester: str
    is_dlopen: bool
    root: Request | None = None  # The `dlopen` that it is a part of.
    tried: str | None = None
    route: Route = Route.PATH
    path: str | None = None  # None if no file was mapped.
    is_undone: bool = False  # Mapped, and dropped before it had been initialised.
    is_ready: bool = False


@dataclass
class Image:
    """One program, from its start to its end or its `exec`."""

    program: str
    requests: list[Request] = field(default_factory=list)
    library_path: str | None = None
    has_started: bool = False

    @property
    def loaded(self) -> list[Request]:
        return [request for request in self.requests if request.path and not request.is_undone]

    @property
    def unmet(self) -> list[Request]:
        """A request for a file that is loaded already, under another name, maps nothing either."""
        files = {os.path.realpath(request.path or "") for request in self.loaded}
        return [
            request
            for request in self.requests
            if request.path is None
            if os.path.realpath(request.tried or request.name) not in files
        ]


def parse(lines: Iterable[str]) -> list[Image]:
    """The lines of one file. Forked children go on writing to their parent's."""
    images: list[Image] = []
    pending: dict[str, Request] = {}
    by_path: dict[str, Request] = {}
    for found in filter(None, map(_LINE.match, lines)):
        pid, text = found.groups()
        request = pending.get(pid)
        if asked := _REQUEST.fullmatch(text):
            name, how, requester = asked.groups()
            is_dlopen = how != "needed"
            is_of_program = not is_dlopen and requester not in by_path
            if not images or (is_of_program and images[-1].has_started):
                images.append(Image(requester))
                by_path, request = {}, None
            pending[pid] = Request(name, requester, is_dlopen)
            pending[pid].root = pending[pid] if is_dlopen else request and request.root
            images[-1].requests.append(pending[pid])
        elif request is None:
            continue
        elif mapped := _MAPPED.fullmatch(text):
            if mapped[2] == "generating" and mapped[1] == request.name:
                request.path = request.tried or request.name
                by_path[request.path] = request
            elif mapped[2] == "destroying" and mapped[1] in by_path:
                by_path[mapped[1]].is_undone = not by_path[mapped[1]].is_ready
        elif text.startswith("calling init: "):
            by_path.get(text.partition(": ")[2], Request("", "", False)).is_ready = True
        elif text.startswith("trying file="):
            request.tried = text.partition("=")[2]
        elif text.startswith("search cache="):
            request.route = Route.CACHE
        elif searched := _SEARCH.match(text):
            request.route = _ROUTES.get(searched[2], Route.DEFAULT)
            if request.route is Route.LIBRARY_PATH and images[-1].library_path is None:
                images[-1].library_path = _as_given(searched[1])
        elif text.startswith("transferring control: "):
            images[-1].has_started = True
    return images


def _as_given(search_path: str) -> str:
    folders = search_path.split(":")
    given = set(folders)
    return ":".join(
        folder
        for folder in dict.fromkeys(folders)
        if not any(
            re.fullmatch(_SUBFOLDER, folder[len(other) :])
            for other in given
            if folder.startswith(other)
        )
    )
