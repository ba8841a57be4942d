"""What `roost train --dry-run` prints. It reads no data and no weights, and starts nothing."""

from __future__ import annotations

from collections.abc import Iterator

import torch

from roost._common.gpus import take_inventory
from roost._common.procfs import physical_memory
from roost._run.settings import JobSettings
from roost.train._dataset.cache import TokenCache
from roost.train._dataset.files import describe_splits, find_data
from roost.train._dataset.tokenizers import Tokenizer
from roost.train._models.memory import estimate_memory
from roost.train._models.sources import ModelSource
from roost.train._settings import TrainSettings

_GIB = 2**30
_TYPES = {"fp32": None, "bf16": torch.bfloat16, "fp16": torch.float16}


def describe_plan(
    settings: TrainSettings, job: JobSettings, model: ModelSource, tokenizer: Tokenizer
) -> Iterator[str]:
    gpus = take_inventory().gpus if job.is_local and settings.device != "cpu" else []
    # What a cluster has is not known here.
    has_gpus = (
        settings.device == "cuda" or bool(gpus) or (not job.is_local and settings.device == "auto")
    )
    dtype = settings.dtype.replace("auto", "bf16" if has_gpus else "fp32")
    found_data = find_data(settings.data, settings.text_field)
    sources = found_data.train
    cache = TokenCache(settings.data_cache, sources, settings.text_field, tokenizer)
    files = sum(len(source.files) for source in sources)
    sequences = settings.shares * settings.share_size * job.procs_per_replica
    total = settings.steps * sequences * settings.seq_len
    data = f"{files:,} {'file' if files == 1 else 'files'} of {cache.size / 1e6:,.1f} MB"
    if (found := cache.find()) is not None:
        data += f", {found.corpus.tokens:,} tokens: {total / found.corpus.tokens:.2f} epochs"
    start = "its own weights" if model.pretrained else "random weights"
    yield f"model:  {settings.model}, {model.parameters / 1e6:,.2f} M parameters, from {start}"
    yield f"data:   {data}"
    yield from (f"        {line}" for line in describe_splits(found_data))
    yield (
        f"steps:  {settings.steps:,}, of {sequences:,} sequences of {settings.seq_len:,} tokens; "
        f"{total:,} tokens in all"
    )
    yield f"rate:   {settings.lr:g} at its peak, after {settings.warmup:,} steps"
    yield (
        f"job:    --replicas {job.replicas} --procs-per-replica {job.procs_per_replica} --sync "
        f"{job.sync} --batch {job.batch}, in {dtype} on {'GPUs' if has_gpus else 'the CPU'}"
    )
    uses = estimate_memory(model, settings, job, _TYPES[dtype])
    needed = sum(size or 0 for size in uses.values())
    is_known = None not in uses.values()
    yield f"memory of each proc: {'about' if is_known else 'more than'} {needed / _GIB:,.2f} GiB"
    for use, size in uses.items():
        yield f"  {'unknown' if size is None else f'{size / _GIB:,.2f} GiB':>11}  {use}"
    if (uses["activations"] or 0) > needed / 2 > _GIB and not settings.activation_checkpointing:
        yield "--activation-checkpointing and a smaller --share-size would save the most."
    if gpus:
        yield f"A GPU here has {gpus[0].memory / _GIB:,.1f} GiB."
    elif job.is_local and not has_gpus:
        present = physical_memory()
        together = needed * job.replicas * job.procs_per_replica
        verdict = "That does not fit"
        if together < present:
            verdict = "That fits" if is_known else "That may fit"
        sizes = f"{together / _GIB:,.1f} GiB, and this machine has {present / _GIB:,.1f}"
        yield f"{verdict}: all need {sizes}."
