"""Which line of the user's own code is running."""

from __future__ import annotations

import itertools
import linecache
import os
import sys
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from types import CodeType, FrameType, FunctionType, TracebackType
from typing import Any, NamedTuple

from firstfault.findings import Location
from firstfault.watched.muting import without_warnings

OURS = os.path.dirname(os.path.dirname(os.path.abspath(__file__))) + os.sep
_STANDARD_LIBRARY = os.path.dirname(os.__file__) + os.sep
_INSTALLED = (f"{os.sep}site-packages{os.sep}", f"{os.sep}dist-packages{os.sep}")
_MOST_SITES = 50_000  # Programs that generate code would otherwise grow the table for ever.
_LONGEST_SOURCE = 400  # A cap for generated code: four times what a formatter allows.
_MOST_CALLERS = 3  # A layer in a block in a model, and the line that builds that.
_HASHED_NAME = 55  # With its `.py`.
_OPTIMISED = 1  # inspect.CO_OPTIMIZED: a function, and not a module or a class body.

USER, LIBRARY, PLUMBING = range(3)

_plumbing = [OURS]
_owners: dict[str, int] = {}
_sites: dict[tuple[int, int], Site] = {}
_cells: dict[str, str] = {}  # The file name under which each is compiled.
_numbers = itertools.count(1)
_root = ""

Relay = Callable[[Callable[..., Any], Any, Any], Any]
DIRECT: Relay = lambda _relayed, args, kwargs: _relayed(*args, **kwargs)  # noqa: E731
_RELAY = DIRECT.__code__


class Span(NamedTuple):
    """An expression in a file. Columns count bytes, and are not known before Python 3.11."""

    file: str
    line: int
    end_line: int
    column: int | None = None
    end_column: int | None = None


class Site:
    """One instruction of one function. Cheap to find; turned into a `Location` only when needed."""

    __slots__ = ("_span", "code", "is_users", "line", "number", "offset", "relay")

    def __init__(self, code: CodeType, offset: int, line: int | None) -> None:
        self.code = code
        self.offset = offset
        self.line = line or code.co_firstlineno
        self.number = next(_numbers)
        self.is_users = owner(code.co_filename) == USER
        self.relay: Relay | None = None
        self._span: Span | None = None

    def span(self) -> Span:
        """Equal for the several instructions that can make one call."""
        if self._span is None:
            self._span = Span(self.code.co_filename, self.line, self.line)
            if sys.version_info >= (3, 11) and not is_relay(self.code):
                at = next(itertools.islice(self.code.co_positions(), self.offset // 2, None), None)
                if at and at[0] == self.line:
                    self._span = Span(self.code.co_filename, self.line, at[1] or self.line, *at[2:])
        return self._span

    def whole_line(self) -> Site:
        """For when it is not known which expression on the line is meant."""
        other = Site(self.code, self.offset, self.line)
        other._span = Span(self.code.co_filename, self.line, self.line)
        return other

    def location(self) -> Location:
        span = self.span()
        columns = span[3:] if span.line == span.end_line else (None, None)
        return locate(span.file, span.line, *columns)


def configure(root: str) -> None:
    global _root
    _root = os.path.join(root, "")


def treat_as_plumbing(folder: str) -> None:
    """Never point into this folder, even when the framework is not in site-packages."""
    _plumbing.append(os.path.join(folder, ""))
    _owners.clear()


def owner(file: str) -> int:
    known = _owners.get(file)
    if known is None:
        known = _owners[file] = _classify(file)
    return known


def _classify(file: str) -> int:
    if file.startswith("<"):
        typed_in = file.startswith(("<stdin>", "<ipython-input-", "<python-input-")) or (
            file == "<string>" and sys.argv[:1] == ["-c"]
        )
        return USER if typed_in else PLUMBING
    if file.startswith(tuple(_plumbing)) or _is_generated(file):
        return PLUMBING
    if any(part in file for part in _INSTALLED):
        return LIBRARY
    if file.endswith((".pyx", ".pxd", ".pxi")) and not os.path.exists(file):
        return LIBRARY  # Cython names its source as it was when the wheel was built.
    if file.startswith(_STANDARD_LIBRARY):
        return PLUMBING
    # A console script such as `pytest` only starts the real program.
    return PLUMBING if os.path.dirname(file) == os.path.dirname(sys.executable) else USER


def _is_generated(file: str) -> bool:
    """Inductor names a file in its cache by a hash, and the folder by the start of that."""
    folder, name = os.path.split(file)
    return len(name) == _HASHED_NAME and name[:3] == f"c{os.path.basename(folder)}"


def site_at(code: CodeType, offset: int, line: int | None) -> Site:
    if len(_sites) >= _MOST_SITES:
        drop_relays()
        _sites.clear()
    return _sites.setdefault((id(code), offset), Site(code, offset, line))


def site_of(frame: FrameType) -> Site:
    code, offset = frame.f_code, frame.f_lasti
    return _sites.get((id(code), offset)) or site_at(code, offset, frame.f_lineno)


def user_site(frame: FrameType | None) -> Site | None:
    """The innermost line of the user's; in a program that is all installed, of a library's."""
    fallback = None
    while frame is not None:
        file = frame.f_code.co_filename
        kind = _owners.get(file)
        if kind is None:
            kind = owner(file)
        if kind == USER:
            return site_of(frame)
        if kind == LIBRARY and fallback is None:
            fallback = frame
        frame = frame.f_back
    return site_of(fallback) if fallback else None


def here() -> Site | None:
    return user_site(sys._getframe(1))


def callers(site: Site | None) -> tuple[Site, ...]:
    """The user's other lines that are running, innermost first."""
    lines = map(site_of, filter(is_users, frames_from(sys._getframe())))
    return tuple(itertools.islice((line for line in lines if line is not site), _MOST_CALLERS))


def frames_from(frame: FrameType | None) -> Iterator[FrameType]:
    while frame is not None:
        yield frame
        frame = frame.f_back


def frames_to_keep(frames: Iterable[FrameType]) -> list[FrameType]:
    """Without the innermost, which are ours and hold whatever keeps this list.

    That cycle would keep the program's models and optimizers until the next full collection.
    """
    return list(itertools.dropwhile(lambda f: owner(f.f_code.co_filename) == PLUMBING, frames))


def variables_of(frame: FrameType) -> dict[str, Any]:
    """A copy. Before Python 3.13 the frame would keep one too, and all that is in it alive."""
    snapshot, code = frame.f_locals, frame.f_code
    variables = dict(snapshot)
    is_a_copy = type(snapshot) is dict and code.co_flags & _OPTIMISED
    if is_a_copy and sys.getrefcount(snapshot) <= 3:  # More, if the program has called `locals()`.
        for name in (*code.co_varnames, *code.co_cellvars, *code.co_freevars):
            snapshot.pop(name, None)
    return variables


def is_users(frame: FrameType) -> bool:
    return owner(frame.f_code.co_filename) == USER and not is_relay(frame.f_code)


def traceback_entries(traceback: TracebackType | None) -> list[TracebackType]:
    """Innermost first."""
    entries = []
    while traceback is not None:
        entries.append(traceback)
        traceback = traceback.tb_next
    return entries[::-1]


def user_locations(traceback: TracebackType | None) -> list[Location]:
    """The user's lines in a traceback, innermost first."""
    return [
        site_at(entry.tb_frame.f_code, entry.tb_lasti, entry.tb_lineno).location()
        for entry in traceback_entries(traceback)
        if is_users(entry.tb_frame)
    ]


def location_of(site: Site | None) -> Location | None:
    return site.location() if site else None


def locate(
    file: str, line: int, start_byte: int | None = None, end_byte: int | None = None
) -> Location:
    source = linecache.getline(file, line).rstrip()
    column = end_column = None
    if source and start_byte is not None and end_byte is not None:
        raw = source.encode(errors="replace")
        column, end_column = (len(raw[:n].decode(errors="replace")) for n in (start_byte, end_byte))
    return Location(shown(file), line, source[:_LONGEST_SOURCE] or None, column, end_column)


def shown(path: str) -> str:
    if "IPython" in sys.modules and (cell := _cell_name(path)):
        _cells[cell] = path
        return cell
    return path[len(_root) :] if _root and path.startswith(_root) else path


def _cell_name(path: str) -> str | None:
    """ "In[3]", as a notebook's tracebacks have it."""
    with suppress(AttributeError, TypeError):
        return str(sys.modules["IPython"].get_ipython().compile.format_code_name(path)[1])
    return None


def compiled_cells() -> list[CodeType]:
    """Oldest first. A notebook runs each statement of a cell as code of its own."""
    codes = []
    for path in filter(_cell_name, list(linecache.cache)) if "IPython" in sys.modules else ():
        with suppress(SyntaxError), without_warnings():  # As for `await` outside a function.
            codes.append(compile("".join(linecache.getlines(path)), path, "exec"))
    return codes


def cell_source(name: str) -> str:
    return "".join(linecache.getlines(_cells[name])) if name in _cells else ""


def library_line(file: str, line: int) -> str:
    """A line of an installed package, without the path of the environment."""
    for part in _INSTALLED:
        file = file.rpartition(part)[2]
    return f"{file}:{line}"


def caller(frame: FrameType) -> tuple[Site | None, Relay]:
    """The user's line, and a function that makes a call as if from `frame`'s current line.

    A warning takes its file, line, filters and once-only memory from the calling frame. Were that
    ours, the program's warnings would name our code and silence one another.
    """
    site = _sites.get((id(frame.f_code), frame.f_lasti)) or site_of(frame)
    return site if site.is_users else user_site(frame), site.relay or _relay(site, frame.f_globals)


def _relay(site: Site, namespace: dict[str, Any]) -> Relay:
    code = _RELAY.replace(
        co_filename=site.code.co_filename, co_name=site.code.co_name, co_firstlineno=site.line
    )
    relay = FunctionType(code, namespace)
    module = sys.modules.get(namespace.get("__name__", ""))
    if getattr(module, "__dict__", None) is namespace:  # Any other namespace must be free to go.
        site.relay = relay
    return relay


def drop_relays() -> None:
    """Each keeps its module's variables alive, and with them files that close only at exit."""
    for site in list(_sites.values()):
        site.relay = None


def is_relay(code: CodeType) -> bool:
    return code.co_varnames == _RELAY.co_varnames
