"""Word a fix as a change to the program's source. Whatever cannot be raises `Unpastable`."""

from __future__ import annotations

import ast
from collections.abc import Mapping, Sequence
from typing import Any

from torch import nn

from firstfault.findings import Edit
from firstfault.frameworks.torch.base import private, structure
from firstfault.frameworks.torch.base.names import Names
from firstfault.frameworks.torch.base.operations import Ops
from firstfault.frameworks.torch.base.places import Place
from firstfault.frameworks.torch.fixes.rewriting import Rewrite, Seen, is_reflected
from firstfault.training import pasting
from firstfault.training.rewrites import Key
from firstfault.watched import sites
from firstfault.watched.sites import Span
from firstfault.watched.source_file import Change, SourceFile, Unpastable, name_of


def of_rewrite(rewrite: Rewrite, seen: Seen, place: Place, names: Names) -> Edit:
    source = SourceFile(rewrite.span.file)
    node = source.operation(rewrite.span, rewrite.op)
    if not _is_written(node, rewrite, place, names):
        raise Unpastable
    is_layer = not _is_named(node, rewrite.op)
    if is_layer and rewrite.keywords and not isinstance(node.func, ast.Call):
        if rewrite.result != "{call}":
            raise Unpastable
        settings = [f"{source.text(node.func)}.{k} = {v!r}" for k, v in rewrite.keywords.items()]
        return source.adding("before", source.statement(node), settings)
    is_by_keyword = set(map(type, rewrite.operands)) == {str}
    if is_layer and not (is_by_keyword or _is_simple_layer(place.module)):
        raise Unpastable
    operands = operand_nodes(node, None if is_layer else seen.function, seen.args)
    changes = pasting.changes_of(rewrite, source, node, operands, node.func if is_layer else node)
    if rewrite.without_autocast:
        return _without_autocast(source, node, rewrite.without_autocast, changes)
    return source.replacing(changes)


def is_in_library(rewrite: Rewrite, place: Place, names: Names) -> bool:
    """Whether the user's line only calls something, which is not theirs, that does this."""
    try:
        source = SourceFile(rewrite.span.file)
        node = source.operation(rewrite.span, rewrite.op)
    except Unpastable:
        return sites.owner(rewrite.span.file) != sites.USER
    return isinstance(node, ast.Call) and not _is_written(node, rewrite, place, names)


def of_inputs(span: Span, model: nn.Module, templates: Mapping[Key, str], names: Names) -> Edit:
    source = SourceFile(span.file)
    node = source.operation(span)
    if not calls_module(node, model, names):
        raise Unpastable
    named = {keyword.arg for keyword in node.keywords}
    unpacked = {k: t for k, t in templates.items() if isinstance(k, str) and k not in named}
    written = {key: template for key, template in templates.items() if key not in unpacked}
    changes = pasting.operand_changes(source, node, pasting.operand_nodes(node), written)
    if unpacked:
        mappings = [keyword.value for keyword in node.keywords if keyword.arg is None]
        if len(mappings) != 1:
            raise Unpastable
        value = next(iter(unpacked.values())).format("v")
        text = f"{{k: {value} if k in {list(unpacked)} else v for k, v in "
        changes.append(source.change(mappings[0], f"{text}{source.atom(mappings[0])}.items()}}"))
    return source.replacing(changes)


def of_set_up(module: nn.Module, names: Names, call: str) -> tuple[Edit, ...]:
    """A call that runs once, before the program's loop. Its `{}` is `module`."""

    def reach(name: str, root: Any) -> str | None:
        held = structure.named_modules(root) if issubclass(type(root), nn.Module) else ()
        return next((_expression(name, root, path) for path, m in held if m is module), None)

    return pasting.edits_or_none(pasting.before_the_loop, names.frames, reach, call)


def importing_torch(source: SourceFile, *lines: str) -> list[str]:
    return [*([] if source.imports("torch") else ["import torch"]), *lines]


def calls_module(node: Any, module: nn.Module | None, names: Names) -> bool:
    """Whether this is a call of that very module, and not of something that holds it."""
    if module is None or not isinstance(node, ast.Call):
        return False
    if isinstance(node.func, ast.Call):
        return name_of(node.func) == type(module).__name__
    held_as = {
        name
        for parent in names.modules
        for name, child in private.children_of(parent).items()
        if child is module
    }
    variables = {name for name, value in names.variables if value is module}
    return name_of(node) in held_as | variables


def operand_nodes(node: Any, function: Any, args: Sequence[Any]) -> list[Any]:
    """In the order of `Seen.args`. For the call of a module, `function` is None."""
    is_method = "Tensor" in getattr(function, "__qualname__", "").rpartition(".")[0]
    operands = pasting.operand_nodes(node, is_method)
    commutes = isinstance(node, ast.BinOp) and isinstance(node.op, ast.Add | ast.Mult)
    has_number = len(args) > 1 and isinstance(args[1], int | float)
    if not (commutes and has_number) or is_reflected(function):
        return operands
    if _is_number(node.left) == _is_number(node.right):
        raise Unpastable
    return sorted(operands, key=_is_number)  # `2 * x` reaches PyTorch as `x * 2`.


def _is_written(node: Any, rewrite: Rewrite, place: Place, names: Names) -> bool:
    layers = [place.module, *(m for m in names.modules if _holds_attention(m, place.module))]
    return _is_named(node, rewrite.op) or any(calls_module(node, m, names) for m in layers)


def _is_named(node: Any, op: str) -> bool:
    if isinstance(node, ast.Subscript):
        return op in ("index", "index_put")
    return name_of(node) == (op.rstrip("_") if isinstance(node, ast.AugAssign) else op)


def _holds_attention(module: nn.Module, inner: nn.Module | None) -> bool:
    """PyTorch's Transformer layers pass their padding masks on as they are."""
    is_stock = type(module).__module__ == nn.Transformer.__module__
    return is_stock and any(other is inner for other in structure.modules_of(module))


def _is_simple_layer(module: nn.Module | None) -> bool:
    """One that hands its arguments, in their order, to one function."""
    is_stock = type(module).__module__.startswith("torch.nn.")
    return is_stock and module is not None and not private.children_of(module)


def _is_number(node: Any) -> bool:
    if isinstance(node, ast.UnaryOp):
        return _is_number(node.operand)
    name = name_of(node) if not isinstance(node, ast.BinOp) else None
    is_cast = isinstance(node, ast.Call) and isinstance(node.func, ast.Name) and name == "float"
    is_named = not isinstance(node, ast.Call) and bool(name and (name == "inf" or name.isupper()))
    return isinstance(node, ast.Constant) or is_cast or is_named


def _without_autocast(source: SourceFile, node: Any, device: str, changes: list[Change]) -> Edit:
    statement = source.statement(node)
    if not isinstance(statement, ast.Assign | ast.AugAssign | ast.Return):
        raise Unpastable
    for other in ast.walk(statement):
        name = name_of(other) or ""
        is_product = isinstance(other, ast.BinOp) and name == "matmul"
        is_unknown = isinstance(other, ast.Call) and name not in Ops.SAME_WITHOUT_AUTOCAST
        if other is not node and (is_product or is_unknown):
            raise Unpastable
    header = importing_torch(source, f'with torch.autocast("{device}", enabled=False):')
    return source.wrapping(statement, header, changes)


def _expression(name: str, root: nn.Module, path: str) -> str:
    for part in filter(None, path.split(".")):
        if isinstance(root, nn.Sequential | nn.ModuleList) and part.isdecimal():
            name += f"[{part}]"
        else:
            name += f".{part}" if part.isidentifier() else f".get_submodule({part!r})"
        root = root.get_submodule(part)
    return name
