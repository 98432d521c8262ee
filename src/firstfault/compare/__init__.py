"""Find the operation at which two backends, precisions or ports of one model part."""

from __future__ import annotations

import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from firstfault.compare import session, targets
from firstfault.errors import UsageError
from firstfault.findings.report import Report, write_report
from firstfault.launch import output_folder
from firstfault.render.terminal import plain_text

__all__ = ["assert_models_agree", "compare_models"]


def compare_models(
    subject: Any,
    candidate: Any,
    *,
    inputs: Sequence[Any] = (),
    tolerance: float | None = None,
    backward: bool = False,
    graphs: int | None = None,
    out: str | os.PathLike[str] | None = None,
) -> Report:
    """What `firstfault compare` does. `report.outcome.status` is 0 if the two agree, or else 1.

    Either side is written as on the command line, or is a module, a `(model, inputs)` pair or a
    function that returns one. A list of words is a command. Each of `inputs` is a file, or a tuple
    or dict of tensors. Nothing is written without `out`. Bad input raises `UsageError`.
    """
    if not isinstance(inputs, list) and inputs != ():
        raise UsageError(
            "`inputs` is a list, with one file, tuple or dict for each run of the model"
        )
    request = session.Request(
        subject=targets.subject(subject),
        candidate=targets.candidate(candidate),
        inputs=[Path(i) if isinstance(i, str | os.PathLike) else i for i in inputs],
        tolerance=tolerance,
        backward=backward,
        graphs=graphs,
    )
    folder = None if out is None else output_folder.prepare(Path(out))
    report, _ = session.compare(request, folder, lambda text: None)
    if folder:
        write_report(report, folder)
    return report


def assert_models_agree(
    subject: Any,
    candidate: Any,
    *,
    inputs: Sequence[Any] = (),
    tolerance: float | None = None,
    backward: bool = False,
    graphs: int | None = None,
    out: str | os.PathLike[str] | None = None,
) -> Report:
    """As `compare_models`, but raises `AssertionError` with the findings if the two part."""
    __tracebackhide__ = True  # pytest then points at the caller.
    report = compare_models(
        subject,
        candidate,
        inputs=inputs,
        tolerance=tolerance,
        backward=backward,
        graphs=graphs,
        out=out,
    )
    if report.outcome.status:
        raise AssertionError("\n\n".join(map(plain_text, report.findings)))
    return report
