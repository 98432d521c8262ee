"""Trace the user's statements: what each reads, which statement wrote that, and what it draws.

Operations on tensors show where two runs part. This follows the difference on, through NumPy,
lists and plain numbers, to the line that made it.
"""

from __future__ import annotations

import ast
import inspect
import sys
from collections import ChainMap, Counter
from collections.abc import Callable
from dataclasses import dataclass, field
from types import CodeType, FrameType, MethodType, ModuleType
from typing import Any

from firstfault.training.diffing.digests import Digester, kind_of
from firstfault.training.diffing.log import Log
from firstfault.training.diffing.units import Unit, units_of
from firstfault.training.fingerprints import host_random
from firstfault.watched import expressions, sites

# Caps on time, for each traced update.
_MOST_RUNS = 64  # Of one statement. A data set's lines run once for each sample of a batch.
_MOST_WORK = 20_000  # Items digested for one statement.
_MOST_LINES = 4096  # Of one function. Then its calls run untraced.
_MOST_WRITERS = 8  # Statements that changed one value in place.
_IMMUTABLE = (int, float, bool, str, bytes, type(None))

Writers = dict[str, list[int]]


@dataclass
class _Frame:
    code: CodeType
    caller: int | None  # The statement that it was called from.
    writers: Writers = field(default_factory=dict)
    unit: Unit | None = None
    mutable: dict[str, tuple[Any, int | None]] = field(default_factory=dict)


class Statements:
    def __init__(self, log: Log) -> None:
        self._log = log
        self.digester = Digester()
        self.framework_random: Callable[[], dict[str, int]] = dict
        self._files: dict[str, dict[int, Unit]] = {}
        self.is_on = False
        self.forget()

    def forget(self) -> None:
        """A fork writes a trace of its own."""
        self._frames: dict[int, _Frame] = {}
        self._named: Writers = {}  # Of globals and attributes.
        self._lines: Counter[CodeType] = Counter()
        self._random: dict[str, int] = {}
        self._count = 0
        self.current: int | None = None
        self._files.clear()

    def start(self, *, from_here: bool = False) -> None:
        """For one update. `from_here` leaves out the functions that are already running."""
        self._lines.clear()
        for unit in (unit for units in self._files.values() for unit in units.values()):
            unit.runs, unit.work, unit.is_cut_short = 0, 0, False
        if self.is_on or sys.gettrace() is not None:  # A debugger's, or coverage's.
            return
        self.is_on, self._random = True, {**host_random(), **self.framework_random()}
        for frame in reversed(list(sites.frames_from(sys._getframe()))):
            if self._is_traced(frame.f_code) and not from_here:
                frame.f_trace = self._on_event
                self._state_of(frame).unit = None
                self._on_line(frame)
        sys.settrace(self._on_call)

    def stop(self) -> None:
        if self.is_on:
            sys.settrace(None)
            self.is_on, self.current = False, None
            for frame in sites.frames_from(sys._getframe()):
                frame.f_trace = None
            for state in self._frames.values():
                state.mutable = {}

    def note_draws(self, *, by: dict[str, Any] | None = None) -> dict[str, int]:
        """The global generators that have moved since the last look, as they were then.

        `by` is the operation that has just run, or is empty just before one.
        """
        moved = {}
        states = {**(host_random() if by is None else {}), **self.framework_random()}
        for name, state in states.items():
            if (before := self._random.get(name, -1)) != state:  # A first use may import it.
                moved[name] = before
                move = {"generator": name, "before": before, "after": state}
                self._log.write("draw", statement=self.current, **move, by=by)
        self._random |= states
        return moved

    def _is_traced(self, code: CodeType) -> bool:
        is_expression = code.co_name[0] == "<" and code.co_name != "<module>"
        return sites.owner(code.co_filename) == sites.USER and not is_expression

    def _on_call(self, frame: FrameType, event: str, argument: Any) -> Any:
        code = frame.f_code
        if sites.owner(code.co_filename) != sites.USER or self._log.is_busy:
            return None
        if not self._is_traced(code) or self._lines[code] > _MOST_LINES:
            return None
        if not code.co_flags & inspect.CO_GENERATOR:
            self._frames.pop(id(frame), None)
        self._state_of(frame).caller = self.current
        return self._on_event

    def _state_of(self, frame: FrameType) -> _Frame:
        state = self._frames.get(id(frame))
        if state is None or state.code is not frame.f_code:
            state = self._frames[id(frame)] = _Frame(frame.f_code, self.current)
            if not frame.f_code.co_flags & inspect.CO_OPTIMIZED:
                state.writers = self._named
        return state

    def _on_event(self, frame: FrameType, event: str, argument: Any) -> Any:
        if self.is_on and not self._log.has_failed and event in ("line", "return"):
            was_busy, self._log.is_busy = self._log.is_busy, True
            with self._log.shield:
                self._on_line(frame) if event == "line" else self._on_return(frame, argument)
            self._log.is_busy = was_busy
        return self._on_event

    def _on_line(self, frame: FrameType) -> None:
        code, state = frame.f_code, self._state_of(frame)
        if (units := self._files.get(code.co_filename)) is None:
            units = self._files[code.co_filename] = units_of(code.co_filename)
        unit = units.get(frame.f_lineno)
        if unit is state.unit:
            return
        self._lines[code] += 1
        self._end(state)
        state.unit = unit
        if unit is None:
            return
        unit.runs += 1
        if self._is_recorded(unit) or unit.node is None:
            self.note_draws()
            self._record(frame, state, unit)
        elif not unit.is_cut_short:
            unit.is_cut_short = True
            self._log.write("cut_short", statement=unit.node)
        self.current = unit.node

    def _is_recorded(self, unit: Unit) -> bool:
        return unit.runs <= _MOST_RUNS and unit.work <= _MOST_WORK

    def _record(self, frame: FrameType, state: _Frame, unit: Unit) -> None:
        scope, reads, work = ChainMap(frame.f_locals, frame.f_globals), [], self.digester.work
        seen = set()
        for chain in unit.reads.values():
            known, value = expressions.known_part(chain, scope)
            text = ast.unparse(known)
            is_data = value is not expressions.UNKNOWN and type(value) not in (ModuleType, type)
            if text in seen or not is_data or type(value) is MethodType:
                continue
            seen.add(text)
            if (digest := self.digester.digest(value)) is not None:
                reads.append([text, digest, kind_of(value), self._writers(state, known, chain)])
                if unit.may_mutate and type(value) not in _IMMUTABLE:
                    state.mutable[_key(known)] = value, digest
        unit.work += self.digester.work - work
        unit.node, self._count = self._count, self._count + 1
        links = {"guard": unit.guard.node if unit.guard else None, "caller": state.caller}
        self._log.write("statement", file=unit.file, line=unit.line, reads=reads, **links)

    def _writers(self, state: _Frame, known: Any, chain: Any) -> list[int]:
        code, name = state.code, expressions.root_of(chain) or ""
        own = state.writers.get(name)
        if own is None and name in code.co_varnames and state.writers is not self._named:
            own = [] if state.caller is None else [state.caller]  # An argument.
        own = self._named.get(name, []) if own is None else own
        if known is chain and isinstance(chain, ast.Attribute):
            return self._named.get(_key(chain)) or [*own, *self._named.get(chain.attr, ())]
        return [*own, *self._named.get(_key(chain), ())] if known is not chain else own

    def _end(self, state: _Frame) -> None:
        unit = state.unit
        if unit is None or unit.node is None:
            return
        if self._is_recorded(unit):
            self.note_draws()
        for key, (value, digest) in state.mutable.items():
            if self.digester.digest(value) != digest:
                unit.mutates.add(key)
        state.mutable = {}
        for key in unit.mutates:
            is_local = key in state.code.co_varnames
            writers = state.writers if is_local else self._named
            earlier = writers.get(key) or ([state.caller] if is_local and state.caller else [])
            if unit.node not in earlier:
                writers[key] = [*earlier[:1], *earlier[1:][-_MOST_WRITERS:], unit.node]
        for key in unit.assigns:
            is_local = key in state.code.co_varnames and key not in state.code.co_cellvars
            (state.writers if is_local else self._named)[key] = [unit.node]

    def _on_return(self, frame: FrameType, value: Any) -> None:
        state = self._state_of(frame)
        unit = state.unit
        self._end(state)
        if unit and value is not None and self._is_recorded(unit):
            digest = self.digester.digest(value)
            self._log.write("return", to=state.caller, statement=unit.node, digest=digest)
        self.current, state.unit = state.caller, None
        if not frame.f_code.co_flags & inspect.CO_GENERATOR:
            del self._frames[id(frame)]


def _key(chain: Any) -> str:
    return chain.id if isinstance(chain, ast.Name) else f".{chain.attr}"
