"""The training loop of `roost train`. Every replica runs it, and it knows nothing of faults."""

from __future__ import annotations

import importlib
import math
import os
from typing import Any

import torch
import torch._dynamo  # An optimizer's first step would import it, at each restart.
import transformers

import roost.ft
from roost._launch.staging.fingerprints import sampled_digest
from roost._run.events import Measured
from roost.train._batches import Batches
from roost.train._cache import Tokens
from roost.train._costs import flops_per_token, peak_flops, peak_memory
from roost.train._device import choose_device, half_type
from roost.train._model import blocks_of, fill, hollow_model, shard
from roost.train._recipe import Recipe
from roost.train._saving import save
from roost.train._settings import TrainSettings

_FINAL_LR_FRACTION = 0.1


def train(recipe: Recipe) -> None:
    settings = recipe.settings
    transformers.utils.logging.disable_progress_bar()  # type: ignore[no-untyped-call]
    device, description = choose_device(settings.device, recipe.syncs_every_step)
    print(f"pid {os.getpid()} computes on {description}")
    batches, held_out = _batches_for(recipe)
    torch.manual_seed(settings.seed)
    model = hollow_model(recipe.model).train()
    flops = flops_per_token(model, settings.seq_len)
    _apply_options(model, recipe)
    half = half_type(settings.dtype, device)
    data_group = shard(model, recipe.procs, device, half) if recipe.procs > 1 else None
    fill(model, recipe.model, device)
    optimizer = _optimizer_for(model, recipe, device)
    schedule = torch.optim.lr_scheduler.LambdaLR(
        optimizer, lambda done: lr_factor(done, recipe.warmup, settings.steps)
    )
    peak = peak_flops(device, half, settings.peak_tflops)
    tokens_in_share = settings.share_size * settings.seq_len * recipe.procs

    def loss_of(batch: torch.Tensor, reduction: str = "mean") -> torch.Tensor:
        batch = batch.to(device)
        with torch.autocast(device.type, half, enabled=half is not None, cache_enabled=False):
            logits = model(input_ids=batch[:, :-1], use_cache=False).logits.float()
        targets = batch[:, 1:].flatten()
        return torch.nn.functional.cross_entropy(logits.flatten(0, 1), targets, reduction=reduction)

    def evaluate() -> float | None:
        is_wanted = settings.eval_every > 0 and recipe.held_out > 0
        return _held_out_loss(model, held_out, loss_of, recipe.procs) if is_wanted else None

    replica = roost.ft.Replica(
        model,
        {"optimizer": optimizer, "schedule": schedule},
        shares=settings.shares,
        data=batches,
        seed=settings.seed,
        data_group=data_group,
        scale_loss=settings.dtype == "fp16",
        warm_up=loss_of if settings.compile or device.type == "cuda" else None,
    )
    print(f"pid {os.getpid()} has the state of step {replica.completed}")
    first_eval_loss = replica.once(evaluate)
    for step in replica.steps(settings.steps):
        for share in step.shares():
            share.backward(loss_of(share.batch), weight=share.batch[:, 1:].numel())
        gradients = [each.grad for each in model.parameters() if each.grad is not None]
        norm: Any = torch.nn.utils.get_total_norm(gradients)
        if settings.clip > 0:
            torch.nn.utils.clip_grads_with_norm_(model.parameters(), settings.clip, norm)
        lr, tokens = float(schedule.get_last_lr()[0]), len(step.committed) * tokens_in_share
        optimizer.step()
        schedule.step()
        every, is_last = settings.eval_every, step.number == settings.steps
        is_due = every > 0 and (recipe.syncs_every_step if is_last else step.number % every == 0)
        step.log(
            grad_norm=norm.full_tensor() if hasattr(norm, "full_tensor") else norm,
            lr=lr,
            tokens=tokens,
            flops=tokens * flops,
            peak_flops=peak and peak * recipe.procs,
            memory=peak_memory(device),
        )
        if step.number == 1 and first_eval_loss is not None:
            step.log(first_eval_loss=first_eval_loss)
        if is_due and recipe.held_out:
            step.log(eval_loss=replica.once(evaluate))
    if not recipe.syncs_every_step:  # Only now are a replica's weights those that get saved.
        replica.once(lambda: _log_last_eval_loss(replica, evaluate()))
    replica.once(lambda: save(model, recipe))


def _log_last_eval_loss(replica: roost.ft.Replica, loss: float | None) -> None:
    """Not by `step.log`, since the last step's leader may be dead by now."""
    if loss is not None:
        replica._session.report(Measured(replica.completed, {"eval_loss": loss}))


def _batches_for(recipe: Recipe) -> tuple[Batches, Batches]:
    """Those to train on, and those that have the held-out sequences."""
    if recipe.validation is None:
        both = _batches_of(recipe.tokens, recipe.settings, recipe.held_out)
        return both, both
    return (
        _batches_of(recipe.tokens, recipe.settings, 0),
        _batches_of(recipe.validation, recipe.settings, recipe.held_out),
    )


def _batches_of(tokens: Tokens, settings: TrainSettings, held_out: int) -> Batches:
    if sampled_digest(tokens.path) != tokens.sample:
        raise OSError(f"{tokens.path} differs from the controller's; delete it, and start again")
    # A validation split may be shorter than one sequence.
    sizes = min(settings.seq_len, tokens.corpus.tokens - 1), settings.share_size
    return Batches(tokens.path, tokens.corpus.dtype, *sizes, settings.seed, held_out)


def _apply_options(model: Any, recipe: Recipe) -> None:
    if recipe.settings.activation_checkpointing:
        model.gradient_checkpointing_enable({"use_reentrant": False})
    if recipe.settings.compile:
        # Else the kernels would depend on timings, and so differ after a restart.
        options = {"deterministic": True} if recipe.syncs_every_step else {}
        known = options.keys() & importlib.import_module("torch._inductor").list_options()
        for block in blocks_of(model) or [model]:  # All blocks share one compilation.
            block.compile(dynamic=False, options={key: options[key] for key in known})


def _optimizer_for(model: Any, recipe: Recipe, device: torch.device) -> torch.optim.Optimizer:
    matrices = [parameter for parameter in model.parameters() if parameter.dim() > 1]
    vectors = [parameter for parameter in model.parameters() if parameter.dim() <= 1]
    groups: list[dict[str, Any]] = [{"params": matrices}, {"params": vectors, "weight_decay": 0.0}]
    decay = recipe.settings.weight_decay
    # Torch's default on a GPU makes a further copy of a moment. On the CPU it makes none.
    fused = device.type == "cuda" or None
    return torch.optim.AdamW(groups, recipe.lr, (0.9, 0.95), weight_decay=decay, fused=fused)


@torch.no_grad()
def _held_out_loss(model: Any, batches: Batches, loss_of: Any, procs: int) -> float:
    rank = torch.distributed.get_rank() if procs > 1 else 0
    model.eval()
    with torch.compiler.set_stance("force_eager"):
        sums = [
            loss_of(batch, "none").view(len(batch), -1)[:counted].sum()
            for batch, counted in batches.validation(rank, procs)
        ]
    total = torch.stack(sums).sum()
    if procs > 1:
        torch.distributed.all_reduce(total)
        model.reshard()  # Without a backward pass, FSDP2 leaves the outermost parameters whole.
    return float(total) / (batches.held_out * batches.seq_len)


def lr_factor(done: int, warmup: int, steps: int) -> float:
    """A linear rise, then half a cosine down to a tenth at the last step."""
    if done < warmup:
        return (done + 1) / warmup
    fraction = min((done - warmup) / max(steps - 1 - warmup, 1), 1.0)
    return _FINAL_LR_FRACTION + (1 - _FINAL_LR_FRACTION) * (1 + math.cos(math.pi * fraction)) / 2
