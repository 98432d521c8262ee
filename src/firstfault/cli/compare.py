"""Find the operation at which two backends, precisions or ports of one model part."""

from __future__ import annotations

import argparse
import sys
from pathlib import Path

from firstfault.cli import INTERRUPTED_STATUS
from firstfault.errors import UsageError
from firstfault.launch import output_folder
from firstfault.render.terminal import Terminal


def configure(parser: argparse.ArgumentParser) -> None:
    parser.usage = "%(prog)s [OPTIONS] SUBJECT --candidate CANDIDATE | [OPTIONS] -- COMMAND..."
    add = parser.add_argument
    add(
        "subject",
        nargs="*",
        metavar="SUBJECT",
        help="file.py:function, hf:NAME, a model folder, model.onnx, ggml-model.bin, or a command",
    )
    add(
        "--candidate",
        required=True,
        help="float16, bfloat16, autocast-float16, autocast-bfloat16, int8, cuda, compile, "
        "onnxruntime, batched, left-padded, right-padded, kv-cache, sdpa, attention:NAME, "
        "whisper.cpp[:flash-attn], a ggml backend, or another SUBJECT",
    )
    add("--input", metavar="FILE", type=Path, action="append", default=[], help="may be repeated")
    add("--tolerance", metavar="ERROR", type=float, help="relative error to allow (by the type)")
    add("--backward", action="store_true", help="compare gradients too (PyTorch)")
    add("--graphs", metavar="N", type=int, help="graphs to compare on a ggml backend (16)")
    add("--out", metavar="DIR", type=Path, help="folder for report.json (.firstfault/run-N)")


def execute(options: argparse.Namespace) -> int:
    import traceback

    from firstfault.compare import session, targets
    from firstfault.compare.job import one_line
    from firstfault.render.divergence import chart_lines, summary
    from firstfault.render.progress import Progress

    words = options.subject
    if not words:
        raise UsageError("nothing to compare; give SUBJECT or -- COMMAND")
    if len(words) > 1 and targets.is_model(words[0]):
        raise UsageError(
            f"{words[0]} is no program that can be run, and a model takes no further words; "
            f"give {words[1]} with --candidate or --input"
        )
    folder, terminal = output_folder.prepare(options.out), Terminal(stderr=True)
    try:
        request = session.Request(
            subject=targets.subject(words[0] if targets.is_model(words[0]) else words),
            candidate=targets.candidate(options.candidate),
            inputs=options.input,
            tolerance=options.tolerance,
            backward=options.backward,
            graphs=options.graphs,
        )
        with Progress(sys.stderr) as progress:
            report, rows = session.compare(request, folder, progress.show)
    except (Exception, KeyboardInterrupt) as error:
        is_ours = not isinstance(error, UsageError | KeyboardInterrupt)
        reason = f"firstfault failed with {one_line(error)}" if is_ours else str(error)
        details = traceback.format_exc() if is_ours else None
        report = session.unable(words, options.candidate, reason or "interrupted", details)
        terminal.say(f"error: {report.watched.gaps[0]}")
        terminal.say(f"nothing was compared. {output_folder.store(report, folder)}")
        return (
            INTERRUPTED_STATUS
            if isinstance(error, KeyboardInterrupt)
            else report.outcome.exit_status
        )
    if lines := chart_lines(rows, getattr(sys.stderr, "encoding", None)):
        terminal.write("\n".join(["", *lines, *([] if report.findings else [""])]))
    for finding in report.findings:
        terminal.show_finding(finding, folder)
    terminal.say(f"{summary(report)} {output_folder.store(report, folder)}")
    return report.outcome.exit_status
