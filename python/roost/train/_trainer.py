"""The training loop of `roost train`. Every replica runs it, and it knows nothing of faults."""

from __future__ import annotations

import fcntl
import math
import os
import shutil
from pathlib import Path
from typing import Any

import torch
import torch._dynamo  # An optimizer's first step would import it, at each restart.
import transformers
from transformers import AutoConfig, AutoModelForCausalLM, LlamaConfig

import roost.ft
from roost.train._batches import Batches
from roost.train._recipe import Recipe
from roost.train._sources import ModelSource
from roost.train._tokenizers import load_tokenizer

_FINAL_LR_FRACTION = 0.1


def train(recipe: Recipe) -> None:
    settings = recipe.settings
    transformers.utils.logging.disable_progress_bar()  # type: ignore[no-untyped-call]
    torch.manual_seed(settings.seed)
    model = build_model(recipe.model).train()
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
    )
    print(f"pid {os.getpid()} has the state of step {replica.completed}")
    for step in replica.steps(settings.steps):
        for share in step.shares():
            inputs, targets = share.batch[:, :-1], share.batch[:, 1:]
            logits = model(input_ids=inputs, use_cache=False).logits
            loss = torch.nn.functional.cross_entropy(logits.flatten(0, 1), targets.flatten())
            share.backward(loss, weight=targets.numel())
        if settings.clip > 0:
            torch.nn.utils.clip_grad_norm_(model.parameters(), settings.clip)
        optimizer.step()
        schedule.step()
    _save_unless_saved(model, recipe)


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


def _save_unless_saved(model: Any, recipe: Recipe) -> None:
    """The replicas take turns, so that if the first dies while writing, the next does it."""
    with (recipe.scratch / "save.lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)  # A holder that freezes is evicted and killed.
        if recipe.output.exists():
            return
        draft = recipe.scratch / "model"
        shutil.rmtree(draft, ignore_errors=True)
        model.save_pretrained(draft, max_shard_size="1000GB")
        shutil.copymode(draft / "config.json", draft / "model.safetensors")  # Else it is 0600.
        load_tokenizer(recipe.tokenizer).save(draft)
        for path in (*draft.iterdir(), draft):
            descriptor = os.open(path, os.O_RDONLY)
            os.fsync(descriptor)
            os.close(descriptor)
        draft.rename(recipe.output)
