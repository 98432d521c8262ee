"""Choose how to compare a ggml subject with its candidate."""

from __future__ import annotations

from dataclasses import replace
from pathlib import Path
from typing import Any

from firstfault.compare import metrics
from firstfault.compare.alignment.study import compare_programs
from firstfault.compare.backends.ggml import whisper
from firstfault.compare.backends.ggml.child import build_shim
from firstfault.compare.backends.ggml.lockstep import Lockstep
from firstfault.compare.backends.ggml.whisper import WhisperProgram
from firstfault.compare.job import GRAPHS_ARE_FOR, Job
from firstfault.compare.targets import Comparer, Form, Target
from firstfault.errors import UsageError
from firstfault.observations.divergence import Comparison

PLACEHOLDER = "{input}"
LATER_TOKENS = "tokens after the first"


def comparer(subject: Target, candidate: Target, job: Job) -> Comparer:
    is_device = candidate.form is Form.DEVICE or candidate.name == "cuda"
    if subject.form is Form.COMMAND:
        if not is_device:
            raise UsageError(
                f"a command is compared on a ggml backend, and {candidate.name} is none"
            )
        shim = build_shim(job.scratch)
        return lambda given: Lockstep(
            _with_input(subject.value, given), shim, candidate.name, job
        ).comparison()
    if not is_device and candidate.form not in (Form.WHISPER_CPP, Form.GGML):
        raise UsageError(
            "a whisper.cpp model is compared with a ggml backend, whisper.cpp[:flash-attn] or "
            f"another .bin file, not {candidate.name}; a Transformers model goes first"
        )
    is_lockstep = is_device or candidate.name == "whisper.cpp"  # That one picks its own backends.
    if job.graphs and not is_lockstep:
        raise UsageError(GRAPHS_ARE_FOR)
    model = subject.path
    assert model
    whisper.program()
    shim = build_shim(job.scratch)

    def compare(given: Any) -> Comparison:
        wav = whisper.sound(given, job)
        plain = whisper.command(model, wav, flash_attention=False)
        if is_lockstep:
            return Lockstep(plain, shim, candidate.name if is_device else None, job).comparison()
        other = whisper.command(candidate.path or model, wav, flash_attention=not candidate.path)
        return _of_two_graphs(WhisperProgram(plain, shim), WhisperProgram(other, shim), job)

    return compare


def _with_input(command: list[str], given: Any) -> list[str]:
    has_place = any(PLACEHOLDER in word for word in command)
    if has_place != isinstance(given, Path):
        raise UsageError(f"--input and a {PLACEHOLDER} in the command go together")
    return [word.replace(PLACEHOLDER, str(given)) for word in command]


def _of_two_graphs(reference: WhisperProgram, candidate: WhisperProgram, job: Job) -> Comparison:
    job.progress("running both models")
    expected, got = reference.glimpse(transcribe=True), candidate.glimpse(transcribe=True)
    output = metrics.output_change(expected.outputs, got.outputs)
    output = replace(output, transcripts=(expected.text, got.text))
    floor = max(expected.floor, got.floor)
    limit = metrics.output_limit(floor) if job.tolerance is None else job.tolerance
    versions = {"ggml": got.library.version}
    if expected.floor != got.floor and job.tolerance is None and output.difference.is_finite:
        gap = "nodes and weights, since one file is quantised (use the Transformers model)"
        return Comparison(
            output=output, limit=1.0, versions=versions, gaps=(gap,), checked=frozenset()
        )
    comparison = compare_programs(
        reference, candidate, job, output=output, floor=floor, limit=limit, is_slow=True
    )
    checked = comparison.checked - {"nondeterministic", "weight"}
    return replace(comparison, versions=versions, gaps=(LATER_TOKENS,), checked=checked)
