"""`roost train`, in the controller: checks all that it was given, then runs the job."""

from __future__ import annotations

import contextlib
import functools
import hashlib
import os
import shutil
import tempfile
from collections.abc import Callable, Iterator, Mapping
from dataclasses import asdict, replace
from pathlib import Path
from typing import IO, Any

from roost._gpus import platform_of_torch, take_inventory
from roost._launch.display import say
from roost._launch.endings import JobFailed
from roost._launch.launch import run_job
from roost._launch.options import InputError
from roost._launch.plan import Program
from roost._launch.remote_control import clear_if_dead
from roost._launch.run_folder import RunFolder
from roost._launch.settings import JobSettings
from roost._launch.torchrun import torch_modules
from roost._launch.verify import Verification
from roost.train._corpus import write_tokens
from roost.train._recipe import Recipe
from roost.train._settings import TrainSettings
from roost.train._sources import (
    ModelSource,
    folder_source,
    model_folder,
    preset_source,
    tokenizer_folder,
)
from roost.train._tokenizers import Tokenizer, load_tokenizer

# In fp32: the weights, AdamW's two moments, a gradient, a partial sum and the agreed sum.
_LEAST_BYTES_PER_PARAMETER = 24


def run_training(settings: TrainSettings, job: JobSettings) -> None:
    if job.replicas > settings.shares:
        raise InputError(
            f"--replicas {job.replicas} is more than --shares {settings.shares}; "
            "each replica needs a share"
        )
    if any((drill.step or 0) > settings.steps for drill in job.drills()):
        raise InputError(f"--inject names a step after the last one, {settings.steps}")
    warmup = settings.steps // 10 if settings.warmup is None else settings.warmup
    if warmup > settings.steps:
        raise InputError(f"--warmup {warmup} is more than --steps {settings.steps}")
    usual_lr = 3e-3 if settings.model == "llama3-tiny" else 3e-4
    settings = replace(settings, lr=usual_lr if settings.lr is None else settings.lr, warmup=warmup)
    if settings.device != "cpu" and job.is_local:
        _check_gpus(settings.device)
    sync = job.sync or "step"
    job = replace(job, sync=sync, batch=job.batch or ("exact" if sync == "step" else "elastic"))
    folder = RunFolder(job.folder_name())
    clear_if_dead(folder)
    earlier = folder.earlier_run({**asdict(settings), **job.deciding()})

    with _prepared(settings, job, folder) as (program, facts, prepare):
        if earlier is not None:
            folder.compare(earlier.started, facts)
        if earlier is not None and earlier.finished:
            say(f"This run has finished already.\n{_describe(folder, _hash_weights(folder))}")
            return
        summary, results = run_job(
            job,
            program,
            folder,
            earlier,
            recorded={**asdict(settings), **facts},
            total_steps=settings.steps,
            prepare=prepare,
            results=functools.partial(_hash_weights, folder),
        )
    say(f"{summary}\n{_describe(folder, results)}")


def verify_training(verification: Verification, settings: TrainSettings) -> None:
    saved = verification.finished.get("weights_sha256")
    if saved and _hash_weights(verification.original)["weights_sha256"] != saved:
        raise JobFailed(f"{verification.original.model} is not the model that the run saved.")
    with _prepared(settings, verification.job, verification.scratch) as (program, facts, prepare):
        if facts["data_sha256"] != verification.started.get("data_sha256"):
            raise InputError("the data or the tokenizer has changed since the run")
        verification.run(program, prepare)


@contextlib.contextmanager
def _prepared(
    settings: TrainSettings, job: JobSettings, folder: RunFolder
) -> Iterator[tuple[Program, dict[str, Any], Callable[[], None]]]:
    """Gives the program, facts to record, and what to do once the folder is claimed."""
    origin = model_folder(settings.model)
    tokenizer_origin = tokenizer_folder(settings.tokenizer, origin)
    tokenizer = load_tokenizer(tokenizer_origin)
    model = _checked_model(settings, job, origin, tokenizer)
    with _nameless_file(folder) as tokens:
        corpus = write_tokens(settings.data, tokenizer, tokens)
        if corpus.tokens <= settings.seq_len:
            raise InputError(
                f"the data has {corpus.tokens} tokens, and one sequence needs "
                f"{settings.seq_len + 1}; give more text or a smaller --seq-len"
            )
        recipe = Recipe(
            settings=settings,
            procs=job.procs_per_replica,
            deterministic=job.sync in (None, "step"),
            lr=settings.lr or 0.0,
            warmup=settings.warmup or 0,
            model=model,
            tokenizer=tokenizer_origin,
            tokens=folder.work / "tokens",
            token_dtype=corpus.dtype,
            scratch=folder.work,
            output=folder.model,
        )

        def prepare() -> None:
            if empty := corpus.empty_files:
                say(f"Empty files left out: {len(empty)}, such as {empty[0]}")
            say(
                f"Training {settings.model} ({model.parameters / 1e6:,.2f} M parameters) on "
                f"{corpus.tokens:,} tokens, in {folder.path}"
            )
            tokens.seek(0)
            with recipe.tokens.open("wb") as copy:
                shutil.copyfileobj(tokens, copy)
            tokens.close()

        preload = (*torch_modules(job), "roost.train._trainer", model.module)
        meets = job.procs_per_replica > 1
        program = Program(
            recipe.train,
            preload,
            quiet=True,
            meets=meets,
            inputs=recipe.inputs(),
            may_use_gpus=settings.device != "cpu",
        )
        yield program, {"parameters": model.parameters, "data_sha256": corpus.sha256}, prepare


def _checked_model(
    settings: TrainSettings, job: JobSettings, origin: Path | None, tokenizer: Tokenizer
) -> ModelSource:
    if origin is None:
        model = preset_source(settings.model, tokenizer.size, tokenizer.bos, tokenizer.eos)
    else:
        model = folder_source(settings.model, origin)
    if tokenizer.size > model.vocabulary:
        raise InputError(
            f"the tokenizer has {tokenizer.size} tokens and the model only {model.vocabulary}; "
            "give the model's own --tokenizer"
        )
    if model.longest_sequence is not None and settings.seq_len > model.longest_sequence:
        raise InputError(
            f"--seq-len {settings.seq_len} is more than the model's {model.longest_sequence}"
        )
    needed = job.replicas * model.parameters * _LEAST_BYTES_PER_PARAMETER
    present = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    if job.is_local and needed > present and not _has_gpus(settings):
        raise InputError(
            f"{settings.model} with --replicas {job.replicas} needs at least {needed / 2**30:.0f} "
            f"GiB, and this machine has {present / 2**30:.0f}; "
            "use fewer replicas or a smaller model"
        )
    return model


def _check_gpus(wish: str) -> None:
    if not (found := take_inventory()).gpus:
        if wish == "cuda":
            raise InputError(f"--device cuda needs a GPU: {found.why_none}")
    elif wish == "auto" and platform_of_torch() != found.platform:
        say(f"This torch is not built for {found.release}, so the GPUs stay unused.")


def _has_gpus(settings: TrainSettings) -> bool:
    return settings.device != "cpu" and bool(take_inventory().gpus)


def _nameless_file(folder: RunFolder) -> IO[bytes]:
    """On the run folder's disk, but leaving no trace there if the input turns out to be bad."""
    try:
        return tempfile.TemporaryFile(dir=folder.nearest_existing())
    except OSError as error:
        raise InputError(
            f"cannot write to the run folder {folder.path}: {error.strerror}"
        ) from None


def _hash_weights(folder: RunFolder) -> dict[str, str]:
    digest = hashlib.sha256()
    with (folder.model / "model.safetensors").open("rb") as weights:
        while block := weights.read(1 << 20):
            digest.update(block)
    return {"weights_sha256": digest.hexdigest()}


def _describe(folder: RunFolder, results: Mapping[str, Any]) -> str:
    return f"Weights: sha256 {results['weights_sha256']}\nModel: {folder.path / 'model'}"
