"""Pod templates from what users give: images, dicts, the client's objects, files and flags."""

from __future__ import annotations

import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import PurePosixPath

from roost._common.options import InputError, user_path
from roost.job._yaml import read_yaml
from roost.job.kubernetes._api import Object, official_client

_MAX_VALUES = 100_000
_QUANTITY = re.compile(r"(\d+\.?\d*|\.\d+)([KMGTPE]i|[numkMGTPE]|[eE][+-]?\d+)?", re.ASCII)
# What Roost adds to, and so must be able to read. Kubernetes checks the rest.
_CONTAINER = {
    "command": [str],
    "args": [str],
    "env": [{"name": str}],
    "ports": [{}],
    "volumeMounts": [{"mountPath": str}],
    "resources": {"requests": {}, "limits": {}},
}
_NODE_TERMS: Object = {"nodeSelectorTerms": [{"matchFields": [{}]}]}
_SHAPE = {
    "metadata": {"labels": {}, "annotations": {}},
    "spec": {
        "containers": [_CONTAINER],
        "initContainers": [{}],
        "volumes": [{}],
        "terminationGracePeriodSeconds": int,
        "affinity": {
            "nodeAffinity": {"requiredDuringSchedulingIgnoredDuringExecution": _NODE_TERMS}
        },
    },
}


@dataclass(frozen=True)
class ImageSpec:
    """The image of a mesh's pods, and the resources of each.

    Args:
        image: the name of an image whose `python3` has Roost.
        resources: each pod's requests, which are also its limits, like `{"nvidia.com/gpu": 8}`.
    """

    image: str
    resources: Mapping[str, str | int | float] | None = None


def template_of(given: object, image: ImageSpec | None = None) -> Object:
    """Checks and copies a pod, a pod template or a pod's spec. The first container is the host."""
    if given is None:
        given = {"containers": [{"name": "host"}]}
    template = _plain(given, iter(range(_MAX_VALUES)))
    if isinstance(template, dict) and template.get("kind") == "PodTemplate":
        template = template.get("template")
    if isinstance(template, dict) and "containers" in template:
        template = {"spec": template}
    _check_shape(template, _SHAPE, "template")
    assert isinstance(template, dict)
    if not template.get("spec", {}).get("containers"):
        raise ValueError("the template has no spec.containers; give a pod or a pod template")
    container = template["spec"]["containers"][0]
    if image is not None:
        _apply(image, container)
    if not isinstance(container.get("image"), str) or not container["image"].strip():
        raise ValueError("the pods need an image that has Roost")
    python = [*container.get("command", []), *container.pop("args", [])] or ["python3"]
    if not re.fullmatch(r"python[\d.]*t?", PurePosixPath(python[-1]).name):
        raise ValueError(
            f"Roost supplies the first container's command: leave it out, or let it name a Python "
            f"and no more, like [/opt/venv/bin/python], not {python}"
        )
    container["command"] = python
    metadata = template.get("metadata", {})
    kept = {key: metadata.get(key, {}) for key in ("labels", "annotations")}
    return {"metadata": kept, "spec": template["spec"]}


def template_from_flags(file: str | None, image: str | None, resources: Sequence[str]) -> Object:
    if file is None and image is None:
        raise InputError("--on kubernetes needs --image or --pod-template")
    amounts = {}
    for resource in resources:
        name, _, amount = (part.strip() for part in resource.partition("="))
        if not name or not amount:
            raise InputError(f"--resource takes NAME=AMOUNT, like cpu=8, not {resource!r}")
        amounts[name] = amount
    given = None if file is None else read_yaml(user_path(file), "pod template")
    try:
        return template_of(given, ImageSpec(image or "", amounts))
    except ValueError as error:
        raise InputError(str(error) if file is None else f"{file}: {error}") from None


def _apply(image: ImageSpec, container: Object) -> None:
    if image.image:
        container["image"] = image.image
    for name, amount in (image.resources or {}).items():
        if not _QUANTITY.fullmatch(str(amount)):
            raise ValueError(f"{name} takes an amount like 8, 500m or 64Gi, not {amount!r}")
        # A GPU must be given as a limit, which its request must equal.
        for bound in ("requests", "limits"):
            container.setdefault("resources", {}).setdefault(bound, {})[name] = str(amount)


def _plain(value: object, budget: Iterator[int], depth: int = 0) -> object:
    """Copies a value as JSON would hold it, without the nulls."""
    if depth > 50 or next(budget, None) is None:
        raise ValueError("the template is too large, or contains itself")
    if isinstance(value, Mapping):
        entries = ((str(key), each) for key, each in value.items() if each is not None)
        return {key: _plain(each, budget, depth + 1) for key, each in entries}
    if isinstance(value, list | tuple):
        return [_plain(each, budget, depth + 1) for each in value]
    if isinstance(value, str | int | float):
        return value
    if hasattr(value, "to_dict"):
        serialized = official_client().client.ApiClient().sanitize_for_serialization(value)
        return _plain(serialized, budget, depth + 1)
    raise ValueError(f"the template cannot hold {value!r}; put it in quotes if it is text")


def _check_shape(value: object, shape: object, path: str) -> None:
    kind = shape if isinstance(shape, type) else type(shape)
    if not isinstance(value, kind):
        noun = {dict: "a mapping", list: "a list", str: "text", int: "a whole number"}[kind]
        raise ValueError(f"{path} must be {noun}")
    if isinstance(value, dict) and isinstance(shape, dict):
        for key in shape.keys() & value.keys():
            _check_shape(value[key], shape[key], f"{path}.{key}")
    elif isinstance(value, list) and isinstance(shape, list):
        for index, each in enumerate(value):
            _check_shape(each, shape[0], f"{path}[{index}]")
