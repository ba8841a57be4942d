"""Builds a model on the meta device, shards it, and then gives each shard its weights.

So no proc ever needs the memory for the whole model.
"""

from __future__ import annotations

import itertools
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from safetensors import safe_open
from transformers import AutoConfig, AutoModelForCausalLM, GenerationConfig, LlamaConfig

from roost.train._models.sources import ModelSource, stored_tensors


class _NeedsWholeModel(Exception):
    """Only transformers itself can load or initialise this model, and it builds all of it."""


def meta_model(source: ModelSource) -> Any:
    """Builds the model with its parameters on the meta device. The small buffers are real."""

    def to_meta(module: object, name: str, parameter: torch.nn.Parameter) -> Any:
        if not parameter.is_meta:
            return torch.nn.Parameter(
                torch.empty_like(parameter, device="meta"), parameter.requires_grad
            )
        return None

    hook = torch.nn.modules.module.register_module_parameter_registration_hook(to_meta)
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
    """Returns the transformer's layers: the outermost modules that it says not to split."""
    names = model._no_split_modules or ()
    found = [each for each in model.modules() if type(each).__name__ in names]
    inner = {each for block in found for each in block.modules() if each is not block}
    return [each for each in found if each not in inner]


def flops_per_token(model: Any, seq_len: int) -> int:
    """Counts the forward and backward passes of a dense model, without any recomputation."""
    table, head = model.get_input_embeddings().weight, model.get_output_embeddings()
    is_tied = head is not None and head.weight is table
    multiplied = sum(each.numel() for each in model.parameters() if is_tied or each is not table)
    layers = getattr(model.config, "num_hidden_layers", 0)
    return int(6 * multiplied + 12 * layers * table.shape[1] * seq_len)


def shard(model: Any, procs: int, device: torch.device, dtype: torch.dtype | None) -> Any:
    """Applies FSDP2, which gathers layers in `dtype`, and returns the device mesh."""
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard

    torch.distributed.init_process_group("gloo" if device.type == "cpu" else "nccl")
    mesh = init_device_mesh(device.type, (procs,))
    # Otherwise autocast would keep a whole copy of the weights on each proc.
    policy = MixedPrecisionPolicy(dtype, dtype and torch.float32, cast_forward_inputs=False)
    for module in (*reversed(blocks_of(model)), model):
        fully_shard(module, mesh=mesh, mp_policy=policy)
    return mesh


@torch.no_grad()
def materialize(model: Any, source: ModelSource, device: torch.device) -> None:
    """Gives a meta model its stored or random weights, which do not depend on its sharding."""
    _allocate(model, device)
    try:
        if source.pretrained:
            _load_weights(model, source)
        else:
            _init_random(model, source, device)
    except _NeedsWholeModel as reason:
        print(f"each proc first holds the whole model, since {reason}")
        whole = _load_whole(source) if source.pretrained else _from_config(source)
        values = dict(whole.named_buffers(remove_duplicate=False))
        values |= whole.named_parameters(remove_duplicate=False)
        for name, tensor in itertools.chain(model.named_parameters(), model.named_buffers()):
            _copy_shard(tensor, values[name])


def _load_whole(source: ModelSource) -> Any:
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


def _allocate(model: Any, device: torch.device) -> None:
    """Unlike a plain to_empty, this keeps tied parameters tied, and the values of buffers."""
    buffers = {name: each.clone() for name, each in model.named_buffers()}
    earlier = torch.__future__.get_swap_module_params_on_conversion()
    torch.__future__.set_swap_module_params_on_conversion(True)
    try:
        model.to_empty(device=device)
    finally:
        torch.__future__.set_swap_module_params_on_conversion(earlier)
    for name, values in buffers.items():
        model.get_buffer(name).copy_(values)


def _copy_shard(tensor: Any, whole: Any) -> None:
    """Reads only this proc's rows of `whole`, since FSDP2 splits the first dimension."""
    if not hasattr(tensor, "device_mesh"):
        tensor.copy_(whole[...])
        return
    mesh, local = tensor.device_mesh, tensor.to_local()
    first = -(-len(tensor) // mesh.size()) * mesh.get_local_rank()
    if local.numel():
        local.copy_(whole[first : first + len(local)])


def _load_weights(model: Any, source: ModelSource) -> None:
    assert isinstance(source.origin, Path)
    if getattr(model.config, "quantization_config", None):
        raise _NeedsWholeModel("its weights are quantized")
    stored = stored_tensors(source.origin)
    prefix = f"{model.base_model_prefix}."
    names: dict[torch.Tensor, list[str]] = {}  # Tied tensors are stored under one of their names.
    for name, tensor in model.state_dict(keep_vars=True).items():
        names.setdefault(tensor, []).extend([name, name.removeprefix(prefix)])
    for tensor, spellings in names.items():
        if not (found := [each for each in dict.fromkeys(spellings) if each in stored]):
            raise _NeedsWholeModel(f"its files have no {spellings[0]}")
        name = found[0]
        for other in found[1:]:
            if not torch.equal(*(_read(stored[each], each) for each in (name, other))):
                raise ValueError(
                    f"{name} and {other} differ in {source.origin}; set tie_word_embeddings to "
                    "false in its config.json"
                )
        # It is opened for each tensor, or the pages of the whole file would count as this proc's.
        with safe_open(stored[name], "pt") as tensors:
            if (values := tensors.get_slice(name)).get_shape() != list(tensor.shape):
                raise _NeedsWholeModel(f"its files have {name} in another shape")
            _copy_shard(tensor, values)


def _read(file: Path, name: str) -> Any:
    with safe_open(file, "pt") as tensors:
        return tensors.get_tensor(name)


def _init_random(model: Any, source: ModelSource, device: torch.device) -> None:
    """Runs the model's own initialisation on an unsharded copy, one part of it at a time."""
    template, pending = meta_model(source), dict(model.named_parameters(remove_duplicate=False))
    for prefix, part, recurse in _parts(template, "", set(blocks_of(template))):
        part.to_empty(device=device, recurse=recurse)
        for parameter in part.parameters(recurse):
            parameter.fill_(torch.nan)
        part.apply(template._init_weights) if recurse else template._init_weights(part)
        for name, values in part.named_parameters(prefix, recurse):
            if values.isnan().any():
                raise _NeedsWholeModel(f"its initialisation leaves {name} out")
            if (target := pending.pop(name, None)) is not None:
                _copy_shard(target, values)
                pending = {other: each for other, each in pending.items() if each is not target}
        part.to_empty(device="meta", recurse=recurse)


def _parts(module: Any, prefix: str, blocks: set[Any]) -> Iterator[tuple[str, Any, bool]]:
    """Yields each block with its children, and each other module that has parameters without."""
    if module in blocks:
        yield prefix, module, True
        return
    for name, child in module.named_children():
        yield from _parts(child, f"{prefix}.{name}".lstrip("."), blocks)
    if module._parameters:
        yield prefix, module, False
