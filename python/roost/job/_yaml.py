"""Reads the YAML files that users give for a scheduler."""

from __future__ import annotations

import collections
import contextlib
import json
from pathlib import Path
from typing import Any

from roost._common.options import InputError
from roost._common.text_files import read_blocks
from roost.job._errors import import_optional

_MAX_CHARACTERS = 1 << 18
_MAX_NODES = 100_000


def read_yaml(path: Path, what: str) -> object:
    """Returns the file's one document. `what` names that in errors."""
    yaml, text = import_optional("yaml", "pyyaml"), ""
    for block in read_blocks(path):
        if len(text := text + block) > _MAX_CHARACTERS:
            raise InputError(f"{path} is too large for a {what}")
    try:
        with contextlib.suppress(json.JSONDecodeError):  # YAML forbids the tabs that JSON may have.
            return json.loads(text, object_pairs_hook=_without_repeats)
        _check_nodes(list(yaml.compose_all(text, yaml.SafeLoader)))
        documents = [each for each in yaml.safe_load_all(text) if each is not None]
    except (yaml.YAMLError, ValueError, RecursionError) as error:
        position = getattr(error, "problem_mark", None)
        line = f", line {position.line + 1}," if position else ""
        problem = getattr(error, "problem", None) or " ".join(str(error).split())
        raise InputError(f"{path}{line} is not a {what} in YAML: {problem}") from None
    if len(documents) != 1:
        raise InputError(f"{path} must hold one {what}, not {len(documents)}")
    return documents[0]


def _check_nodes(nodes: list[Any]) -> None:
    """Aliases can make a small file endless."""
    for node in nodes:
        if len(nodes) > _MAX_NODES:
            raise ValueError("its aliases stand for too much")
        if node.id == "sequence":
            nodes += node.value
        elif node.id == "mapping":
            _without_repeats([(key.value, None) for key, _ in node.value if key.id == "scalar"])
            nodes += [part for pair in node.value for part in pair]


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    """Loading would drop one of two equal keys without a word."""
    for key, count in collections.Counter(key for key, _ in pairs).items():
        if count > 1:
            raise ValueError(f"it gives {key!r} twice")
    return dict(pairs)


def as_yaml(*documents: object) -> str:
    """Keeps the order of keys, and writes scripts as blocks, so that a dry run is easy to read."""
    yaml = import_optional("yaml", "pyyaml")

    def represent_text(dumper: Any, text: str) -> Any:
        return dumper.represent_scalar("tag:yaml.org,2002:str", text, "|" if "\n" in text else None)

    dumper: Any = type("Dumper", (yaml.SafeDumper,), {})
    dumper.add_representer(str, represent_text)
    return str(yaml.dump_all(documents, Dumper=dumper, sort_keys=False, width=1 << 20))
