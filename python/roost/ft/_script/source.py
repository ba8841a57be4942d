"""Small questions about the script's source."""

from __future__ import annotations

import ast
import linecache
from collections.abc import Iterator

FUNCTIONS = (ast.FunctionDef, ast.AsyncFunctionDef)


def parse(file: str) -> ast.Module:
    try:
        return ast.parse("".join(linecache.getlines(file)))
    except (SyntaxError, ValueError):  # The file has changed since it was imported.
        return ast.parse("")


def statements_in(node: ast.AST) -> Iterator[ast.stmt]:
    """Yields them in their order, without those of inner functions."""
    for child in ast.iter_child_nodes(node):
        if isinstance(child, ast.stmt):
            yield child
        if not isinstance(child, (*FUNCTIONS, ast.ClassDef)):
            yield from statements_in(child)


def name_of(node: ast.AST) -> str | None:
    """Returns the name of a variable, such as `rate` or `self.rate`."""
    match node:
        case ast.Name() | ast.Attribute(ast.Name("self")):
            return ast.unparse(node)
    return None


def names_in(node: ast.AST) -> set[str]:
    """Returns the variables that it uses, without a comprehension's own."""
    nodes = list(ast.walk(node))
    own = {name for e in nodes if isinstance(e, ast.comprehension) for name in names_in(e.target)}
    return set(filter(None, map(name_of, nodes))) - own


def assigned_by(statement: ast.AST) -> Iterator[tuple[str, ast.AST]]:
    """Yields each variable, with what its new value is made of."""
    pairs: list[tuple[ast.expr, ast.AST]] = []
    match statement:
        case ast.Assign(targets, value):
            pairs += [(target, value) for target in targets]
        case ast.AugAssign(target):
            pairs.append((target, statement))
        case ast.AnnAssign(target, _, ast.expr() as value) | ast.For(target, value):
            pairs.append((target, value))
    for target, source in pairs:
        if name := name_of(target):
            yield name, source
        elif isinstance(target, ast.Tuple):
            parts = source.elts if isinstance(source, ast.Tuple) else [source] * len(target.elts)
            pairs += zip(target.elts, parts, strict=False)


def has_attribute(node: ast.AST, name: str) -> bool:
    return any(isinstance(each, ast.Attribute) and each.attr == name for each in ast.walk(node))


def calls(node: ast.AST, function: str) -> bool:
    called = (each.func for each in ast.walk(node) if isinstance(each, ast.Call))
    return any(ast.unparse(each).rpartition(".")[2] == function for each in called)


def is_updated_from_itself(container: str, file: str) -> bool:
    """Whether a loop reads a container of that name before it stores into it."""

    def is_it(node: ast.AST) -> bool:
        return container in (getattr(node, "id", None), getattr(node, "attr", None))

    def reads(node: ast.AST) -> bool:
        match node:
            case (
                ast.Subscript(value, ctx=ast.Load())
                | ast.Attribute(value, "get" | "items")
                | ast.Call(ast.Name("enumerate"), [value])
            ):
                return is_it(value)
        return False

    for loop in (node for node in ast.walk(parse(file)) if isinstance(node, ast.For)):
        stores = [
            each.end_lineno or 0
            for each in ast.walk(loop)
            if isinstance(each, ast.Assign) and isinstance(target := each.targets[0], ast.Subscript)
            if is_it(target.value)
        ]
        first = min((getattr(e, "lineno", 0) for e in ast.walk(loop) if reads(e)), default=None)
        if first is not None and first <= max(stores, default=0):
            return True
    return False
