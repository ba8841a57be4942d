"""`roost train`, in the controller: checks all that it was given, then runs the job."""

from __future__ import annotations

import sys
from collections.abc import Mapping
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any, NamedTuple

from roost._common.errors import InputError
from roost._common.gpus import platform_of_torch, take_inventory
from roost._common.output import say
from roost._common.printable import printable
from roost._common.procfs import physical_memory
from roost._launch.launcher import JobFailed, Launcher, Program, show_dry_run
from roost._launch.verify import Verification
from roost._run.run_folder import RunFolder
from roost._run.settings import JobSettings
from roost.train._dataset.files import describe_splits
from roost.train._dataset.legacy import DataRules
from roost.train._dataset.prepare import tokenize
from roost.train._dataset.tokenizers import Tokenizer, load_tokenizer
from roost.train._models.sources import (
    ModelSource,
    commit_of,
    folder_source,
    model_folder,
    preset_source,
    tokenizer_folder,
)
from roost.train._settings import TrainSettings
from roost.train._training.config import TrainerConfig

# In fp32: the weights, AdamW's two moments, a gradient, a partial sum and the agreed sum.
_LEAST_BYTES_PER_PARAMETER = 24


class _Prepared(NamedTuple):
    program: Program
    facts: dict[str, Any]
    """For the `run_started` event."""
    announcement: list[str]


def _resolved(settings: TrainSettings, job: JobSettings) -> tuple[TrainSettings, JobSettings]:
    if job.replicas > settings.shares:
        raise InputError(
            f"--replicas {job.replicas} is more than --shares {settings.shares}; "
            "each replica needs a share"
        )
    if any((drill.step or 0) > settings.steps for drill in job.drills):
        raise InputError(f"--inject names a step after the last one, {settings.steps}")
    warmup = settings.steps // 10 if settings.warmup is None else settings.warmup
    if warmup > settings.steps:
        raise InputError(f"--warmup {warmup} is more than --steps {settings.steps}")
    usual_lr = 3e-3 if settings.model == "llama3-tiny" else 3e-4
    settings = replace(settings, lr=usual_lr if settings.lr is None else settings.lr, warmup=warmup)
    sync = job.sync or "step"
    batch = job.batch or ("exact" if sync == "step" else "elastic")
    if settings.fast_kernels and batch == "exact":
        raise InputError("--fast-kernels gives up exact bits, and so needs --batch elastic")
    return settings, replace(job, sync=sync, batch=batch)


def plan_training(settings: TrainSettings, job: JobSettings) -> None:
    from roost.train._dry_run import describe_plan  # It imports torch.

    settings, job = _resolved(settings, job)
    model, tokenizer, _ = _model_and_tokenizer(settings, None, with_weights=False)
    plan = "\n".join(describe_plan(settings, job, model, tokenizer))
    if job.is_local:
        say(plan)
    else:  # What is to be submitted stays alone on the standard output.
        print(printable(plan), file=sys.stderr)
        show_dry_run(job)


def run_training(settings: TrainSettings, job: JobSettings) -> None:
    settings, job = _resolved(settings, job)
    if settings.device != "cpu" and job.is_local:
        _check_gpus(settings.device)
    launcher = Launcher(job, settings.deciding())
    folder, started = launcher.folder, launcher.earlier.started if launcher.earlier else None
    program, facts, announcement = _prepare(settings, launcher, started)
    if started is not None:
        _check_same_inputs(folder, started, facts)
    if launcher.has_finished:
        say(f"This run has finished already.\n{_describe(folder, folder.weights_sha256())}")
        return
    summary = launcher.run(program, {**asdict(settings), **facts}, announcement=announcement)
    say(f"{summary}\n{_describe(folder, summary.weights_sha256)}")


def verify_training(verification: Verification, settings: TrainSettings) -> None:
    if settings.fast_kernels:
        raise InputError("the run had --fast-kernels, so its bits cannot be computed again")
    saved = verification.finished.get("weights_sha256")
    if saved and verification.original.weights_sha256() != saved:
        raise JobFailed(f"{verification.original.model} is not the model that the run saved.")
    started = verification.started
    program, facts, announcement = _prepare(settings, verification.launcher, started)
    if any(facts[key] != started.get(key) for key in ("data_sha256", "validation_sha256")):
        raise InputError("the data or the tokenizer has changed since the run")
    verification.run(program, announcement)


def _check_same_inputs(
    folder: RunFolder, started: Mapping[str, Any], facts: Mapping[str, Any]
) -> None:
    if facts["validation_sha256"] != started.get("validation_sha256"):
        raise InputError(
            f"{folder.path} holds a run whose validation split has since been changed, added or "
            "removed; restore the data, or give --out a new folder"
        )
    # Versions of transformers count tied parameters differently, and a checkpoint checks them all.
    folder.compare(started, {k: v for k, v in facts.items() if k in started and k != "parameters"})


def _prepare(
    settings: TrainSettings, launcher: Launcher, started: Mapping[str, Any] | None
) -> _Prepared:
    """`started` is the first event of the run that is resumed or verified."""
    job, folder, rules = launcher.settings, launcher.folder, DataRules(started)
    model, tokenizer, tokenizer_origin = _model_and_tokenizer(settings, started, with_weights=True)
    _check_memory(settings, job, model)
    data = rules.find_data(settings.data, settings.text_field)
    tokens = tokenize(data, settings, tokenizer)
    corpus = tokens.train.corpus
    config = TrainerConfig(
        settings=settings,
        procs=job.procs_per_replica,
        syncs_every_step=job.sync in (None, "step"),
        lr=settings.lr or 0.0,
        warmup=settings.warmup or 0,
        model=model,
        tokenizer=tokenizer_origin,
        tokens=tokens.train,
        validation=tokens.validation,
        held_out=tokens.held_out,
        scratch=folder.work,
        output=folder.model,
    )
    program = Program(
        "roost.train._training.loop:train",
        (config,),
        preload=(model.module,),
        quiet=True,
        total_steps=settings.steps,
        weight_unit="tokens",
        saves_model=True,
        uses_process_group=job.procs_per_replica > 1,
        inputs=config.inputs(),
        may_use_gpus=settings.device != "cpu",
    )
    lines = list(describe_splits(data))
    if corpus.empty and settings.data:
        lines += [
            f"Empty files and records left out: {corpus.empty:,}, such as {corpus.first_empty}"
        ]
    lines.append(
        f"Training {settings.model} ({model.parameters:,} parameters, from "
        f"{'its own' if model.pretrained else 'random'} weights) on {corpus.tokens:,} tokens "
        f"of {corpus.documents:,} document{'s' * (corpus.documents > 1)}, in {folder.path}"
    )
    model_origin = model.origin if isinstance(model.origin, Path) else None
    facts = {
        "parameters": model.parameters,
        "model_commit": commit_of(settings.model, model_origin),
        "tokenizer_commit": commit_of(settings.tokenizer, tokenizer_origin),
        "data_rules": rules.version,
        "data_sha256": corpus.sha256,
        "validation_sha256": tokens.validation and tokens.validation.corpus.sha256,
    }
    return _Prepared(program, facts, lines)


def _model_and_tokenizer(
    settings: TrainSettings, started: Mapping[str, Any] | None, with_weights: bool
) -> tuple[ModelSource, Tokenizer, Path | None]:
    recorded = started or {}
    origin = model_folder(settings.model, with_weights, recorded.get("model_commit"))
    tokenizer_origin = tokenizer_folder(
        settings.tokenizer, origin, recorded.get("tokenizer_commit")
    )
    tokenizer = load_tokenizer(tokenizer_origin, DataRules(started).reads_special)
    if origin is None:
        model = preset_source(settings.model, tokenizer.size, tokenizer.bos, tokenizer.eos)
    else:
        model = folder_source(settings.model, origin, with_weights)
    if tokenizer.size > model.vocabulary:
        raise InputError(
            f"the tokenizer has {tokenizer.size} tokens and the model only {model.vocabulary}; "
            "give the model's own --tokenizer"
        )
    if model.longest_sequence is not None and settings.seq_len > model.longest_sequence:
        raise InputError(
            f"--seq-len {settings.seq_len} is more than the model's {model.longest_sequence}"
        )
    if settings.activation_checkpointing and not model.can_checkpoint:
        raise InputError(f"--model {settings.model} cannot do --activation-checkpointing")
    return model, tokenizer, tokenizer_origin


def _check_memory(settings: TrainSettings, job: JobSettings, model: ModelSource) -> None:
    needed = job.replicas * model.parameters * _LEAST_BYTES_PER_PARAMETER
    present = physical_memory()
    if job.is_local and needed > present and not _has_gpus(settings):
        raise InputError(
            f"{settings.model} with --replicas {job.replicas} needs at least {needed / 2**30:.0f} "
            f"GiB, and this machine has {present / 2**30:.0f}; "
            "use fewer replicas or a smaller model, and see --dry-run"
        )


def _check_gpus(wish: str) -> None:
    found = take_inventory()
    if (why := found.why_unusable(platform_of_torch())) is not None:
        raise InputError(f"{why}; to do without GPUs, give --device cpu")
    if wish == "cuda" and not found.gpus:
        raise InputError(f"--device cuda needs a GPU: {found.why_none}")


def _has_gpus(settings: TrainSettings) -> bool:
    return settings.device != "cpu" and bool(take_inventory().gpus)


def _describe(folder: RunFolder, weights_sha256: str | None) -> str:
    losses: dict[str, float] = {}
    for event in folder.read_events():
        if event.get("event") == "metrics" and isinstance(values := event.get("values"), dict):
            losses |= {k: v for k, v in values.items() if k.endswith("eval_loss") and v is not None}
    first, last = losses.get("first_eval_loss"), losses.get("eval_loss")
    before = "" if first is None else f", from {first:.4f} before training"
    held_out = "" if last is None else f"Held-out loss: {last:.4f}{before}.\n"
    return f"{held_out}Weights: sha256 {weights_sha256}\nModel: {folder.path / 'model'}"
