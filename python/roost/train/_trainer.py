"""The training loop of `roost train`. Every replica runs it, and it knows nothing of faults."""

from __future__ import annotations

import math
import os
import shutil
import tempfile
from pathlib import Path
from typing import Any

import torch
import torch._dynamo  # An optimizer's first step would import it, at each restart.
import transformers
from transformers import AutoConfig, AutoModelForCausalLM, LlamaConfig

import roost.ft
from roost._launch.run_folder import flush
from roost.train._batches import Batches
from roost.train._device import choose_device, half_type
from roost.train._recipe import Recipe
from roost.train._sources import ModelSource
from roost.train._tokenizers import load_tokenizer

_FINAL_LR_FRACTION = 0.1


def train(recipe: Recipe) -> None:
    settings = recipe.settings
    transformers.utils.logging.disable_progress_bar()  # type: ignore[no-untyped-call]
    device, description = choose_device(settings.device, recipe.deterministic)
    print(f"pid {os.getpid()} computes on {description}")
    torch.manual_seed(settings.seed)
    model = build_model(recipe.model).train()
    data_group = _shard(model, recipe.procs, device) if recipe.procs > 1 else None
    if data_group is None:
        model.to(device)
    matrices = [parameter for parameter in model.parameters() if parameter.dim() > 1]
    vectors = [parameter for parameter in model.parameters() if parameter.dim() <= 1]
    groups: list[dict[str, Any]] = [{"params": matrices}, {"params": vectors, "weight_decay": 0.0}]
    optimizer = torch.optim.AdamW(
        groups,
        lr=recipe.lr,
        betas=(0.9, 0.95),
        weight_decay=settings.weight_decay,
    )
    schedule = torch.optim.lr_scheduler.LambdaLR(
        optimizer, lambda done: lr_factor(done, recipe.warmup, settings.steps)
    )
    batches = Batches(
        recipe.tokens, recipe.token_dtype, settings.seq_len, settings.share_size, settings.seed
    )

    replica = roost.ft.Replica(
        model,
        {"optimizer": optimizer, "schedule": schedule},
        shares=settings.shares,
        data=batches,
        seed=settings.seed,
        data_group=data_group,
        scale_loss=settings.dtype == "fp16",
    )
    half = half_type(settings.dtype, device)
    print(f"pid {os.getpid()} has the state of step {replica.completed}")
    for step in replica.steps(settings.steps):
        for share in step.shares():
            batch = share.batch.to(device)
            inputs, targets = batch[:, :-1], batch[:, 1:]
            with torch.autocast(device.type, half, enabled=half is not None):
                logits = model(input_ids=inputs, use_cache=False).logits.float()
            loss = torch.nn.functional.cross_entropy(logits.flatten(0, 1), targets.flatten())
            share.backward(loss, weight=targets.numel())
        if settings.clip > 0:
            torch.nn.utils.clip_grad_norm_(model.parameters(), settings.clip)
        optimizer.step()
        schedule.step()
    replica.once(lambda: _save(model, recipe))


def _shard(model: Any, procs: int, device: torch.device) -> Any:
    """With FSDP2, which moves it a block at a time. Returns the ranks that see different data."""
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import fully_shard

    torch.distributed.init_process_group("gloo" if device.type == "cpu" else "nccl")
    mesh = init_device_mesh(device.type, (procs,))
    names = model._no_split_modules or ()
    for block in reversed([each for each in model.modules() if type(each).__name__ in names]):
        fully_shard(block, mesh=mesh)
    fully_shard(model, mesh=mesh)
    return mesh


def build_model(source: ModelSource) -> Any:
    if not isinstance(source.origin, Path):
        config = LlamaConfig(**source.origin)
    elif source.pretrained:
        return AutoModelForCausalLM.from_pretrained(source.origin, dtype=torch.float32)
    else:
        config = AutoConfig.from_pretrained(source.origin)
    return AutoModelForCausalLM.from_config(config, dtype=torch.float32)  # type: ignore[no-untyped-call]


def lr_factor(done: int, warmup: int, steps: int) -> float:
    """A linear rise, then half a cosine down to a tenth at the last step."""
    if done < warmup:
        return (done + 1) / warmup
    fraction = min((done - warmup) / max(steps - 1 - warmup, 1), 1.0)
    return _FINAL_LR_FRACTION + (1 - _FINAL_LR_FRACTION) * (1 + math.cos(math.pi * fraction)) / 2


def _save(model: Any, recipe: Recipe) -> None:
    if recipe.procs > 1:
        weights = {
            name: (value.full_tensor() if hasattr(value, "full_tensor") else value).cpu()
            for name, value in model.state_dict().items()
        }
        if torch.distributed.get_rank() != 0:
            return
        model = build_model(recipe.model)  # FSDP2 has changed the other's class.
        model.load_state_dict(weights)
    if recipe.output.exists():  # Its writer died before it could say so.
        return
    draft = Path(tempfile.mkdtemp(dir=recipe.scratch), "model")
    model.save_pretrained(draft, max_shard_size="1000GB")
    shutil.copymode(draft / "config.json", draft / "model.safetensors")  # Else it is 0600.
    load_tokenizer(recipe.tokenizer).save(draft)
    flush(*draft.iterdir(), draft)
    draft.rename(recipe.output)
