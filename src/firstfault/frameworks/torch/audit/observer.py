"""Feeds the flow with the program's operations, on the main thread, while an audit lasts."""

from __future__ import annotations

import sys
import weakref
from collections import Counter
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from torch import Tensor, nn
from torch.compiler import is_dynamo_compiling
from torch.overrides import TorchFunctionMode

from firstfault.frameworks.torch import private, values
from firstfault.frameworks.torch.audit.flow import Flow, LayerCall, depends_on_mode
from firstfault.frameworks.torch.audit.scores import Score, score_of
from firstfault.frameworks.torch.functions import Function, Kind, classify
from firstfault.frameworks.torch.python_functions import caller_of_mode
from firstfault.frameworks.torch.recorder import Recorder
from firstfault.frameworks.torch.tape import Call
from firstfault.observations.common import Maker
from firstfault.watched import sites

if TYPE_CHECKING:
    from firstfault.frameworks.torch.audit.auditor import Auditor

__tracebackhide__ = True  # For pytest.

Callee = Callable[..., Any]
SEQUENCE_LAYERS = (
    nn.RNNBase,
    nn.MultiheadAttention,
    nn.TransformerEncoderLayer,
    nn.TransformerEncoder,
)
_MOST_LAYER_CALLS = 256
_MOST_SCORES = 32
_SCORES_PER_LINE = 4


class Observer(TorchFunctionMode):
    """On the mode stack only inside an outermost module call; the recorder passes on the rest."""

    def __init__(self, auditor: Auditor, recorder: Recorder) -> None:
        self.flow = Flow()
        self._auditor = auditor
        self._recorder = recorder
        self._scores: list[Score] = []
        self._scores_at: Counter[tuple[sites.Site | None, str]] = Counter()

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if is_dynamo_compiling():
            return func(*args, **kwargs)
        site, relay = None, sites.DIRECT
        with self._auditor.shield:
            site, relay = sites.caller(caller_of_mode(sys._getframe(1)))
        result = relay(func, args, kwargs)
        with self._auditor.shield:
            function = classify(func)
            if function.kind is not Kind.IGNORED and self._is_watching():
                self._record(function, site, args, kwargs, result)
        return result

    def loose(self, call: Call, args: Any, kwargs: Any, result: Any) -> None:
        with self._auditor.shield:
            self.flow.call = call
            self._record(call.function, call.site, args, kwargs, result)
            self._after_outermost()

    def outermost(self, call: Call, run: Callable[[], Any], args: Any, kwargs: Any) -> Any:
        is_module, is_visible = call.function.kind is Kind.MODULE, False
        with self._auditor.shield, private.without_torch_function():
            self.flow.call = call
            if is_module:
                if next(args[0].parameters(), None) is not None:
                    self.flow.note_inputs(call)
                is_visible = not any(map(private.is_compiled, args[0].modules()))
            if is_visible:
                private.insert_function_mode(self, private.place_under_users_modes())
        if is_visible:
            try:
                result = self.module(run, args, kwargs)
            finally:
                with self._auditor.shield:
                    private.lift_function_mode(self)
        else:
            result = self.unseen(run, call.function.name, args, kwargs)
        with self._auditor.shield:
            self._after_outermost()
        return result

    def module(self, run: Callable[[], Any], args: Any, kwargs: Any) -> Any:
        flow, module = self.flow, args[0]
        with self._auditor.shield, private.without_torch_function():
            if (
                isinstance(module, SEQUENCE_LAYERS)
                and len(flow.sequence_layers) < _MOST_LAYER_CALLS
            ):
                given = args[1] if len(args) > 1 else next(iter(kwargs.values()), None)
                if type(given) is Tensor and not given.is_nested:
                    site = sites.user_site(sys._getframe())
                    flow.sequence_layers.append(
                        LayerCall(weakref.ref(module), tuple(given.shape), site)
                    )
        flow.modules.append(weakref.ref(module))
        try:
            result = run()
            with self._auditor.shield, private.without_torch_function():
                if self._is_watching():
                    self._note_result(module, args, kwargs, result)
            return result
        finally:
            flow.modules.pop()

    def custom_function(self, run: Callable[[], Any], name: str, args: Any) -> Any:
        flow, outer = self.flow, self.flow.within
        with self._auditor.shield:
            site = sites.user_site(sys._getframe())
            flow.within = outer or Maker(name, sites.location_of(site))
        try:
            result = run()
        finally:
            flow.within = outer
        with self._auditor.shield, private.without_torch_function():
            if self._is_watching():
                flow.record_opaque(name, site, [args, result], result)
        return result

    def unseen(self, run: Callable[[], Any], name: str, args: Any, kwargs: Any) -> Any:
        """For code that a mode would change: compiled code, and the fused inference paths."""
        recorder, place = self._recorder, -1
        with self._auditor.shield:
            place = private.lift_function_mode(self)
        recorder.observer = None
        try:
            result = run()
        finally:
            recorder.observer = self if self._auditor.observer is self else None
            with self._auditor.shield:
                private.insert_function_mode(self, place)
        with self._auditor.shield, private.without_torch_function():
            if self._is_watching():
                self._record_whole(name, args, kwargs, result)
        return result

    def _is_watching(self) -> bool:
        recorder = self._recorder
        return recorder.observer is self and not self.flow.is_full and not recorder.stands_aside()

    def _record(
        self, function: Function, site: sites.Site | None, args: Any, kwargs: Any, result: Any
    ) -> None:
        with private.without_torch_function():
            node = self.flow.record(function, site, args, kwargs, result)
            scored = self._scores_at
            if (
                node.from_model
                and scored[site, node.name] < _SCORES_PER_LINE
                and len(scored) < _MOST_SCORES
            ):
                with private.without_dispatch_modes():
                    if score := score_of(node, args, kwargs):
                        self._scores.append(score)
                        scored[site, node.name] += 1

    def _record_whole(self, name: str, args: Any, kwargs: Any, result: Any) -> None:
        modules = [arg for arg in args if isinstance(arg, nn.Module)]
        weights = [parameter for module in modules for parameter in module.parameters()]
        site = sites.user_site(sys._getframe())
        node = self.flow.record_opaque(name, site, [args, kwargs, weights], result)
        layers = [
            layer for module in modules for layer in module.modules() if depends_on_mode(layer)
        ]
        if layers:
            node.training = any(layer.training for layer in layers)
            node.noisy = node.noisy or (node if node.training else None)

    def _note_result(self, module: nn.Module, args: Any, kwargs: Any, result: Any) -> None:
        outputs, given = values.tensors_in(result), values.tensors_in([args[1:], kwargs])
        makers = [self.flow.maker_of(output) for output in outputs]
        if outputs and not any(makers) and not any(o is g for o in outputs for g in given):
            self._record_whole(type(module).__name__, args, kwargs, result)  # TorchScript, or C++.
        for maker in filter(None, makers):
            maker.returned |= maker.module is not module or len(self.flow.modules) == 1

    def _after_outermost(self) -> None:
        if self._auditor.observer is self:
            scores, self._scores = self._scores, []
            self._auditor.after_call(scores)
