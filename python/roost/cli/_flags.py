"""Turns settings classes into flags, and fills them from flags and a config file."""

from __future__ import annotations

import dataclasses
import difflib
import re
import sys
from collections.abc import Mapping
from pathlib import Path
from typing import Any, TypeVar

import click

from roost._common.errors import InputError
from roost._common.options import user_path
from roost._common.text_files import read_blocks

if sys.version_info >= (3, 11):
    import tomllib
else:
    import tomli as tomllib

S = TypeVar("S")

_MAX_CONFIG_BYTES = 1 << 20
_OTHERS_NAMES = {
    "batch_size": "share_size",
    "learning_rate": "lr",
    "max_grad_norm": "clip",
    "max_length": "seq_len",
    "output_dir": "out",
}


def flags_for(*classes: type[Any]) -> list[click.Parameter]:
    flags: list[click.Parameter] = [
        click.Option(
            [field.name, "--" + field.name.replace("_", "-"), *field.metadata["aliases"]],
            default=field.default,
            multiple=isinstance(field.default, tuple),
            show_default=field.default not in (None, ()),
            is_flag=field.default is False or None,
            **{key: field.metadata[key] for key in ("type", "help", "metavar")},
        )
        for cls in classes
        for field in dataclasses.fields(cls)
    ]
    config = click.Option(
        ["--config"],
        metavar="FILE.toml",
        help="The same settings in a file. Flags win.",
        is_eager=True,
        expose_value=False,
        callback=_take_defaults_from_file,
    )
    return [*flags, config]


def settings_from(cls: type[S], values: Mapping[str, Any]) -> S:
    return cls(**{field.name: values[field.name] for field in dataclasses.fields(cls)})  # type: ignore[arg-type]


def _take_defaults_from_file(context: click.Context, _: click.Parameter, name: str | None) -> None:
    if name is None:
        return
    flags = {
        flag.name: flag
        for flag in context.command.params
        if isinstance(flag, click.Option) and flag.name and flag.expose_value
    }
    defaults: dict[str, Any] = {}
    text, settings = _read_toml(user_path(name))
    for spelling, value in settings.items():
        found = re.search(rf"^[ \t\[\"']*{re.escape(spelling)}[\"' \t]*[=.\]]", text, re.MULTILINE)
        line = text.count("\n", 0, found.start()) + 1 if found else None
        place = name if line is None else f"{name}, line {line}"
        key = spelling.strip().lower().replace("-", "_")
        if key not in flags:
            near = difflib.get_close_matches(_OTHERS_NAMES.get(key, key), flags, n=1)
            hint = f"did you mean {near[0]!r}?" if near else "the settings are the flags' names"
            raise InputError(f"{place}: there is no setting {spelling!r}; {hint}")
        if key in defaults:
            raise InputError(f"{place}: {key} is set twice")
        items = value if flags[key].multiple and isinstance(value, list) else [value]
        if any(isinstance(item, dict | list) for item in items):
            raise InputError(f"{place}: {spelling} cannot be a table or a list")
        if flags[key].is_flag and value == "":
            raise InputError(f"{place}: {spelling} is empty; give true or false")
        try:
            converted = [flags[key].type.convert(item, None, None) for item in items]
        except click.BadParameter as error:
            raise InputError(f"{place}: {spelling}: {error.message}") from None
        defaults[key] = converted if flags[key].multiple else converted[0]
    context.default_map = defaults


def _read_toml(path: Path) -> tuple[str, dict[str, Any]]:
    if path.is_file() and path.stat().st_size > _MAX_CONFIG_BYTES:
        raise InputError(f"{path} is larger than 1 MiB, the limit for a config file")
    text = "".join(read_blocks(path))
    try:
        return text, tomllib.loads(text)
    except (ValueError, RecursionError) as error:
        raise InputError(f"{path} is not valid TOML: {error}") from None
