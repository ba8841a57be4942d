"""Catches a script that trains without Roost, which each replica would run alone to its end.

A converted script may train something before it makes its Replica, and an import tells nothing,
since the template has made it. So the script's code is searched for a Replica or a Manager.
"""

from __future__ import annotations

import ast
import contextlib
import io
import re
import sys
import traceback
from collections import deque
from collections.abc import Callable, Iterator
from pathlib import Path
from types import CodeType
from typing import Any, NoReturn

from roost._common.objects import module_globals
from roost._run.snapshot import is_library

_ADVICE = (
    "the script trains without roost.ft, so each replica would train alone and all would save over "
    "each other. Convert its loop to a roost.ft.Replica, as docs/training/converting.md shows, "
    "or run it with torchrun. If a library makes its Replica later, import that before any training"
)
_ROOST = Path(__file__).parents[2]
_NAME = re.compile(r"\w{1,80}(\.\w{1,80}){0,8}")


def watch_for_lone_training(
    has_joined: Callable[[], bool], stop: Callable[[str], NoReturn]
) -> None:
    """Until the first backward pass, or optimizer step if that is earlier. It then leaves no trace.

    `stop` must not raise, since the script might catch that and save.
    """
    import torch
    from torch.optim.optimizer import register_optimizer_step_pre_hook

    preloaded = set(sys.modules)
    is_converted = False

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def check(*_: object) -> None:
        nonlocal is_converted
        is_converted = is_converted or has_joined() or _uses_roost(preloaded)
        if not is_converted:
            stop(_ADVICE)

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def first_backward(*args: Any, **kwargs: Any) -> Any:
        check()
        hook.remove()  # Not from within the hook, where torch is going through their list.
        autograd["_engine_run_backward"] = run_backward
        return run_backward(*args, **kwargs)

    hook = register_optimizer_step_pre_hook(check)
    # Both backward() and grad() end in it, so it sees updates that are written by hand.
    autograd = vars(torch.autograd)
    run_backward, autograd["_engine_run_backward"] = (
        autograd["_engine_run_backward"],
        first_backward,
    )


def _uses_roost(preloaded: set[str]) -> bool:
    names: set[str] = set()
    for found in _names_in_program(preloaded):
        names.update(part for name in found for part in name.split("."))
        if {"roost", "Replica"} <= names or {"torchft", "Manager"} <= names:
            return True
    return False


def _names_in_program(preloaded: set[str]) -> Iterator[set[str]]:
    """Of the running code, what it has imported, and the files beside it that it may import."""
    files: deque[Path] = deque()
    for frame, _ in traceback.walk_stack(None):
        file = Path(frame.f_code.co_filename)
        if {_ROOST / "_launch", _ROOST / "actor"}.isdisjoint(file.parents):
            files.appendleft(file)
            yield _names_in(frame.f_code)
    for name, module in sys.modules.copy().items():
        if name not in preloaded and name.partition(".")[0] not in ("roost", "torchft"):
            # A lazy module would take any getattr for a wish to import.
            with contextlib.suppress(AttributeError, KeyError, TypeError):
                files.append(Path(module_globals(module)["__file__"]))
    clue = b"torchft" if "roost.torchft" in sys.modules else b"roost"
    seen = set()
    while files:
        if (file := files.popleft()) in seen or file.suffix == ".so":
            continue
        seen.add(file)
        is_own = not is_library(str(file))
        with contextlib.suppress(OSError, SyntaxError, ValueError):
            with io.open_code(str(file.absolute())) as kept:  # As the job's snapshot has it.
                source = kept.read()
            if clue in source or is_own:
                yield _names_in(compile(source, file, "exec", dont_inherit=True))
                files += _local_modules(ast.parse(source), file.parent) if is_own else ()


def _names_in(code: CodeType) -> set[str]:
    inner = (_names_in(each) for each in code.co_consts if isinstance(each, CodeType))
    # A text may be for import_module().
    texts = (each for each in code.co_consts if isinstance(each, str) and _NAME.fullmatch(each))
    return set(code.co_names).union(texts, *inner)


def _local_modules(tree: ast.AST, folder: Path) -> Iterator[Path]:
    """The files that its imports may load, with the packages on the way."""
    for name in _imports_in(tree):
        level = len(name) - len(name.lstrip("."))
        for path in [folder, *folder.parents][level - 1 : level] or {folder, Path(sys.path[0])}:
            yield from [path / "__init__.py"] if level else []
            for part in filter(None, name.split(".")):
                yield from (path / f"{part}.py", (path := path / part) / "__init__.py")


def _imports_in(tree: ast.AST) -> Iterator[str]:
    for node in ast.walk(tree):
        match node:
            case ast.Import(names):
                yield from (each.name for each in names)
            case ast.ImportFrom(module, names, level):
                package = "." * level + (f"{module}." if module else "")
                yield from (package + each.name for each in names)
            case ast.Call(ast.Name(call) | ast.Attribute(_, call), [ast.Constant(str(name)), *_]):
                if call in ("import_module", "__import__"):
                    yield name
