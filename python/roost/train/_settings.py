"""The settings of `roost train` that `roost run` does not have."""

from __future__ import annotations

from dataclasses import asdict, dataclass
from typing import Any

import click

from roost._common.options import Number, option
from roost._core import MAX_SHARES


@dataclass(frozen=True)
class TrainSettings:
    model: str = option(
        "llama3-tiny", str, "llama3-tiny, -1b or -8b, or a Hugging Face name or folder.", "NAME"
    )
    tokenizer: str | None = option(
        None,
        str,
        "bytes, or a Hugging Face name or folder.  [default: the model's, or bytes]",
        "NAME",
    )
    data: tuple[str, ...] = option(
        (),
        str,
        "Text, JSON, CSV, Parquet or Arrow: a file, folder or pattern. May repeat.  [default: "
        "Python's source]",
        "PATH",
    )
    text_field: str = option("text", str, "The key or column of a record's text.", "NAME")
    data_cache: str | None = option(
        None, str, "Where tokens are kept.  [default: ~/.cache/roost/tokens]", "DIR"
    )
    validation: int | None = option(
        None,
        Number(int, 0),
        "Sequences to hold out, of the validation split if there is one.  [default: up to 64]",
    )
    eval_every: int = option(100, Number(int, 0), "Steps between evaluations; 0 has none.")
    device: str = option(
        "auto",
        click.Choice(["auto", "cpu", "cuda"]),
        "auto takes the GPUs if there are any; cuda means AMD's too.",
    )
    dtype: str = option(
        "auto",
        click.Choice(["auto", "fp32", "bf16", "fp16"]),
        "Of the arithmetic; the weights stay fp32. auto is bf16 on a GPU that has it, else fp32.",
    )
    steps: int = option(500, Number(int, 1, 2**40), "Updates to make.")
    seed: int = option(0, Number(int, 0, 2**32 - 1), "For the first weights and the data's order.")
    shares: int = option(8, Number(int, 1, MAX_SHARES), "Pieces of a step's batch.")
    share_size: int = option(2, Number(int, 1, 2**20), "Sequences in a share, for each proc.")
    seq_len: int = option(128, Number(int, 1, 2**24), "Tokens in a sequence.")
    lr: float | None = option(
        None, Number(float, 0), "Peak learning rate.  [default: 3e-3 for llama3-tiny, else 3e-4]"
    )
    warmup: int | None = option(None, Number(int, 0), "Steps of warm-up.  [default: a tenth]")
    weight_decay: float = option(0.1, Number(float, 0), "AdamW's, on matrices only.")
    clip: float = option(1.0, Number(float, 0), "Largest gradient norm; 0 does not clip.")
    activation_checkpointing: bool = option(
        False, bool, "Compute each layer again in the backward pass, to save memory."
    )
    compile: bool = option(False, bool, "Compile each layer with torch.compile.")
    fast_kernels: bool = option(
        False,
        bool,
        "With --batch elastic, allow a GPU's nondeterministic kernels. roost verify then cannot "
        "repeat the run.",
    )
    peak_tflops: float | None = option(
        None, Number(float, 1e-6), "Of one proc's device, for MFU.  [default: by the GPU's name]"
    )

    def deciding(self) -> dict[str, Any]:
        """Returns those that a resume cannot change. The data may move: its tokens are compared."""
        free = ("data", "text_field", "data_cache", "eval_every", "peak_tflops")
        return {name: value for name, value in asdict(self).items() if name not in free}
