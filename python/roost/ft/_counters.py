"""Reads the script's loop for a number that steers the training and that a restart would reset.

Most numbers that a loop carries along only serve its log, and only the source tells them apart.
Where it leaves doubt, nothing is refused.
"""

from __future__ import annotations

import ast
import linecache
from collections.abc import Iterator, Mapping
from types import FrameType
from typing import Any

from torch.optim import Optimizer

from roost.ft._variables import attributes_of, variables_of

_FUNCTIONS = (ast.FunctionDef, ast.AsyncFunctionDef)


def check_counters(frame: FrameType) -> None:
    """The frame is at the head of its loop over the steps."""
    file, variables = frame.f_code.co_filename, variables_of(frame)
    try:
        tree = ast.parse("".join(linecache.getlines(file)))
    except (SyntaxError, ValueError):  # The file has changed since it was imported.
        return
    for name, statements in _counters(tree, frame.f_lineno):
        is_number = type(variables.get(name)) in (int, float)
        if is_number and (use := _Steering(tree, variables).use(name, statements)):
            raise RuntimeError(
                f"`{name}` is carried from step to step and steers the training, in line "
                f"{use.lineno} of {file}, but a restart would reset it; compute it from "
                "step.number or share.number, or keep it in a dict of state"
            )


def _counters(tree: ast.Module, line: int) -> Iterator[tuple[str, list[ast.stmt]]]:
    """The variables that the loop updates, each with the statements that their values can reach."""
    around = [
        node
        for node in ast.walk(tree)  # From the outermost.
        if isinstance(node, ast.stmt) and node.lineno <= line <= (node.end_lineno or 0)
    ]
    loop = next((each for each in reversed(around) if isinstance(each, ast.For)), None)
    if loop is None or line > (loop.iter.end_lineno or 0) or not _calls(loop.iter, "steps"):
        return
    scope = [tree, *(each for each in around if isinstance(each, _FUNCTIONS))][-1]
    statements, body = list(_statements(scope)), list(_statements(loop))
    before = statements[: statements.index(loop)]
    after = statements[len(before) + 1 + len(body) :]
    made_at = min((each.lineno for each in before if _calls(each, "Replica")), default=0)
    # Those that an object's load_state_dict may set.
    shared = {
        name
        for node in ast.walk(tree)
        if isinstance(node, ast.Global | ast.Nonlocal)
        for name in node.names
    }
    updated = {name for each in body for name, value in _assigned(each) if name in _names(value)}
    for name in sorted(updated - shared):
        starts = [(s.lineno, v) for s in before for target, v in _assigned(s) if target == name]
        # Once there is a Replica, a variable may start from the restored state.
        if (starts or made_at) and not any(at >= made_at and _names(v) for at, v in starts):
            yield name, body + body + after


class _Steering:
    """Knows the statements by which a value changes the training."""

    def __init__(self, tree: ast.Module, variables: Mapping[str, Any]) -> None:
        self._steppers = {
            name
            for name, each in variables.items()
            if any(
                issubclass(type(e), Optimizer) for e in (each, attributes_of(each).get("optimizer"))
            )
        }
        self._groups = {
            name
            for node in ast.walk(tree)
            if isinstance(node, ast.For) and _has_attribute(node.iter, "param_groups")
            for name in _names(node.target)
        }
        functions = (node for node in ast.walk(tree) if isinstance(node, _FUNCTIONS))
        self._setters = {each.name for each in functions if self._sets_option(each)}

    def use(self, name: str, statements: list[ast.stmt]) -> ast.stmt | None:
        """The first that steers by a value which comes from that variable."""
        derived = {name}
        for statement in statements:
            if (value := self._value_of(statement)) is not None and _names(value) & derived:
                return statement
            sources = {target: _names(each) & derived for target, each in _assigned(statement)}
            derived = (derived - sources.keys()) | {target for target in sources if sources[target]}
        return None

    def _value_of(self, statement: ast.stmt) -> ast.AST | None:
        match statement:
            case ast.If(test) if any(map(self._steps, ast.walk(statement))):
                return test
            case ast.If(test) if self._sets_option(statement):
                return test
            case ast.Assign(value=value) | ast.AugAssign(value=value) if self._sets_option(
                statement
            ):
                return value
            case ast.AugAssign(op=ast.Sub(), value=value) if _has_attribute(value, "grad"):
                return value
            case ast.Expr(ast.Call(ast.Attribute(attr="backward"), [loss, *_])):
                return loss  # The other arguments are mostly metrics.
            case ast.Expr(ast.Call(ast.Attribute(attr="add_" | "sub_")) as call):
                return call if _has_attribute(call, "grad") else None
            case ast.Expr(ast.Call(ast.Name(function)) as call) if function in self._setters:
                return call
            case ast.Expr(call) if self._steps(call):
                return call
        return None

    def _steps(self, node: ast.AST) -> bool:
        match node:
            case ast.Call(ast.Attribute(ast.Name(name), "step" | "step_update")):
                return name in self._steppers
        return False

    def _sets_option(self, node: ast.AST) -> bool:
        """An optimizer's, as in `group["lr"] = rate`."""
        return any(
            _has_attribute(each.value, "param_groups") or _names(each.value) & self._groups
            for each in ast.walk(node)
            if isinstance(each, ast.Subscript) and isinstance(each.ctx, ast.Store)
        )


def _statements(node: ast.AST) -> Iterator[ast.stmt]:
    """In their order, without those of inner functions."""
    for child in ast.iter_child_nodes(node):
        if isinstance(child, ast.stmt):
            yield child
        if not isinstance(child, (*_FUNCTIONS, ast.ClassDef)):
            yield from _statements(child)


def _assigned(statement: ast.stmt) -> Iterator[tuple[str, ast.AST]]:
    """Each variable, with what its new value is made of."""
    pairs: list[tuple[ast.expr, ast.AST]] = []
    match statement:
        case ast.Assign(targets, value):
            pairs += [(target, value) for target in targets]
        case ast.AugAssign(target):
            pairs.append((target, statement))
        case ast.AnnAssign(target, _, ast.expr() as value) | ast.For(target, value):
            pairs.append((target, value))
    for target, source in pairs:
        if isinstance(target, ast.Name):
            yield target.id, source
        elif isinstance(target, ast.Tuple):
            parts = source.elts if isinstance(source, ast.Tuple) else [source] * len(target.elts)
            pairs += zip(target.elts, parts, strict=False)


def _names(node: ast.AST) -> set[str]:
    nodes = list(ast.walk(node))
    own = {name for e in nodes if isinstance(e, ast.comprehension) for name in _names(e.target)}
    return {each.id for each in nodes if isinstance(each, ast.Name)} - own


def _has_attribute(node: ast.AST, name: str) -> bool:
    return any(isinstance(each, ast.Attribute) and each.attr == name for each in ast.walk(node))


def _calls(node: ast.AST, function: str) -> bool:
    called = (each.func for each in ast.walk(node) if isinstance(each, ast.Call))
    return any(ast.unparse(each).rpartition(".")[2] == function for each in called)
