"""Run taped calls again, under a tracer, on values that the program never sees."""

from __future__ import annotations

import contextlib
import itertools
from collections.abc import Iterable
from typing import Any

from torch import Tensor, nn

from firstfault.frameworks.torch.base import private, randomness, structure, values
from firstfault.frameworks.torch.base.autograd import leaves_under_replayed
from firstfault.frameworks.torch.base.encoding import Missing, Ref, decode, modules_in, refs_in
from firstfault.frameworks.torch.base.names import Names
from firstfault.frameworks.torch.base.operations import GRADIENT_KINDS, Kind
from firstfault.frameworks.torch.base.places import invoke
from firstfault.frameworks.torch.record.side_effects import holder_of
from firstfault.frameworks.torch.record.tape import Call, dependencies
from firstfault.frameworks.torch.replay.replayer import Replayer
from firstfault.frameworks.torch.replay.reruns import entries_of
from firstfault.frameworks.torch.replay.running import Run, Unfit, as_recorded
from firstfault.frameworks.torch.replay.sandbox import Sandbox
from firstfault.frameworks.torch.replay.traced_calls import TracedCall, sample_of
from firstfault.frameworks.torch.replay.tracer import Collective, Tracer
from firstfault.frameworks.torch.trace.script import Script

_OPAQUE = (Kind.MODULE, Kind.OPAQUE)
_FIRST_INPUTS = 64


class Change:
    """One thing that a replay does otherwise. By itself it changes nothing."""

    def install(self, undo: contextlib.ExitStack) -> None:
        """Take effect on the program's own objects, until `undo` is closed."""

    def tensor(self, call: Call, ref: Ref, tensor: Tensor) -> Tensor:
        return tensor

    def arguments(self, call: Call, args: Any, kwargs: Any) -> tuple[Any, Any]:
        return args, kwargs

    def entering(self, module: nn.Module, undo: contextlib.ExitStack) -> bool:
        """This and the next stand in for hooks, in a trace. True if it now computes in float32."""
        return False

    def leaving(self, module: nn.Module, results: list[Tensor]) -> list[Tensor]:
        return results

    def after_backward(self, leaves: list[Tensor]) -> None:
        """The gradients are as the optimizer would get them."""


class Replay:
    """Use inside `Recorder.unrecorded`. With `prefer_live`, loose results that still exist are not
    computed again, which helps where something changed them behind the tape's back."""

    def __init__(
        self,
        replayer: Replayer,
        names: Names | None,
        sandbox: Sandbox,
        prefer_live: bool = False,
        change: Change | None = None,
        kept: dict[int, tuple[int, int]] | None = None,
    ) -> None:
        self.tracer = Tracer(lambda module: names or Names(()), sandbox)
        self.tracer.follows = change is None
        self._change = change or Change()
        self.error: Exception | None = None  # Of the last call that failed.
        self.failed: Call | None = None
        self.lost = False  # Some call's input was no longer held.
        self.unfit: str | None = None  # Why a trace could not stand in for a call's Python.
        self.checks_traces = False  # Against what that Python gave.
        self.model_inputs: list[tuple[Tensor, Call]] = []
        self.calls: list[Call] = []
        self._replayer = replayer
        self._tape = replayer.tape
        self._reruns = replayer.reruns
        self._script, self._run = Script(), Run(self.tracer, sandbox)
        self._sandbox = sandbox
        self._prefer_live = prefer_live
        self._made: dict[int, Tensor] = {}
        self._unreached: set[int] = set()  # Results that a collective kept us from computing.
        self._kept_refs: dict[int, list[Ref]] = {}
        # Where, among a module call's results, an earlier replay found each tensor that it kept.
        self._kept = {} if kept is None else kept
        self._given: dict[int, bool] = {}

    def run(
        self, roots: Iterable[Call], wanted: Iterable[Ref] = (), stop_at_violation: bool = False
    ) -> None:
        self.calls = self._plan(list(roots), list(wanted))
        for call in self.calls:
            self.tracer.site = call.site
            try:
                self._run_call(call)
            except Missing:
                self.lost = True
            except Unfit as unfit:
                self.lost, self.unfit = True, str(unfit)
                return
            except Exception as error:
                self.error, self.failed = error, call
            if isinstance(self.error, Collective):
                self._unreached.update(id(ref) for ref in call.outputs if self.made(ref) is None)
            if stop_at_violation and self.tracer.violation:
                return
            if not call.error_id:
                self.tracer.violation = None

    def release_frames(self) -> None:
        """Those in the error's traceback hold this replay, and with it the program's models."""
        if self.error is not None:
            self.error.__traceback__ = self.error.__context__ = self.error.__cause__ = None

    def resolve(self, ref: Ref) -> Tensor:
        if id(ref) not in self._made:
            self._made[id(ref)] = self._admit(ref)
        return self._made[id(ref)]

    def made(self, ref: Ref) -> Tensor | None:
        return self._made.get(id(ref))

    def _admit(self, ref: Ref) -> Tensor:
        live: Tensor | None = ref()
        pin = self._tape.pins.get(id(ref))
        if live is not None and values.is_trained_leaf(live):
            self._sandbox.protect_gradient(live)
            self.tracer.taint.admit(live, ref, owned=False)
            return live
        source = pin.held if pin and pin.held is not None else live
        if source is None:
            raise Missing
        if id(ref) in self._unreached and values.kinds_in(source):
            raise Missing  # The step made it, so it must not pass for a bad input.
        is_copy = bool(pin and pin.is_copy)
        tensor = source.detach().clone() if is_copy else source.detach()
        if source.requires_grad or (pin and pin.node):
            tensor.requires_grad_()
        self.tracer.taint.admit(tensor, ref, owned=is_copy)
        return tensor

    def _plan(self, roots: list[Call], wanted: list[Ref]) -> list[Call]:
        tape = self._tape
        calls = [call for call in tape.everything() if call.function.kind is not Kind.FROM_HOST]
        oldest_root = min(
            (
                n
                for n, step in enumerate([*tape.earlier, tape.calls])
                if any(c in roots for c in step)
            ),
            default=len(tape.earlier),
        )
        recent = [call for step in [*tape.earlier, tape.calls][oldest_root:] for call in step]
        current = {id(ref): call for call in recent for ref in call.outputs}
        for pin in tape.pins.values():  # Results that a module kept in an attribute or a hook.
            if pin.node and id(pin.ref) not in current:
                maker = next((c for c in recent if c.first_node <= pin.node[0] < c.end_node), None)
                if maker:
                    self._kept_refs.setdefault(id(maker), []).append(pin.ref)
                    current[id(pin.ref)] = maker

        def is_given(ref: Ref) -> bool:
            if id(ref) not in self._given:
                self._given[id(ref)] = self._is_given(ref, current.get(id(ref)))
            return self._given[id(ref)]

        chosen = dependencies(calls, roots, wanted, is_given, self._kept_refs)
        # Whatever reads a gradient needs the passes that made it.
        readers = [c for c in chosen if c.function.kind in (Kind.GET_GRAD, Kind.GRADIENT_EDIT)]
        if readers:
            step = next(s for s in [*tape.earlier, tape.calls] if readers[-1] in s)
            earlier = step[: step.index(readers[-1])]
            passes = [
                c
                for c in earlier
                if c.function.kind in (*GRADIENT_KINDS, Kind.GET_GRAD) and not c.error_id
            ]
            edited = [ref for c in passes if c.function.kind is Kind.GET_GRAD for ref in c.outputs]
            chosen = dependencies(
                calls, [*roots, *passes], [*wanted, *edited], is_given, self._kept_refs
            )
        return chosen

    def _is_given(self, ref: Ref, recent_maker: Call | None) -> bool:
        """Whether to take this tensor as it is, and not compute it again."""
        live: Tensor | None = ref()
        pin = self._tape.pins.get(id(ref))
        if live is not None and values.is_trained_leaf(live):
            return isinstance(live, nn.Parameter) or not values.kinds_in(live)
        if recent_maker is not None:
            is_loose = recent_maker.function.kind not in (*_OPAQUE, Kind.GET_GRAD)
            return self._prefer_live and is_loose and live is not None and not live.requires_grad
        held = pin.held if pin and pin.held is not None else live
        if held is None or held.requires_grad or (pin and (pin.node or pin.is_copy)):
            return False
        return self._prefer_live or not values.kinds_in(held)

    def _run_call(self, call: Call) -> None:
        kind, tracer, given = call.function.kind, self.tracer, []

        def resolve(ref: Ref) -> Tensor:
            given.append(self._change.tensor(call, ref, self.resolve(ref)))
            return given[-1]

        written = decode(call.args, resolve), decode(call.kwargs, resolve) or {}
        args, kwargs = self._change.arguments(call, *written)
        if kind is Kind.DECORATE and args[0] is call.inputs[0]():
            return  # The program's own tensor, which has had this done to it already.
        if kind is Kind.MODULE:
            self._prepare_module(call, args[0], values.tensors_in([*args[1:], kwargs]))
        for module in modules_in(args):
            self._sandbox.protect_module(module)
        roots = values.tensors_in(args[0]) if kind is Kind.BACKWARD else []
        for leaf in (leaves := leaves_under_replayed(roots)):
            self._sandbox.protect_gradient(leaf)
        if _hands_over_to_python(call, leaves):
            self._ask_for_python(call)
        self._sandbox.protect_generators(generator for generator, _ in call.random)
        randomness.restore(list(call.random))
        tracer.outer_op = call.function.name if kind is Kind.GRADIENT_EDIT else None
        tracer.on_result = self._kept_finder(call)
        with as_recorded(call.grad, call.autocast):
            if kind in _OPAQUE and self._reruns.uses_traces:
                if args is not written[0]:
                    given = values.tensors_in([args, kwargs])
                results = self._run_opaque(call, args, kwargs, given)
            else:
                results = self._invoke(call, args, kwargs)
        for ref, tensor in zip(call.outputs, results, strict=False):
            if not self._given.get(id(ref)):
                self._made[id(ref)] = tensor
        if call.function.name == "backward" and tracer.follows:
            self._blame_loss(roots)

    def _invoke(self, call: Call, args: Any, kwargs: Any) -> list[Tensor]:
        with self._replayer.tracing(self.tracer):
            if call.function.kind is Kind.MODULE:
                result = invoke(self.tracer.call_module, (call.callee, args, kwargs), {}, call.site)
            else:
                result = invoke(call.callee, args, kwargs, call.site)
        return values.tensors_in(result)

    def _run_opaque(self, call: Call, args: Any, kwargs: Any, given: list[Tensor]) -> list[Tensor]:
        """From a trace, if there is one. The first replay of a call's Python takes one."""
        reruns, is_first = self._reruns, self.tracer.follows and call not in self._reruns.own
        given = [*given, *(self._made.get(id(ref)) for ref in refs_in(call.state))]  # type: ignore[list-item]
        is_whole = len(given) == len(entries_of(call)) and all(t is not None for t in given)
        traced = reruns.own.get(call) if is_whole else None
        if is_whole and call not in reruns.own:
            traced = reruns.audited(call, given) or (None if is_first else reruns.like(call, given))
        if traced:
            return self._play(call, traced, given)
        if not (call.function.kind is Kind.MODULE and structure.is_all_stock(args[0])):
            self._ask_for_python(call)
        if not (is_first and is_whole):
            return self._invoke(call, args, kwargs)
        return self._trace(call, args, kwargs, given)

    def _ask_for_python(self, call: Call) -> None:
        reruns = self._reruns
        if reruns.is_rationed and (call in reruns.own or not self.tracer.follows):
            raise Unfit("the step cannot be run again without its Python")
        reruns.own.setdefault(call, None)
        reruns.has_run_python = True

    def _trace(self, call: Call, args: Any, kwargs: Any, given: list[Tensor]) -> list[Tensor]:
        tracer, script, traced = self.tracer, self._script, None
        first, entries = len(script.lines), []
        with tracer.own_work():
            entries = [*map(script.value_of, given)]
        tracer.script = script
        try:
            results = self._invoke(call, args, kwargs)
        finally:
            tracer.script = None
        with tracer.own_work():
            traced = TracedCall.since(first, script, entries, results, 0)
            if traced:
                kept = ((ref, self.made(ref)) for ref in self._kept_refs.get(id(call), ()))
                traced.kept = {id(ref): script.value_of(t) for ref, t in kept if t is not None}
                traced.samples = [*map(sample_of, results)]
        self._reruns.keep_own(call, given, None if tracer.own_error else traced)
        return results

    def _play(self, call: Call, traced: TracedCall, given: list[Tensor]) -> list[Tensor]:
        reruns, tracer = self._reruns, self.tracer
        is_own, is_strict = reruns.own.get(call) is traced, not reruns.is_rationed
        if is_strict and traced.is_packed and tracer.recording:
            raise Unfit("a checkpoint ran its kernels twice")
        run = self._run if is_own else Run(tracer, self._sandbox)
        tracer.on_result = None if is_own else tracer.on_result
        with self._replayer.tracing(tracer):
            results = traced.play(
                run, given, tracer, self._change, is_own=is_own, is_strict=is_strict
            )
        if is_own:
            self._made.update({key: run[value] for key, value in traced.kept.items()})
            if self.checks_traces and not traced.matches(results):
                reruns.distrust(traced)
        return results

    def _prepare_module(self, call: Call, module: nn.Module, inputs: list[Tensor]) -> None:
        self._sandbox.protect_module(module)
        if call.training is not None and module.training != call.training:
            for submodule in structure.modules_of(module):
                submodule.training = call.training
        with contextlib.suppress(Missing):
            for submodule, name, value in decode(call.state, self.resolve):
                holder_of(submodule, name)[name] = value
        if len(self.model_inputs) < _FIRST_INPUTS:
            self.model_inputs += [(tensor.detach(), call) for tensor in inputs]

    def _blame_loss(self, roots: list[Tensor]) -> None:
        """Backward from a bad loss meets faults of its own, but they are not the first."""
        taint = self.tracer.taint
        origin = next(filter(None, map(taint.origin_of, roots)), None)
        for leaf in self._sandbox.leaves if origin else ():
            own = None if leaf.grad is None else taint.origin_of(leaf.grad)
            if origin and own and leaf.grad is not None and own.serial >= origin.serial:
                taint.blame(leaf.grad, origin)

    def _kept_finder(self, call: Call) -> Any:
        """Autograd numbers its nodes in order, so a kept result recurs at the same offset.

        A remedy adds nodes. So once found, a result is known by the count of calls before it.
        """
        refs = self._kept_refs.get(id(call))
        if not refs:
            return None
        shift = private.next_sequence_number() - call.first_node
        pins = [self._tape.pins[id(ref)] for ref in refs]
        known = {self._kept[id(pin.ref)]: pin for pin in pins if id(pin.ref) in self._kept}
        unknown = (pin for pin in pins if id(pin.ref) not in self._kept)
        expected = {(pin.node[0] + shift, pin.node[1]): pin for pin in unknown if pin.node}
        calls = itertools.count()

        def find(result: Any) -> None:
            number = next(calls)
            with self.tracer.own_work():
                for place, tensor in enumerate(values.tensors_in(result)):
                    pin = known.get((number, place))
                    if pin is None and (node := tensor.grad_fn) is not None:
                        pin = expected.get((private.sequence_number(node), tensor.output_nr))
                        if pin and pin.held is not None and pin.held.shape != tensor.shape:
                            continue
                    if pin:
                        self._made[id(pin.ref)], self._kept[id(pin.ref)] = tensor, (number, place)

        return find


def _hands_over_to_python(call: Call, leaves: list[Tensor]) -> bool:
    """Whether it makes backward call a hook, as against running a module or a custom function."""
    if call.function.name == "register_hook":
        return True
    return any(map(private.has_gradient_hooks, leaves))
