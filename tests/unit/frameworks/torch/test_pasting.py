"""The line that is printed computes what the verified replay computed."""

import ast
import itertools
import linecache
import sys
from contextlib import ExitStack

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from firstfault.frameworks.torch.base.places import Place
from firstfault.frameworks.torch.fixes import pasting
from firstfault.frameworks.torch.fixes.rewriting import Rewrite
from firstfault.watched.sites import Span

OPERANDS = ["a", "a + b", "(a - b)", "-a", "a * b", "a if on else b", "a[:]", "a ** 2", "(a\n + b)"]
# The operation that is changed, the operand's place in it, and how that is written.
FORMS = [
    ("sqrt", 0, "torch.sqrt({})"),
    ("sqrt", 0, "({}).sqrt()"),
    ("div", 1, "b / ({})"),
    ("div", 1, "2 / ({})"),
    ("div", 1, "b.div({})"),
    ("pow", 0, "({}) ** 0.5"),
    ("mul", 0, "3 * ({})"),
]
SURROUNDINGS = ["y = {}", "y = -{} * b", "y = (b,\n  {})[1]", "é = 'é'; y = b - {}  # {{}}"]
CHANGES = [
    lambda key: {"operands": {key: "({0} + 0.5)"}},
    lambda key: {"operands": {key: "{0}.clamp(min=2.5)"}},
    lambda key: {"operands": {key: "{0}.double()"}, "result": "{call}.float()"},
]
NUMBERS = itertools.count()


def run(source, file):
    variables = {"a": torch.tensor([2.0, 3.0]), "b": torch.tensor([1.5, 0.25]), "on": True}
    exec(compile(source, file, "exec"), {"torch": torch}, variables)
    return variables["y"]


@pytest.mark.skipif(sys.version_info < (3, 11), reason="columns are not known")
@given(*map(st.sampled_from, (OPERANDS, FORMS, SURROUNDINGS, CHANGES)))
def test_pasted_line_computes_what_was_verified(operand, form, surroundings, change):
    op, key, written = form
    marked = surroundings.format(f"[{written.format(operand)}][0]")
    file = f"/program/{next(NUMBERS)}.py"
    linecache.cache[file] = (0, None, marked.splitlines(keepends=True), file)
    node = next(n for n in ast.walk(ast.parse(marked)) if isinstance(n, ast.List)).elts[0]
    # A method's span starts at its name, where that is on a later line.
    is_split = written.endswith(".sqrt()") and "\n" in operand
    start = (
        (node.end_lineno, node.end_col_offset - 6) if is_split else (node.lineno, node.col_offset)
    )
    span = Span(file, start[0], node.end_lineno, start[1], node.end_col_offset)
    rewrite = Rewrite(span, op, seen=[], **change(key))
    with ExitStack() as undo:
        rewrite.install(undo)
        verified = run(marked, file)
    names = type("Names", (), {"modules": []})

    edit = pasting.of_rewrite(rewrite, rewrite.seen[0], Place(op, ()), names)

    lines = marked.split("\n")
    lines[edit.line - 1 : edit.last_line] = edit.lines
    torch.testing.assert_close(
        run("\n".join(lines), "pasted"), verified, rtol=0, atol=0, equal_nan=True
    )
