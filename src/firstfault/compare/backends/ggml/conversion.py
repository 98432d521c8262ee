"""A Whisper model in Transformers against its conversion for whisper.cpp."""

from __future__ import annotations

import os
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from firstfault.compare import metrics
from firstfault.compare.alignment.contenders import Contender, compare_contenders
from firstfault.compare.backends.ggml import whisper, whisper_file
from firstfault.compare.backends.ggml.child import build_shim
from firstfault.compare.backends.ggml.comparing import LATER_TOKENS
from firstfault.compare.backends.ggml.library import PLAIN_TYPES
from firstfault.compare.backends.ggml.whisper import Glimpse, WhisperProgram
from firstfault.compare.backends.ggml.whisper_file import Entry
from firstfault.compare.backends.torch import comparing, ports, running
from firstfault.compare.backends.torch.running import Call, as_array
from firstfault.compare.backends.torch.tracing import Side
from firstfault.compare.job import Job, backend
from firstfault.compare.metrics import Array
from firstfault.compare.outputs_only import by_outputs
from firstfault.compare.saving import save_capsule
from firstfault.compare.targets import Comparer, Form, Target
from firstfault.errors import UsageError
from firstfault.observations.divergence import (
    TAKEN,
    Comparison,
    Difference,
    Fault,
    Kind,
    Operation,
    Proof,
)

CONVERTED = "ggml-model.bin"
_SIZES = (
    "vocab_size",
    "max_source_positions",
    "d_model",
    "encoder_attention_heads",
    "encoder_layers",
    "max_target_positions",
    "d_model",
    "decoder_attention_heads",
    "decoder_layers",
    "num_mel_bins",
)


def comparer(subject: Target, candidate: Target, job: Job) -> Comparer:
    whisper.program()
    job.progress("loading the model")
    model: Any = comparing.load(subject).model if subject.form is Form.PRETRAINED else None
    if job.backward or not hasattr(model, "proj_out") or model.config.model_type != "whisper":
        raise UsageError(
            f"{candidate.name} needs a Transformers Whisper as its subject, and no --backward"
        )
    weights = {
        whisper_file.file_name(name): as_array(tensor)
        for name, tensor in model.state_dict().items()
        if not name.startswith("proj_out")
    }
    path, shim = candidate.path or job.scratch / CONVERTED, build_shim(job.scratch)
    if candidate.path is None:
        _convert(subject.name.removeprefix("hf:"), model.config, weights, path)

    def compare(given: Any) -> Comparison:
        if job.out and candidate.path is None:
            os.link(path, job.out / CONVERTED)
        wav, flash = whisper.sound(given, job), candidate.name.endswith(":flash-attn")

        def program(file: Path) -> WhisperProgram:
            return WhisperProgram(whisper.command(file, wav, flash_attention=flash), shim)

        job.progress("running whisper.cpp")
        seen = program(path).glimpse()
        entries = whisper_file.entries(path, seen.library)
        wrong = _wrong_weights(path, entries, weights)
        side = Side(_FirstStep(model), _call_like(seen))
        if wrong or seen.floor > metrics.HALF:
            expected = side.run()
            comparison = _by_weights(expected, seen, job)
            faults = _faults(wrong, path, entries, weights, job)
            if faults and all(entries[name].type.name in PLAIN_TYPES for name in wrong):
                job.progress("proving it")
                repaired = job.scratch / "repaired.bin"
                whisper_file.write_repaired(path, repaired, entries, {n: weights[n] for n in wrong})
                after = metrics.output_change(
                    expected, program(repaired).glimpse().outputs
                ).difference
                still = _wrong_weights(repaired, entries, {name: weights[name] for name in wrong})
                mended = [_stored(name, entries[name]) for name in wrong if name not in still]
                proof = Proof(
                    remedy=TAKEN,
                    suspects=tuple(mended),
                    after=after,
                    calls_changed=len(mended),
                    cured=not still and after.error <= comparison.limit,
                )
                faults = (replace(faults[0], proof=proof),)
            comparison = replace(comparison, faults=faults or comparison.faults)
        else:
            converted = Contender(
                outputs=seen.outputs, program=lambda _: program(path), floor=seen.floor, versions={}
            )
            comparison = compare_contenders(ports.contender(side, "reference", job), converted, job)
        return replace(
            comparison,
            versions=running.VERSIONS | {"ggml": seen.library.version},
            gaps=(
                *comparison.gaps,
                LATER_TOKENS,
                "the spectrogram, which both take from whisper.cpp",
            ),
            checked=comparison.checked - {"nondeterministic"} | {"weight"},
        )

    return compare


class _FirstStep(nn.Module):
    def __init__(self, whole: Any) -> None:
        super().__init__()
        self.model, self.proj_out = whole.model, whole.proj_out

    def forward(self, features: Tensor, tokens: Tensor) -> dict[str, Tensor]:
        states = self.model(input_features=features, decoder_input_ids=tokens, use_cache=False)
        logits = self.proj_out(states.last_hidden_state)[:, -1]
        return {
            whisper.ENCODER: states.encoder_last_hidden_state,
            whisper.LOGITS: logits - logits.mean(),
        }


def _call_like(seen: Glimpse) -> Call:
    if not {"mel", "embd"} <= seen.inputs.keys():
        raise UsageError(
            f"this whisper.cpp names its inputs in an unknown way: {list(seen.inputs)}"
        )
    return Call(
        (torch.tensor(seen.inputs["mel"][0]), torch.tensor(seen.inputs["embd"][0, 0]).long()), {}
    )


def _by_weights(expected: metrics.Outputs, seen: Glimpse, job: Job) -> Comparison:
    """Quantised weights move every activation, so only a broken output counts against them."""
    is_quantised = seen.floor > metrics.HALF
    limit = 1.0 if is_quantised else metrics.output_limit(seen.floor)
    output = metrics.output_change(expected, seen.outputs)
    comparison = by_outputs(output, limit if job.tolerance is None else job.tolerance)
    return replace(comparison, gaps=("single nodes, since the weights differ",))


def _wrong_weights(
    path: Path, entries: Mapping[str, Entry], weights: Mapping[str, Array]
) -> dict[str, Difference]:
    wrong = {}
    for name, right in weights.items():
        if name not in entries or np.prod(entries[name].shape) != right.size:
            raise UsageError(
                f"{path} is of another model: it has no `{name}` of {list(right.shape)}"
            )
        kind, stored = (
            entries[name].type,
            whisper_file.read(path, entries[name]).reshape(right.shape),
        )
        found = metrics.difference(right, stored)
        if kind.name in PLAIN_TYPES:  # One element is enough. A float32 file may come from float16.
            is_right = np.allclose(
                stored.astype(np.float32), right, rtol=4 * metrics.HALF, atol=1e-7
            )
        else:
            is_right = found.error <= 8 * 2 ** (-8 * kind.block_bytes / kind.block)
        if not is_right:
            wrong[name] = found
    return wrong


def _faults(
    wrong: Mapping[str, Difference],
    path: Path,
    entries: Mapping[str, Entry],
    weights: Mapping[str, Array],
    job: Job,
) -> tuple[Fault, ...]:
    if not wrong:
        return ()
    name, *others = wrong
    right = weights[name]
    stored = whisper_file.read(path, entries[name]).reshape(right.shape)
    fault = Fault(
        kind=Kind.WEIGHT,
        tensor=name,
        tensor_difference=wrong[name],
        other_tensors=tuple(others),
        is_transposed=metrics.is_transposed(right, stored),
        count=len(wrong),
        capsule=save_capsule(job.out, (right, stored)),
    )
    return (fault,)


def _stored(name: str, entry: Entry) -> Operation:
    return Operation(
        name="stored", node=name, dtype=entry.type.name, shape=entry.shape, is_stored=True
    )


def _convert(name: str, config: Any, weights: Mapping[str, Array], path: Path) -> None:
    helper = backend("torch.pretrained").helper
    tokenizer, filters = (
        helper("AutoTokenizer", name),
        helper("AutoFeatureExtractor", name).mel_filters,
    )
    # GPT-2's vocabulary writes each byte as a printable character.
    printable = [*range(33, 127), *range(161, 173), *range(174, 256)]
    others = [byte for byte in range(256) if byte not in printable]
    byte_of = {chr(b): b for b in printable} | {chr(256 + n): b for n, b in enumerate(others)}
    count = tokenizer.convert_tokens_to_ids("<|endoftext|>") + 1
    words = tokenizer.convert_ids_to_tokens(range(count))
    tokens = [bytes(byte_of[character] for character in word) for word in words]
    whisper_file.write(
        path, [getattr(config, n) for n in _SIZES], filters.T, tokens, weights.items()
    )
