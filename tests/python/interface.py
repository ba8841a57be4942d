"""Prints all that users may rely on: Python's names and signatures, and the commands' flags."""

import ast
import enum
import importlib
import inspect
import pkgutil
import textwrap

import click

import roost
import roost.config
from roost.cli._main import commands

PLAIN = (type(None), bool, int, float, str, tuple)
PROTOCOLS = {"call", "enter", "aenter", "await", "iter", "aiter", "next", "len", "getitem"}
# Users get these from Roost, so their constructors may change.
NOT_MADE_BY_USERS = """Borrow Context Endpoint HostMesh PortReceiver ProcMesh Shard Sharded Share
    Step UndeliverableMessage""".split()  # noqa: SIM905


def signature(function):
    """Without annotations, whose spelling differs between versions of Python."""
    try:
        parameters = inspect.signature(function).parameters.values()
    except (TypeError, ValueError):
        return "(...)"

    def bare(each):
        is_plain = each.default is each.empty or type(each.default) in PLAIN
        return each.replace(annotation=each.empty, default=each.default if is_plain else ...)

    public = [bare(each) for each in parameters if each.name != "self"]
    return str(inspect.Signature(public)).replace("Ellipsis", "...")


def is_ours(thing):
    return getattr(thing, "__module__", "").partition(".")[0] == "roost"


def set_by_constructor(cls):
    try:
        source = inspect.getsource(vars(cls)["__init__"])
    except (KeyError, TypeError, OSError):
        return set()
    return {
        node.attr
        for node in ast.walk(ast.parse(textwrap.dedent(source)))
        if isinstance(node, ast.Attribute)
        and isinstance(node.ctx, ast.Store)
        and ast.unparse(node.value) == "self"
    }


def members(cls):
    for owner in filter(is_ours, cls.__mro__):
        for name in {*vars(owner), *inspect.get_annotations(owner), *set_by_constructor(owner)}:
            if not name.startswith("_") or (name.endswith("__") and name[2:-2] in PROTOCOLS):
                member = getattr(cls, name, None)
                yield name + (signature(member) if inspect.isroutine(member) else "")


def lines_of(name, thing):
    if not inspect.isclass(thing):
        yield name + (signature(thing) if callable(thing) else "")
    elif issubclass(thing, BaseException):
        bases = (base.__name__ for base in thing.__mro__[1:-1])
        yield f"{name} is {', '.join(base for base in bases if not base.startswith('_'))}"
    else:
        is_made = is_ours(thing.__init__) and not issubclass(thing, enum.Enum)
        is_made &= thing.__name__ not in NOT_MADE_BY_USERS
        yield name + (signature(thing.__init__) if is_made else "")
    if inspect.isclass(thing):
        yield from (f"{name}.{member}" for member in sorted(set(members(thing))))


def public_modules(package=roost):
    yield package
    for found in pkgutil.iter_modules(getattr(package, "__path__", [])):
        if not found.name.startswith("_"):
            yield from public_modules(importlib.import_module(f"{package.__name__}.{found.name}"))


def python_lines():
    first_names = {}
    for module in public_modules():
        own = [n for n, v in vars(module).items() if getattr(v, "__module__", 0) == module.__name__]
        names = [*getattr(module, "__all__", own), *getattr(module, "_OF_TENSORS", ())]
        for short in sorted(name for name in names if not name.startswith("_")):
            name, thing = f"{module.__name__}.{short}", getattr(module, short)
            first = first_names.setdefault(id(thing), name) if callable(thing) else name
            yield from lines_of(name, thing) if first == name else [f"{name} = {first}"]


def command_lines():
    for name, command in sorted(commands.commands.items()):
        yield f"roost {name}"
        for each in command.params:
            choices = f" {'|'.join(each.type.choices)}" if type(each.type) is click.Choice else ""
            has_default = type(each.default) in PLAIN and each.default not in (None, ())
            default = f" = {each.default}" if has_default else ""
            yield from (f"roost {name} {spelling}{choices}{default}" for spelling in each.opts)


if __name__ == "__main__":
    settings = (f"roost.config {key} = {value!r}" for key, value in roost.config._DEFAULTS.items())
    print(*python_lines(), *settings, *command_lines(), sep="\n")
