"""Builds a model without memory, shards it, and then gives it its weights, a part at a time."""

from __future__ import annotations

import itertools
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from safetensors import safe_open
from transformers import AutoConfig, AutoModelForCausalLM, GenerationConfig, LlamaConfig

from roost.train._sources import ModelSource, stored_tensors


class _Unsuited(Exception):
    """Only transformers itself can give this model its weights."""


def hollow_model(source: ModelSource) -> Any:
    """Its parameters are on the meta device. Its buffers, which are small, are real."""

    def hollow(module: object, name: str, parameter: torch.nn.Parameter) -> Any:
        if not parameter.is_meta:
            return torch.nn.Parameter(
                torch.empty_like(parameter, device="meta"), parameter.requires_grad
            )
        return None

    hook = torch.nn.modules.module.register_module_parameter_registration_hook(hollow)
    try:
        model = _from_config(source)
    finally:
        hook.remove()
    if isinstance(source.origin, Path) and (source.origin / "generation_config.json").is_file():
        model.generation_config = GenerationConfig.from_pretrained(source.origin)
    return model


def _from_config(source: ModelSource) -> Any:
    origin = source.origin
    config = (
        AutoConfig.from_pretrained(origin) if isinstance(origin, Path) else LlamaConfig(**origin)
    )
    return AutoModelForCausalLM.from_config(config, dtype=torch.float32)  # type: ignore[no-untyped-call]


def blocks_of(model: Any) -> list[torch.nn.Module]:
    """The outermost of the modules that are not to be split."""
    names = model._no_split_modules or ()
    found = [each for each in model.modules() if type(each).__name__ in names]
    inner = {each for block in found for each in block.modules() if each is not block}
    return [each for each in found if each not in inner]


def shard(model: Any, procs: int, device: torch.device, half: torch.dtype | None) -> Any:
    """With FSDP2. Returns the ranks that see different data."""
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard

    torch.distributed.init_process_group("gloo" if device.type == "cpu" else "nccl")
    mesh = init_device_mesh(device.type, (procs,))
    # Or autocast would keep a whole copy of the weights on each proc.
    policy = MixedPrecisionPolicy(half, half and torch.float32, cast_forward_inputs=False)
    for module in (*reversed(blocks_of(model)), model):
        fully_shard(module, mesh=mesh, mp_policy=policy)
    return mesh


@torch.no_grad()
def fill(model: Any, source: ModelSource, device: torch.device) -> None:
    """The weights do not depend on how the model is sharded."""
    _give_memory(model, device)
    pending = dict(model.named_parameters(remove_duplicate=False))
    try:
        if source.pretrained:
            _load(model, source)
        else:
            _draw(hollow_model(source), pending, device)
    except _Unsuited as reason:
        print(f"each proc first holds the whole model, since {reason}")
        whole = _loaded_whole(source) if source.pretrained else _from_config(source)
        values = dict(whole.named_buffers(remove_duplicate=False))
        values |= whole.named_parameters(remove_duplicate=False)
        for name, tensor in itertools.chain(model.named_parameters(), model.named_buffers()):
            _take_part(tensor, values[name])


def _loaded_whole(source: ModelSource) -> Any:
    loaded: Any = AutoModelForCausalLM.from_pretrained(
        str(source.origin), dtype=torch.float32, output_loading_info=True
    )
    whole, report = loaded
    if missing := sorted(report["missing_keys"]):
        raise ValueError(
            f"{source.origin} lacks {len(missing)} of the model's tensors, such as {missing[0]}; "
            f"it has {min(report['unexpected_keys'], default='nothing else')} instead"
        )
    return whole


def _give_memory(model: Any, device: torch.device) -> None:
    """Unlike to_empty, it keeps tied parameters tied, and buffers as they are."""
    buffers = {name: each.clone() for name, each in model.named_buffers()}
    earlier = torch.__future__.get_swap_module_params_on_conversion()
    torch.__future__.set_swap_module_params_on_conversion(True)
    try:
        model.to_empty(device=device)
    finally:
        torch.__future__.set_swap_module_params_on_conversion(earlier)
    for name, values in buffers.items():
        model.get_buffer(name).copy_(values)


def _take_part(tensor: Any, whole: Any) -> None:
    """FSDP2 splits the first dimension. Only that part of `whole` is read."""
    if not hasattr(tensor, "device_mesh"):
        tensor.copy_(whole[...])
        return
    mesh, local = tensor.device_mesh, tensor.to_local()
    first = -(-len(tensor) // mesh.size()) * mesh.get_local_rank()
    if local.numel():
        local.copy_(whole[first : first + len(local)])


def _load(model: Any, source: ModelSource) -> None:
    assert isinstance(source.origin, Path)
    if getattr(model.config, "quantization_config", None):
        raise _Unsuited("its weights are quantized")
    stored = stored_tensors(source.origin)
    prefix = f"{model.base_model_prefix}."
    names: dict[torch.Tensor, list[str]] = {}  # Tied ones are stored under one of theirs.
    for name, tensor in model.state_dict(keep_vars=True).items():
        names.setdefault(tensor, []).extend([name, name.removeprefix(prefix)])
    for tensor, spellings in names.items():
        if not (found := [each for each in dict.fromkeys(spellings) if each in stored]):
            raise _Unsuited(f"its files have no {spellings[0]}")
        name = found[0]
        for other in found[1:]:
            if not torch.equal(*(_read(stored[each], each) for each in (name, other))):
                raise ValueError(
                    f"{name} and {other} differ in {source.origin}; set tie_word_embeddings to "
                    "false in its config.json"
                )
        # Each time anew, or the pages of the whole file would count as this proc's.
        with safe_open(stored[name], "pt") as tensors:
            if (values := tensors.get_slice(name)).get_shape() != list(tensor.shape):
                raise _Unsuited(f"its files have {name} in another shape")
            _take_part(tensor, values)


def _read(file: Path, name: str) -> Any:
    with safe_open(file, "pt") as tensors:
        return tensors.get_tensor(name)


def _draw(template: Any, pending: dict[str, Any], device: torch.device) -> None:
    """Each part of the template is whole for a moment, while the model's own rule fills it."""
    for prefix, part, is_deep in _parts(template, "", set(blocks_of(template))):
        part.to_empty(device=device, recurse=is_deep)
        for parameter in part.parameters(is_deep):
            parameter.fill_(torch.nan)
        part.apply(template._init_weights) if is_deep else template._init_weights(part)
        for name, values in part.named_parameters(prefix, is_deep):
            if values.isnan().any():
                raise _Unsuited(f"its rule for first weights leaves {name} out")
            if (target := pending.pop(name, None)) is not None:
                _take_part(target, values)
                pending = {other: each for other, each in pending.items() if each is not target}
        part.to_empty(device="meta", recurse=is_deep)


def _parts(module: Any, prefix: str, blocks: set[Any]) -> Iterator[tuple[str, Any, bool]]:
    """The blocks, and each other module's own parameters."""
    if module in blocks:
        yield prefix, module, True
        return
    for name, child in module.named_children():
        yield from _parts(child, f"{prefix}.{name}".lstrip("."), blocks)
    if module._parameters:
        yield prefix, module, False
