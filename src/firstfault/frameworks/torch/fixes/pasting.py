"""Word a remedy as a change to the program's source. Whatever cannot be raises `Unpastable`."""

from __future__ import annotations

import ast
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from torch import nn

from firstfault.findings import Edit
from firstfault.frameworks.torch.base import private, structure
from firstfault.frameworks.torch.base.names import Names
from firstfault.frameworks.torch.base.operations import Ops
from firstfault.frameworks.torch.base.places import Place
from firstfault.frameworks.torch.fixes.rewriting import Key, Rewrite, Seen, is_method, is_reflected
from firstfault.training.pasting import before_the_loop, filled
from firstfault.training.pasting import edits_or_none as edits_or_none
from firstfault.watched import sites
from firstfault.watched.sites import Span
from firstfault.watched.source_file import Change, SourceFile, Unpastable, name_of


def of_rewrite(rewrite: Rewrite, seen: Seen, place: Place, names: Names) -> Edit:
    source = SourceFile(rewrite.span.file)
    node = _operation(source, rewrite, place, names)
    is_layer = not _is_named(node, rewrite.op)
    if is_layer and rewrite.keywords and not isinstance(node.func, ast.Call):
        if rewrite.result != "{call}":
            raise Unpastable
        settings = [f"{source.text(node.func)}.{k} = {v!r}" for k, v in rewrite.keywords.items()]
        return source.adding("before", source.statement(node), settings)
    if (
        is_layer
        and not _is_simple_layer(place.module)
        and set(map(type, rewrite.operands)) != {str}
    ):
        raise Unpastable
    operands = operand_nodes(node, None if is_layer else seen.function, seen.args)
    changes = [
        source.change(operand, filled(source, template, [operand]))
        for key, template in rewrite.operands.items()
        for operand in [_pick(node, operands, key)]
    ]
    for name, value in rewrite.keywords.items():
        changes.append(source.keyword_change(node.func if is_layer else node, name, repr(value)))
    if rewrite.result != "{call}":
        call = source.changed(node, changes)
        call = call if isinstance(node, ast.Call) else f"({call})"
        if isinstance(node, ast.AugAssign) or f"{{{len(operands)}}}" in rewrite.result:
            raise Unpastable
        call = call if "{call}" in rewrite.result else ""
        changes = [source.change(node, filled(source, rewrite.result, operands[:2], call))]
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
    operands = operand_nodes(node, None, ())
    changes = [
        source.change(operand, filled(source, template, [operand]))
        for key, template in templates.items()
        if key not in unpacked
        for operand in [_pick(node, operands, key)]
    ]
    if unpacked:
        mappings = [keyword.value for keyword in node.keywords if keyword.arg is None]
        if len(mappings) != 1:
            raise Unpastable
        value = next(iter(unpacked.values())).format("v")
        text = f"{{k: {value} if k in {list(unpacked)} else v for k, v in "
        changes.append(source.change(mappings[0], f"{text}{source.atom(mappings[0])}.items()}}"))
    return source.replacing(changes)


def of_keyword(site: sites.Site | None, callee: str, name: str, word: Callable[..., str]) -> Edit:
    """Change one argument of a constructor's call. `word` gets its present source, or None."""
    if site is None:
        raise Unpastable
    source = SourceFile(site.span().file)
    node = source.operation(site.span(), callee)
    if not isinstance(node, ast.Call) or name_of(node) != callee:
        raise Unpastable
    present = next((k.value for k in node.keywords if k.arg == name), None)
    if present is None and (len(node.args) > 1 or any(k.arg is None for k in node.keywords)):
        raise Unpastable  # It may be given by position, or in a mapping.
    text = word(None if present is None else source.atom(present))
    return source.replacing([source.keyword_change(node, name, text)])


def of_set_up(module: nn.Module, names: Names, lines: Callable[[str], Sequence[str]]) -> Edit:
    """Lines that run once, before the program's loop. `lines` gets an expression for `module`."""

    def reach(name: str, root: Any) -> str | None:
        if not issubclass(type(root), nn.Module):
            return None
        path = next(
            (path for path, other in structure.named_modules(root) if other is module), None
        )
        return None if path is None else _expression(name, root, path)

    return before_the_loop(names.frames, reach, lines)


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
    if isinstance(node, ast.Subscript):
        return [node.value, node.slice]
    if isinstance(node, ast.AugAssign):
        return [None, node.value]
    if isinstance(node, ast.BinOp):
        has_number = len(args) > 1 and isinstance(args[1], int | float)
        if isinstance(node.op, ast.Add | ast.Mult) and has_number and not is_reflected(function):
            # `2 * x` reaches PyTorch as `x * 2`.
            if _is_number(node.left) == _is_number(node.right):
                raise Unpastable
            return sorted([node.left, node.right], key=_is_number)
        return [node.left, node.right]
    if any(isinstance(argument, ast.Starred) for argument in node.args):
        raise Unpastable
    if is_method(function) and isinstance(node.func, ast.Attribute):
        return [node.func.value, *node.args]
    return list(node.args)


def _operation(source: SourceFile, rewrite: Rewrite, place: Place, names: Names) -> Any:
    node = source.operation(rewrite.span, rewrite.op)
    if not _is_written(node, rewrite, place, names):
        raise Unpastable
    return node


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
    is_stock = module is not None and type(module).__module__.startswith("torch.nn.")
    return is_stock and module is not None and not private.children_of(module)


def _pick(node: Any, operands: list[Any], key: Key) -> Any:
    found = None
    if isinstance(key, str):
        keywords = getattr(node, "keywords", ())
        named = [k.value for k in keywords if k.arg and (k.arg == key or k.arg.endswith(f"_{key}"))]
        found = named[0] if len(named) == 1 else None
    elif isinstance(key, tuple):
        parts = getattr(operands[key[0]], "elts", ())
        found = parts[key[1]] if key[1] < len(parts) else None
    elif key < len(operands):
        found = operands[key]
    if found is None:
        raise Unpastable
    return found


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
        is_numbered = isinstance(root, nn.Sequential | nn.ModuleList) and part.isdecimal()
        if is_numbered:
            name += f"[{part}]"
        else:
            name += f".{part}" if part.isidentifier() else f".get_submodule({part!r})"
        root = root.get_submodule(part)
    return name
