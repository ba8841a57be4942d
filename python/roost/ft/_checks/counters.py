"""Reads the script's loop for a variable that steers the training and that a restart would reset.

Most numbers that a loop carries along only serve its log, and only the source tells them apart.
"""

from __future__ import annotations

import ast
from collections.abc import Iterator, Mapping
from types import FrameType
from typing import Any

from torch.optim import Optimizer

from roost.ft._script.source import (
    FUNCTIONS,
    assigned_by,
    calls,
    has_attribute,
    name_of,
    names_in,
    parse,
    statements_in,
)
from roost.ft._script.variables import attributes_of, reach, variables_of
from roost.ft._state.registered import RegisteredState


def check_counters(frame: FrameType, state: RegisteredState) -> None:
    """The frame is at the head of its loop over the steps."""
    file, line, variables = frame.f_code.co_filename, frame.f_lineno, variables_of(frame)
    tree = parse(file)
    around = [
        node
        for node in ast.walk(tree)  # From the outermost.
        if isinstance(node, ast.stmt) and node.lineno <= line <= (node.end_lineno or 0)
    ]
    head = next((each for each in reversed(around) if isinstance(each, ast.For)), None)
    if head is None or line > (head.iter.end_lineno or 0) or not calls(head.iter, "steps"):
        return
    loop = _Loop(tree, [tree, *(each for each in around if isinstance(each, FUNCTIONS))][-1], head)
    registered = [*state.modules.values(), *state.objects.values()]
    owner = variables.get("self")
    if owner is not None and reach([("self", owner)], beside=registered):
        variables |= {f"self.{name}": each for name, each in attributes_of(owner).items()}
    counters = [name for name in loop.updated() if type(variables.get(name)) in (int, float)]
    if not (names := [*counters, *loop.paired()]):
        return
    steering = _Steering(tree, variables)
    for name in names:
        if use := steering.use(name, loop.body + loop.body + loop.after):
            raise RuntimeError(
                f"`{name}` goes on from step to step and steers the training, in line {use.lineno} "
                f"of {file}, but a restart would reset it; get it from step.number, share.number "
                "or share.batch, or keep it in a dict of state"
            )


class _Loop:
    """The source of the script's loop over the steps."""

    def __init__(self, tree: ast.Module, scope: ast.AST, head: ast.For) -> None:
        self._tree, self._head = tree, head
        statements, self.body = list(statements_in(scope)), list(statements_in(head))
        self._before = statements[: statements.index(head)]
        self.after = statements[len(self._before) + 1 + len(self.body) :]
        self._joined_at = min((e.lineno for e in self._before if calls(e, "Replica")), default=0)

    def updated(self) -> list[str]:
        """The variables that it computes from themselves, and that begin alike after a restart."""
        branches = (each for each in self.body if isinstance(each, ast.If))
        conditional = {inner for each in branches for inner in statements_in(each)}
        updated, reset = set(), set()
        for statement in self.body:
            for name, value in assigned_by(statement):
                if name in names_in(value):
                    updated.add(name)
                elif statement not in conditional:
                    reset.add(name)
        return [name for name in sorted(updated - reset) if self._begins_alike(name)]

    def paired(self) -> Iterator[str]:
        """Those that `enumerate` or `zip` gives with each step."""
        match self._head.target, self._head.iter:
            case ast.Tuple([index, _]), ast.Call(ast.Name("enumerate"), [_, *start], keywords):
                if not any(map(names_in, [*start, *keywords])):
                    yield from names_in(index)
            case ast.Tuple(targets), ast.Call(ast.Name("zip"), sources):
                for target, source in zip(targets, sources, strict=False):
                    follows = calls(source, "steps") or has_attribute(source, "completed")
                    if not follows and all(map(self._begins_alike, names_in(source))):
                        yield from names_in(target)

    def _begins_alike(self, name: str) -> bool:
        """Once there is a Replica, a variable may be set from the restored state."""
        nodes = list(ast.walk(self._tree))
        if name.startswith("self."):
            outside = (each for each in nodes if each not in self.body)
            values = [value for each in outside for key, value in assigned_by(each) if key == name]
            return bool(values) and all(names_in(each) <= {name, "self"} for each in values)
        if any(isinstance(e, ast.Global | ast.Nonlocal) and name in e.names for e in nodes):
            return False
        starts = [(s.lineno, v) for s in self._before for key, v in assigned_by(s) if key == name]
        is_late = any(line >= self._joined_at and names_in(value) for line, value in starts)
        return bool(starts or self._joined_at) and not is_late


class _Steering:
    """Follows a value to the statements by which it changes the training."""

    def __init__(self, tree: ast.Module, variables: Mapping[str, Any]) -> None:
        self._steppers = {
            name
            for name, each in variables.items()
            for candidate in (each, attributes_of(each).get("optimizer"))
            if issubclass(type(candidate), Optimizer)
        }
        self._groups = {
            name
            for node in ast.walk(tree)
            if isinstance(node, ast.For) and has_attribute(node.iter, "param_groups")
            for name in names_in(node.target)
        }
        self._functions = {e.name: e for e in ast.walk(tree) if isinstance(e, FUNCTIONS)}

    def use(self, name: str, statements: list[ast.stmt], returns: bool = False) -> ast.stmt | None:
        """Finds the first statement that steers by a value from that variable, or `returns` it."""
        derived = {name}
        for statement in statements:
            if returns:
                value = statement if isinstance(statement, ast.Return) else None
                is_use = value is not None and self._comes_from(value, derived)
            else:
                is_use = self._steers(statement, derived)
            if is_use:
                return statement
            assigned = dict(assigned_by(statement))
            tainted = {key for key, value in assigned.items() if self._comes_from(value, derived)}
            if len(set(assigned.values())) == 1 and tainted & derived:  # A call hands it back.
                tainted &= derived
            derived = (derived - assigned.keys()) | tainted
        return None

    def _comes_from(self, node: ast.AST, names: set[str]) -> bool:
        if not names_in(node) & names:
            return False
        if (answer := self._follow_call(node, names, returns=True)) is not None:
            return answer
        children = ast.iter_child_nodes(node)
        return name_of(node) in names or any(self._comes_from(each, names) for each in children)

    def _follow_call(self, node: ast.AST, names: set[str], returns: bool) -> bool | None:
        """Follows the value into a function of this file. It is None for any other node."""
        if not isinstance(node, ast.Call):
            return None
        called = (name_of(node.func) or "").removeprefix("self.")
        if (function := self._functions.pop(called, None)) is None:  # So that a recursion ends.
            return None
        parameters = [each.arg for each in function.args.args if each.arg != "self"]
        given = [
            *zip(parameters, node.args, strict=False),
            *((k.arg, k.value) for k in node.keywords),
        ]
        answer = any(
            key
            and self._comes_from(value, names)
            and self.use(key, list(statements_in(function)), returns)
            for key, value in given
        )
        self._functions[called] = function
        return answer

    def _steers(self, statement: ast.stmt, names: set[str]) -> bool:
        value: ast.AST | None = None
        match statement:
            case ast.If(test, body, orelse):
                steps = [
                    any(self._steps(e) for s in part for e in ast.walk(s))
                    for part in (body, orelse)
                ]
                value = test if steps[0] != steps[1] or self._sets_option(statement) else None
            case ast.Assign() | ast.AugAssign() if self._sets_option(statement):
                value = statement.value
            case ast.AugAssign(op=ast.Sub()) if has_attribute(statement.value, "grad"):
                value = statement.value
            case ast.Expr(ast.Call(ast.Attribute(attr="backward"), [loss, *_])):
                value = loss  # The other arguments are mostly metrics.
            case ast.Expr(ast.Call(ast.Attribute(attr="add_" | "sub_")) as call):
                value = call if has_attribute(call, "grad") else None
            case ast.Expr(call) if self._steps(call):
                value = call
            case ast.Expr(call) | ast.Assign(value=call):
                return bool(self._follow_call(call, names, returns=False))
        return value is not None and self._comes_from(value, names)

    def _steps(self, node: ast.AST) -> bool:
        match node:
            case ast.Call(ast.Attribute(owner, "step" | "step_update")):
                return name_of(owner) in self._steppers
        return False

    def _sets_option(self, node: ast.AST) -> bool:
        """Whether it sets an optimizer's option, as in `group["lr"] = rate`."""
        return any(
            has_attribute(each.value, "param_groups") or names_in(each.value) & self._groups
            for each in ast.walk(node)
            if isinstance(each, ast.Subscript) and isinstance(each.ctx, ast.Store)
        )
