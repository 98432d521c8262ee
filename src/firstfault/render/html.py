"""Reports as one page that opens offline. All text in it is escaped."""

from __future__ import annotations

import base64
import functools
import hashlib
import itertools
import math
import re
import textwrap
import time
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from firstfault.findings import Finding, Location
from firstfault.findings.ranks import named
from firstfault.findings.report import RUNNING, ModuleFigures, Report
from firstfault.render import chart as charts
from firstfault.render import difference
from firstfault.render.finding import (
    fix_text,
    replay_command,
    sample_text,
    table_rows,
    ways_to_silence,
)
from firstfault.render.markdown import flat
from firstfault.render.summary import exception_of, summary
from firstfault.render.terminal import printable
from firstfault.rules.words import size, tally
from firstfault.storage import loss_pairs
from firstfault.storage.curves import Curve
from firstfault.storage.metrics import BEFORE_CLIPPING

_MOST_CURVES = 4
_MOST_MARKS = 50
_MOST_PARTS = 8
_OTHER_SCALE = 5  # A validation loss that stays so far above any training loss is likely a sum.
_LEAST_UPDATE = 1e-8  # A smaller share of a float32 weight is lost to rounding.


@dataclass(frozen=True)
class Run:
    folder: Path
    report: Report
    curves: Sequence[Curve] = ()


def html(runs: Sequence[Run]) -> str:
    """To share. It has no script."""
    return _render("report.html.jinja", runs=runs, live=None)


def live_html(folder: Path, report: Report, curves: Sequence[Curve]) -> str:
    """It reloads itself until the run has ended. The browser runs no script in it but ours."""
    run, script, now = Run(folder, report, curves), _script(), time.time()
    live = {
        "script": script,
        "digest": base64.b64encode(hashlib.sha256(script.encode()).digest()).decode(),
        "is_running": run.report.outcome.state == RUNNING,
        "at": int(now),
        "clock": time.strftime("%Y-%m-%d %H:%M:%S %Z", time.localtime(now)),
    }
    return _render("report.html.jinja", runs=[run], live=live)


@functools.cache
def _script() -> str:
    return Path(__file__).with_name("live.js").read_text()


def fragment(findings: Sequence[Finding], folder: Path | None = None, last_line: str = "") -> str:
    """For a notebook's page."""
    style = Path(__file__).with_name("report.css").read_text()
    nested = re.sub(r"(:root|^body) ", "& ", style, flags=re.MULTILINE)
    values = {"findings": findings, "folder": folder, "last_line": last_line, "style": nested}
    return _render("fragment.html.jinja", **values)


def _render(template: str, **values: Any) -> str:
    page: str = templates().get_template(template).render(values)
    return page.encode("ascii", "xmlcharrefreplace").decode()  # Right in any locale's pipe.


@functools.cache
def templates() -> Any:
    import jinja2

    environment = jinja2.Environment(
        loader=jinja2.FileSystemLoader(Path(__file__).parent),
        autoescape=True,
        auto_reload=False,  # A run may outlast the version that started it.
        finalize=_visible,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    helpers = (
        summary,
        exception_of,
        flat,
        fix_text,
        named,
        replay_command,
        sample_text,
        table_rows,
        tally,
        ways_to_silence,
    )
    own = {
        "blocks": _blocks,
        "excerpt": _excerpt,
        "path": _path,
        "charts": _charts,
        "shares": _shares,
        "bars": _bars,
    }
    environment.globals |= {
        **{helper.__name__: helper for helper in helpers},
        **own,
        "frame": charts,
    }
    return environment


def _visible(value: Any) -> Any:
    if hasattr(value, "__html__") or not isinstance(value, str):
        return value
    return "\n".join(map(printable, value.split("\n")))


def _blocks(text: str) -> Iterator[tuple[bool, str]]:
    """Paragraphs, and runs of indented lines, which are code."""
    for is_code, lines in itertools.groupby(text.split("\n"), lambda line: line.startswith(" ")):
        if is_code:
            yield True, textwrap.dedent("\n".join(lines))
        else:
            yield from ((False, line) for line in lines if line)


def _excerpt(finding: Finding) -> list[tuple[Location, Sequence[str], str, bool]]:
    """Each line, its text split at the marked span, its label, and whether it is blamed."""
    marks = [(item.location, item.role, False) for item in finding.related]
    if finding.location:
        marks.append((finding.location, finding.label or "", True))
    blamed = finding.location.file if finding.location else None
    marks.sort(key=lambda mark: (mark[0].file != blamed, mark[0].file, mark[0].line))
    return [(location, _split(location), label, is_first) for location, label, is_first in marks]


def _split(location: Location) -> tuple[str, str, str]:
    source = location.source or ""
    indent = len(source) - len(source.lstrip())
    start = max(indent, location.column or 0)
    end = len(source) if location.end_column is None else max(start, location.end_column)
    return source[indent:start], source[start:end], source[end:]


def _path(finding: Finding) -> list[dict[str, Any]]:
    stops = finding.evidence.get("path")
    shown = []
    for stop in stops if isinstance(stops, list | tuple) else ():
        if isinstance(stop, Mapping):
            place = stop.get("location")
            line = f"line {place.get('line')}" if isinstance(place, Mapping) else None
            name = stop.get("module") or line or "outside any module"
            shown.append({"name": name, "op": stop.get("op"), "backward": stop.get("backward")})
    return shown


def _charts(run: Run) -> list[charts.Chart]:
    def is_sound(curve: Curve) -> bool:
        return all(bucket.bad_step is None for bucket in curve.buckets)

    found = [_error_chart(run)] if run.report.command == "compare" else []
    if run.report.command == "diff":
        both = loss_pairs.read(run.folder)
        found.append(charts.chart("Loss", "step", both, difference.marks(run.report)))
    is_running = run.report.outcome.state == RUNNING  # Then a sweep's latest trials matter most.
    chosen = sorted(run.curves[:: -1 if is_running else 1], key=is_sound)[:_MOST_CURVES]
    for curve in (curve for curve in run.curves if any(curve is other for other in chosen)):
        marks = _marks(run, curve)
        of = f", optimizer {curve.optimizer}" if len(run.curves) > 1 else ""
        loss = {"loss": _points(curve, "loss"), "average": _points(curve, "running_average")}
        apart: dict[str, charts.Points] = {}
        reach = _OTHER_SCALE * max((abs(y) for _, y in loss["loss"]), default=0.0)
        for line, losses in curve.validation.items():
            points = _points(losses, "loss")
            shared = loss if any(abs(y) <= reach for _, y in points) else apart
            shared[f"validation{f', line {line}' * bool(line)}"] = points
        norm = {"gradient norm": _points(curve, "gradient_norm")}
        if not set(before := _points(curve, BEFORE_CLIPPING)) <= set(norm["gradient norm"]):
            norm = {"before clipping": before, "after": norm["gradient norm"]}
        found.append(charts.chart(f"Loss{of}", "step", loss, marks))
        found.append(charts.chart(f"Validation loss{of}", "step", apart, marks))
        found.append(charts.chart(f"Gradient norm{of}", "step", norm, marks))
        rate = {"learning rate": _points(curve, "learning_rate")}
        found.append(charts.chart(f"Learning rate{of}", "step", rate, marks, linear=True))
    return [chart for chart in (*found, _memory_chart(run.report)) if chart]


def _memory_chart(report: Report) -> charts.Chart | None:
    samples = [s for s in report.memory if all(0 <= n < 2**63 for n in vars(s).values())]
    by_step = len({sample.step for sample in samples}) > len(samples) // 4
    steps = [sample.step for sample in samples]
    by_step &= steps == sorted(steps)  # Each optimizer counts its own.
    xs = steps if by_step else [sample.model_calls for sample in samples]
    if len(set(xs)) < 2:
        return None
    peak = max(max(sample.host_bytes, sample.device_bytes) for sample in samples)
    unit, scale = ("GiB", 2**30) if peak >= 2**31 else ("MiB", 2**20)
    places = {"host": [s.host_bytes for s in samples], "device": [s.device_bytes for s in samples]}
    series = {  # Of several samples in one step, the highest.
        name: [*{x: n / scale for x, n in sorted(zip(xs, sizes, strict=True)) if n}.items()]
        for name, sizes in places.items()
    }
    found = (f for f in report.findings if "parts" in f.evidence and f.step in range(max(xs) + 2))
    marks = {f.step or 0: f.rule.partition("/")[2] for f in itertools.islice(found, int(by_step))}
    return charts.chart(f"Memory ({unit})", "step" if by_step else "call", series, marks)


def _shares(finding: Finding, key: str) -> list[tuple[str, str, float]]:
    """Each part's name, its size, and its percentage of the largest."""
    parts = finding.evidence.get(key)
    sizes = [
        (str(part.get("name")), part["bytes"])
        for part in (parts if isinstance(parts, list | tuple) else ())
        if isinstance(part, Mapping)
        and type(part.get("bytes")) is int
        and 0 < part["bytes"] < 2**63
    ][:_MOST_PARTS]
    largest = max((n for _, n in sizes), default=1)
    return [(name, size(n), round(100 * n / largest, 1)) for name, n in sizes]


def _bars(module: ModuleFigures) -> list[tuple[str, float]]:
    """Its two figures, each with a length in percent. Update sizes span powers of ten."""
    size, dead = module.update_size, module.dead_share
    powers = 1 - math.log(min(max(size or 0, _LEAST_UPDATE), 1), _LEAST_UPDATE)
    return [
        ("" if size is None else f"{size:.1e}" if size else "0", round(100 * powers, 1)),
        ("" if dead is None else f"{min(dead, 1):.0%}", round(100 * min(dead or 0, 1), 1)),
    ]


def _error_chart(run: Run) -> charts.Chart | None:
    from firstfault.render.divergence import page_chart
    from firstfault.storage.operation_table import read_points

    return page_chart(read_points(run.folder))


def _points(curve: Curve, column: str) -> charts.Points:
    """Rounded, or a chart of a clipped norm would show nothing but its rounding error."""
    points = ((x, float(f"{y:.4g}") if abs(y) < 1e308 else y) for x, y in curve.points(column))
    return [*dict.fromkeys(points)]


def _marks(run: Run, curve: Curve) -> dict[int, str]:
    """Findings, what --on-fault did, and values that are not finite; the weightiest first."""
    buckets = [b for one in (curve, *curve.validation.values()) for b in one.buckets]
    bad = [bucket for bucket in buckets if bucket.bad_step is not None]
    alarms = (f for f in run.report.findings if f.severity.value != "note")
    events = [(f.step, f.rule) for f in sorted(alarms, key=lambda f: f.severity.value != "error")]
    events += [(deed.step, deed.action) for deed in run.report.interventions]
    marks: dict[int, str] = {}
    for step, name in events[:_MOST_MARKS]:
        if step is None or not 0 <= step < 2**63:
            continue
        # Each optimizer counts its own steps, and a finding does not say whose it means.
        if len(run.curves) == 1 or any(b.step <= step <= b.last_step for b in bad):
            marks.setdefault(step, f"{name} at step {step}")
    # A ruined model has one in every later bucket, which would paint the chart red.
    for is_bad, stretch in itertools.groupby(buckets, lambda bucket: bucket.bad_step is not None):
        if is_bad and len(marks) < _MOST_MARKS:
            marks.setdefault(next(stretch).bad_step or 0, "not finite")
    return marks
