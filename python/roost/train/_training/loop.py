"""The training loop of `roost train`. Every replica runs it, and it knows nothing of faults."""

from __future__ import annotations

import dataclasses
import importlib
import math
import os
import shutil
import tempfile
from pathlib import Path
from typing import Any

import torch
import torch._dynamo  # Otherwise an optimizer's first step would import it, after each restart.
import transformers

import roost.ft
from roost._launch.site import on_this_host
from roost._run.events import Measured
from roost._run.store import fsync
from roost.train._dataset.cache import TokenFile
from roost.train._dataset.tokenizers import load_tokenizer
from roost.train._models.build import blocks_of, flops_per_token, materialize, meta_model, shard
from roost.train._models.sources import ModelSource
from roost.train._settings import TrainSettings
from roost.train._training.batches import Batches
from roost.train._training.config import TrainerConfig
from roost.train._training.device import autocast_type, choose_device, peak_flops, peak_memory

_FINAL_LR_FRACTION = 0.1


def train(config: TrainerConfig) -> None:
    settings = config.settings
    transformers.utils.logging.disable_progress_bar()  # type: ignore[no-untyped-call]
    device, description = choose_device(settings.device, config.is_deterministic)
    print(f"pid {os.getpid()} computes on {description}")
    batches = _batches_of(config.tokens, settings, 0 if config.validation else config.held_out)
    held_out = batches
    if config.validation is not None:
        held_out = _batches_of(config.validation, settings, config.held_out)
    source = config.model
    if isinstance(source.origin, Path):
        source = dataclasses.replace(source, origin=on_this_host(source.origin))
    torch.manual_seed(settings.seed)
    model = meta_model(source).train()
    flops = flops_per_token(model, settings.seq_len)
    _apply_options(model, config)
    autocast = autocast_type(settings.dtype, device)
    data_group = shard(model, config.procs, device, autocast) if config.procs > 1 else None
    materialize(model, source, device)
    optimizer = _optimizer_for(model, config, device)
    schedule = torch.optim.lr_scheduler.LambdaLR(
        optimizer, lambda done: _lr_factor(done, config.warmup, settings.steps)
    )
    peak = peak_flops(device, autocast, settings.peak_tflops)
    tokens_in_share = settings.share_size * settings.seq_len * config.procs

    def loss_of(batch: torch.Tensor, reduction: str = "mean") -> torch.Tensor:
        batch = batch.to(device)
        with torch.autocast(
            device.type, autocast, enabled=autocast is not None, cache_enabled=False
        ):
            logits = model(input_ids=batch[:, :-1], use_cache=False).logits.float()
        targets = batch[:, 1:].flatten()
        return torch.nn.functional.cross_entropy(logits.flatten(0, 1), targets, reduction=reduction)

    def evaluate() -> float | None:
        is_wanted = settings.eval_every > 0 and config.held_out > 0
        return _held_out_loss(model, held_out, loss_of, config.procs) if is_wanted else None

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
        norm = torch.nn.utils.get_total_norm(gradients)
        if settings.clip > 0:
            torch.nn.utils.clip_grads_with_norm_(model.parameters(), settings.clip, norm)
        lr, tokens = float(schedule.get_last_lr()[0]), len(step.committed) * tokens_in_share
        optimizer.step()
        schedule.step()
        every, is_last = settings.eval_every, step.number == settings.steps
        is_due = every > 0 and (config.syncs_every_step if is_last else step.number % every == 0)
        step.log(
            grad_norm=_unsharded(norm),
            lr=lr,
            tokens=tokens,
            flops=tokens * flops,
            peak_flops=peak and peak * config.procs,
            memory=peak_memory(device),
        )
        if step.number == 1 and first_eval_loss is not None:
            step.log(first_eval_loss=first_eval_loss)
        if is_due and config.held_out:
            step.log(eval_loss=replica.once(evaluate))
    if not config.syncs_every_step:  # Only after the last sync are these the saved weights.
        replica.once(lambda: _log_last_eval_loss(replica, evaluate()))
    replica.once(lambda: _save(model, source, config))


def _log_last_eval_loss(replica: roost.ft.Replica, loss: float | None) -> None:
    """`step.log` would not do, since the last step's leader may have died."""
    if loss is not None:
        replica._session.report(Measured(replica.completed, {"eval_loss": loss}))


def _batches_of(tokens: TokenFile, settings: TrainSettings, held_out: int) -> Batches:
    tokens = dataclasses.replace(tokens, path=on_this_host(tokens.path))
    if not tokens.is_intact():
        raise OSError(f"{tokens.path} differs from the controller's; delete it, and start again")
    # A validation split may be shorter than one sequence.
    sizes = min(settings.seq_len, tokens.corpus.tokens - 1), settings.share_size
    return Batches(tokens.path, tokens.corpus.dtype, *sizes, settings.seed, held_out)


def _apply_options(model: Any, config: TrainerConfig) -> None:
    if config.settings.activation_checkpointing:
        model.gradient_checkpointing_enable({"use_reentrant": False})
    if config.settings.compile:
        # Otherwise the kernels would depend on timings, and so differ after a restart.
        options = {"deterministic": True} if config.is_deterministic else {}
        known = options.keys() & importlib.import_module("torch._inductor").list_options()
        for block in blocks_of(model) or [model]:  # All blocks share one compilation.
            block.compile(dynamic=False, options={key: options[key] for key in known})


def _optimizer_for(
    model: Any, config: TrainerConfig, device: torch.device
) -> torch.optim.Optimizer:
    matrices = [parameter for parameter in model.parameters() if parameter.dim() > 1]
    vectors = [parameter for parameter in model.parameters() if parameter.dim() <= 1]
    groups: list[dict[str, Any]] = [{"params": matrices}, {"params": vectors, "weight_decay": 0.0}]
    decay = config.settings.weight_decay
    # On a GPU, torch's default would need memory for a further copy of one moment.
    fused = device.type == "cuda" or None
    return torch.optim.AdamW(groups, config.lr, (0.9, 0.95), weight_decay=decay, fused=fused)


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


def _lr_factor(done: int, warmup: int, steps: int) -> float:
    """The rate rises linearly, and then falls along a cosine to a tenth at the last step."""
    if done < warmup:
        return (done + 1) / warmup
    fraction = min((done - warmup) / max(steps - 1 - warmup, 1), 1.0)
    return _FINAL_LR_FRACTION + (1 - _FINAL_LR_FRACTION) * (1 + math.cos(math.pi * fraction)) / 2


@torch.no_grad()
def _save(model: Any, source: ModelSource, config: TrainerConfig) -> None:
    """Writes a Hugging Face folder. All ranks of a replica call it, and rank 0 does the writing."""
    is_first = config.procs == 1 or torch.distributed.get_rank() == 0
    state, output = model.state_dict(keep_vars=True), on_this_host(config.output)
    gathered = {}
    for tensor in dict.fromkeys(state.values()):  # Tied tensors stay tied.
        whole = _unsharded(tensor)
        gathered[tensor] = whole.detach().cpu() if is_first else None
    if not is_first or output.exists():  # A replica may have written it and died before reporting.
        return
    draft = Path(tempfile.mkdtemp(dir=on_this_host(config.scratch)), "model")
    plain = meta_model(source)  # FSDP2 has changed the class of the trained model.
    plain.load_state_dict({name: gathered[each] for name, each in state.items()}, assign=True)
    plain.save_pretrained(draft, max_shard_size="1000GB")
    shutil.copymode(draft / "config.json", draft / "model.safetensors")  # Its mode was 0600.
    load_tokenizer(config.tokenizer and on_this_host(config.tokenizer)).save(draft)
    fsync(*draft.iterdir(), draft)
    draft.rename(output)


def _unsharded(tensor: Any) -> Any:
    return tensor.full_tensor() if hasattr(tensor, "full_tensor") else tensor
