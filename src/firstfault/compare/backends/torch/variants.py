"""One model called in another way that should not change its result."""

from __future__ import annotations

import inspect
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from firstfault.compare.backends.torch import running
from firstfault.compare.backends.torch.running import Call
from firstfault.compare.backends.torch.tracing import Side
from firstfault.compare.job import one_line
from firstfault.errors import UsageError

_PADDING = 3
_STEPS = 3  # Of decoding: the first reads what the prompt cached, and the later ones its own.
_PER_TOKEN = ("input_ids", "token_type_ids", "position_ids")
_CACHES = ("cache", "past_key_values", "cache_params", "state")
_RESULTS = ("logits", "last_hidden_state")


def sides(model: nn.Module, call: Call, name: str) -> tuple[Side, Side]:
    """The reference and the candidate."""
    if name == "batched":
        return _batched(model, call)
    if not hasattr(model, "set_attn_implementation"):
        raise UsageError(
            f"`{name}` is for a Transformers model, and this is a {type(model).__name__}; write a "
            "second function that calls it in that way, and give that as the candidate"
        )
    call = _by_name(model, call)
    if name == "kv-cache":
        return _cached(model, call)
    if name.endswith("-padded"):
        padded = _padded(model, call, on_left=name == "left-padded")
        return Side(model, call, drive=_plain), Side(model, padded, drive=_plain)
    kinds = "eager", name.removeprefix("attention:")
    eager, fused = (Side(_with_attention(model, kind), call, drive=_plain) for kind in kinds)
    return eager, fused


def _batched(model: nn.Module, call: Call) -> tuple[Side, Side]:
    """The input between two others, which differ from it in their first tensor."""
    first = next((tensor for tensor in call.tensors().values() if tensor.ndim), None)
    if first is None:
        raise UsageError("`batched` needs an input whose first axis is the batch")

    def widened(tensor: Tensor) -> Tensor:
        if tensor.shape[:1] != first.shape[:1]:
            return tensor
        if tensor is not first:
            return torch.cat([tensor] * 3)
        before, after = tensor.flip(-1), tensor.roll(1, -1)
        if tensor.is_floating_point():
            before, after = 2 * before, after / 2
        return torch.cat([before, tensor, after])

    def per_sample(model: nn.Module, call: Call) -> dict[str, Tensor]:
        """A loss is meant to depend on the whole batch."""
        outputs = running.flattened(model(*call.args, **call.kwargs))
        return {name: tensor for name, tensor in outputs.items() if tensor.ndim}

    return Side(model, call, drive=per_sample), Side(model, call.map(widened), drive=per_sample)


def _by_name(model: nn.Module, call: Call) -> Call:
    accepted = inspect.signature(model.forward).parameters
    named = {**dict(zip(accepted, call.args, strict=False)), **call.kwargs}
    named.pop("labels", None)
    return Call((), named | ({"use_cache": False} if "use_cache" in accepted else {}))


def _ids(call: Call, key: str = "input_ids") -> Tensor:
    ids = call.kwargs.get(key)
    if not isinstance(ids, Tensor) or ids.ndim != 2:
        raise UsageError(f"this candidate needs `{key}`, in the shape [batch, tokens]")
    return ids


def _plain(model: nn.Module, call: Call) -> dict[str, Tensor]:
    return _without_padding(running.flattened(model(**call.kwargs)), call)


def _without_padding(outputs: dict[str, Tensor], call: Call) -> dict[str, Tensor]:
    """What a model gives for a padding token means nothing."""
    mask = call.kwargs.get("attention_mask")
    if mask is None or mask.ndim != 2 or "decoder_input_ids" in call.kwargs or mask.all():
        return outputs
    return {
        name: t.masked_fill(mask[..., None] == 0, 0) if t.shape[:-1] == mask.shape else t
        for name, t in outputs.items()
    }


def _padded(model: Any, call: Call, *, on_left: bool) -> Call:
    """As a tokenizer pads: with a mask, and with no position ids."""
    ids, config = _ids(call), model.config.get_text_config()
    special = (getattr(config, key, None) for key in ("pad_token_id", "eos_token_id"))
    pad = next((n for n in special if isinstance(n, int) and 0 <= n < config.vocab_size), 0)
    named = {"attention_mask": torch.ones_like(ids), **call.kwargs}
    ends = (_PADDING, 0) if on_left else (0, _PADDING)
    for key in named.keys() & {*_PER_TOKEN, "attention_mask"}:
        named[key] = F.pad(named[key], ends, value=pad if key == "input_ids" else 0)
    return Call((), named)


def _cached(model: Any, call: Call) -> tuple[Side, Side]:
    prefix = "decoder_" if model.config.is_encoder_decoder else ""
    length = _ids(call, f"{prefix}input_ids").shape[1]
    if length < 2:
        raise UsageError(f"`kv-cache` needs two tokens or more in `{prefix}input_ids`")
    accepted = inspect.signature(model.forward).parameters
    argument = next((key for key in _CACHES if key in accepted), _CACHES[0])
    stops = range(max(1, length - _STEPS), length + 1)

    def whole(model: nn.Module, call: Call) -> dict[str, Tensor]:
        return _without_padding(_joined([model(**call.kwargs)]), call)

    def stepwise(model: nn.Module, call: Call) -> dict[str, Tensor]:
        named, results = {**call.kwargs, "use_cache": True}, []
        for start, stop in zip([0, *stops], stops, strict=False):
            spans = {prefix + key: slice(start, stop) for key in _PER_TOKEN}
            spans[f"{prefix}attention_mask"] = slice(stop)
            step = {k: v[:, spans[k]] if k in spans else v for k, v in named.items()}
            results.append(result := model(**step))
            if (cache := next((result[key] for key in _CACHES if key in result), None)) is None:
                raise UsageError(f"{type(model).__name__} returns no cache")
            named = {k: v for k, v in named.items() if k != "pixel_values"} | {argument: cache}
            if prefix:
                named["encoder_outputs"] = (result["encoder_last_hidden_state"],)
        return _without_padding(_joined(results), call)

    return Side(model, call, drive=whole), Side(model, call, drive=stepwise)


def _joined(results: list[Mapping[str, Tensor]]) -> dict[str, Tensor]:
    name = next((key for key in _RESULTS if key in results[0] and results[0][key].ndim == 3), None)
    if name is None:
        raise UsageError("`kv-cache` needs a model that gives logits or a state for each token")
    parts = [result[name] for result in results]
    return {name: torch.cat(parts, 1) if len(parts) > 1 else parts[0]}


def _with_attention(model: nn.Module, kind: str) -> nn.Module:
    other: Any = running.fresh(model)
    try:
        other.set_attn_implementation(kind)
    except Exception as error:
        raise UsageError(f"the model cannot use `{kind}` attention: {one_line(error)}") from None
    if other.config._attn_implementation != kind:  # Transformers only warns.
        raise UsageError(f"{type(model).__name__} cannot be switched to `{kind}` attention")
    return other  # type: ignore[no-any-return]
