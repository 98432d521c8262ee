"""See how the program ends: an uncaught exception, a failing exit, or a plain one."""

from __future__ import annotations

import atexit
import functools
import re
import sys
from contextlib import suppress
from types import TracebackType
from typing import Any, NoReturn

from firstfault.errors import FaultError
from firstfault.watched import counters, events, proc, sites, tracebacks
from firstfault.watched.failure_snapshot import FailureSnapshots
from firstfault.watched.process import Process, Shield

_OUT_OF_MEMORY = re.compile(r"out of memory|can't allocate memory|not enough memory|bad_alloc")
_WORKER_KILLED = re.compile(r"\(pid (\d+)\) is killed by signal: Killed")
_SIGKILL = 9  # Windows' `signal` lacks the name.
_LONGEST_MESSAGE = 500  # About six lines of a finding; the traceback shows the whole.
_MOST_WORKERS = 256  # A longer list is data.
_MOST_PLACES = 3  # The line that raised and two callers, as a finding shows them.


class Endings:
    def __init__(self, process: Process) -> None:
        self._process = process
        self._examined: set[tuple[int, str]] = set()
        self._children: list[Any] = []  # Those that ran when an exception went uncaught.
        self._killed_on_purpose: set[int] = set()
        self._ended = False
        self._snapshots = FailureSnapshots(process)
        process.on_fork.append(self._reset)

    def install(self) -> None:
        show_exception, leave = sys.excepthook, sys.exit

        def excepthook(kind: type[BaseException], error: BaseException, trace: Any) -> None:
            with self._process.shield:
                trace = hide_our_frames(error)
            show_exception(kind, error, trace)
            with self._process.shield:
                self.examine(error)

        @functools.wraps(leave)
        def exit(status: Any = None, /) -> NoReturn:
            if status not in (None, 0):
                with self._process.shield:
                    self._failing_exit(status, sys.exc_info()[1])
            leave(status)

        sys.excepthook, sys.exit = excepthook, exit
        atexit.register(self._end)
        self._process.when_imported("traceback", tracebacks.hide_from_formatting)
        self._process.when_imported("threading", self._watch_threads)
        self._process.when_imported("multiprocessing.process", self._watch_children)
        self._process.when_imported("_pytest.runner", self._watch_pytest)

    def _reset(self) -> None:
        self._ended, self._children = False, []

    def _watch_pytest(self) -> None:
        """pytest catches every exception, and asks this whether it is a test's real failure."""
        runner: Any = sys.modules["_pytest.runner"]
        is_failure = getattr(runner, "check_interactive_exception", None)
        if is_failure is None:
            return

        def check_interactive_exception(call: Any, report: Any) -> Any:
            failed = is_failure(call, report)
            if failed and isinstance(call.excinfo.value, Exception):
                with self._process.shield:
                    self.examine(call.excinfo.value, casualty="test")
            return failed

        runner.check_interactive_exception = check_interactive_exception

    def _watch_threads(self) -> None:
        threading: Any = sys.modules["threading"]
        show_exception = threading.excepthook

        def excepthook(args: Any) -> None:
            with self._process.shield:
                trace = hide_our_frames(args.exc_value) if args.exc_value else None
                args = type(args)((args.exc_type, args.exc_value, trace, args.thread))
            show_exception(args)
            if isinstance(args.exc_value, Exception):
                with self._process.shield:
                    self._note_stop(args.exc_value)
                    self.examine(args.exc_value, casualty="thread")

        threading.excepthook = excepthook

    def _watch_children(self) -> None:
        """A multiprocessing child prints its own traceback and may leave without atexit."""
        base: Any = sys.modules["multiprocessing.process"].BaseProcess
        bootstrap, kill, join = base._bootstrap, base.kill, base.join

        @functools.wraps(join)
        def join_and_look(child: Any, timeout: float | None = None) -> None:
            join(child, timeout)
            self._report_if_killed(child, may_be_meant=True)

        @functools.wraps(kill)
        def kill_on_purpose(child: Any) -> None:
            kill(child)
            self._killed_on_purpose.add(child.pid)

        def _bootstrap(child: Any, *args: Any, **kwargs: Any) -> Any:
            run = child.run

            def run_and_examine() -> None:
                del child.run
                try:
                    run()
                except Exception as error:
                    with self._process.shield:
                        self._note_stop(error)
                        self.examine(error)
                        hide_our_frames(error)
                    raise

            child.run = run_and_examine
            try:
                return bootstrap(child, *args, **kwargs)
            finally:
                self._end()

        base._bootstrap, base.kill, base.join = _bootstrap, kill_on_purpose, join_and_look

    def _note_stop(self, error: Exception) -> None:
        """It has ended a thread or a child that never answers now, and others may wait for it."""
        if isinstance(error, FaultError):
            self._process.channel.send(events.StopUncaught())

    def _failing_exit(self, status: object, handled: BaseException | None) -> None:
        self._process.note_failure()
        if not self._process.scratch:
            with self._process.shield:
                place = sites.location_of(sites.user_site(sys._getframe()))
                code = status if isinstance(status, int) else 1
                self._process.channel.send(events.Exiting(code, vars(place) if place else None))
                if isinstance(status, str) and handled is None:
                    self._snapshots.of_failure([status], places=[place] if place else [])
        if isinstance(handled, Exception):
            self.examine(handled)  # Caught only to be printed, as Hydra and Click do.
        elif self._process.attached and not self._process.scratch:
            for callback in self._process.on_failure:
                with self._process.shield:
                    callback()

    def examine(self, error: BaseException, *, casualty: str = "program") -> None:
        process = self._process
        key = (id(error), message_of(error))  # An address alone may have been used again.
        if key in self._examined or process.scratch:
            return
        self._examined.add(key)
        process.note_failure(casualty)
        if any(isinstance(cause, FaultError) for cause in causes(error)):
            return  # Its finding has been made.
        for callback in process.before_exception if process.attached else ():
            with process.shield:
                callback(error)
        with process.shield:
            self._describe(error)
        # The other examinations take memory, for a replay or a list of the libraries.
        exhausted = next(filter(is_out_of_memory, causes(error)), None)
        if exhausted is not None and process.attached:
            for callback in process.on_shortage:
                with process.shield:
                    callback(exhausted)
        is_examinable = isinstance(error, Exception) and exhausted is None
        if is_examinable and not process.settings.in_process:
            with process.shield:
                self._take_snapshot(error)
        if process.attached and is_examinable:
            for callback in process.on_exception:
                with process.shield:
                    callback(error)

    def _take_snapshot(self, error: BaseException) -> None:
        chain = causes(error)[::-1]
        self._snapshots.of_failure(
            [f"{type(cause).__name__}: {message_of(cause)}" for cause in chain],
            [cause.path for cause in chain if isinstance(cause, ImportError)],
            sites.user_locations(error.__traceback__)[:_MOST_PLACES],
            error.__traceback__,
            chain,
        )

    def _describe(self, error: BaseException) -> None:
        send = self._process.channel.send
        for cause in causes(error):
            if killed := _WORKER_KILLED.search(message_of(cause)):
                send(events.ChildKilled(int(killed[1])))
            elif getattr(cause, "signal_name", None) == "SIGKILL":
                send(events.ChildKilled(getattr(cause, "pid", 0)))
            elif type(cause).__name__ == "ChildFailedError":  # torchrun's.
                for failure in getattr(cause, "failures", {}).values():
                    send(events.ChildFailed(failure.pid, failure.exitcode))
        self._children = _children_at(error)
        exhausted = next(filter(is_out_of_memory, causes(error)), None)
        subject = exhausted or error
        if exhausted:
            self._process.counters.sample_memory()
        raised = events.Raised(
            type=type(subject).__name__,
            message=message_of(subject)[-_LONGEST_MESSAGE if exhausted is None else 0 :],
            step=self._process.counters.cells[counters.STEP],
            locations=list(map(vars, sites.user_locations(subject.__traceback__)[:_MOST_PLACES])),
            out_of_memory=exhausted is not None,
            casualty=self._process.casualty,
            address_space_limit=proc.address_space_limit(),
            tensors={} if exhausted else _tensors_on_line(error),
        )
        send(raised)

    def _end(self) -> None:
        process = self._process
        if self._ended or process.scratch:
            return
        self._ended = True
        # Set when the program replaced our excepthook.
        last = getattr(sys, "last_value", None)
        if isinstance(last, BaseException):
            with process.shield:
                self.examine(last)
        for callback in process.on_end:
            with process.shield:
                callback()
        with process.shield:
            process.report_libraries()
            # Only now: a dying child's pipes break, and raise, before its status can be had.
            for child in self._children:
                self._report_if_killed(child, may_be_meant=False)
            self._snapshots.at_end()
        process.channel.send(events.Ended())
        sites.drop_relays()

    def _report_if_killed(self, child: Any, *, may_be_meant: bool) -> None:
        with suppress(ValueError):  # It has been closed.
            if child.exitcode == -_SIGKILL and child.pid not in self._killed_on_purpose:
                self._process.channel.send(events.ChildKilled(child.pid, may_be_meant))


def _children_at(error: BaseException) -> list[Any]:
    """`is_alive` takes a dead child off the list, as when a loader finds its worker gone."""
    module = sys.modules.get("multiprocessing.process")
    if module is None:
        return []
    raising = (entry.tb_frame for entry in sites.traceback_entries(error.__traceback__)[:1])
    held = (value for frame in raising for value in sites.variables_of(frame).values())
    at_hand = [
        v for value in held for v in (value[:_MOST_WORKERS] if type(value) is list else [value])
    ]
    return [*module._children, *(v for v in at_hand if issubclass(type(v), module.BaseProcess))]


def _tensors_on_line(error: BaseException) -> dict[str, str]:
    from firstfault.watched.expressions import tensors_on_line

    entries = sites.traceback_entries(error.__traceback__)
    entry = next((entry for entry in entries if sites.is_users(entry.tb_frame)), None)
    return tensors_on_line(entry.tb_frame, entry.tb_lineno) if entry else {}


def causes(error: BaseException) -> list[BaseException]:
    """An exception and those that its traceback shows before it, last raised first."""
    chain: list[BaseException] = []
    link: BaseException | None = error
    while link is not None and all(link is not seen for seen in chain):
        chain.append(link)
        link = link.__cause__ or (None if link.__suppress_context__ else link.__context__)
    return chain


def message_of(error: BaseException) -> str:
    with Shield(lambda error: None):  # Its own `__str__` failed, and the traceback says so.
        return str(error)
    return ""


def is_out_of_memory(error: BaseException) -> bool:
    if isinstance(error, MemoryError) or type(error).__name__ == "OutOfMemoryError":
        return True
    return isinstance(error, RuntimeError) and bool(_OUT_OF_MEMORY.search(message_of(error)))


def hide_our_frames(error: BaseException) -> TracebackType | None:
    for cause in causes(error):
        cause.__traceback__ = tracebacks.without_our_frames(cause.__traceback__)
    return error.__traceback__
