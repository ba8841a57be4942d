"""What `roost train` trains. Each of these decides the final weights."""

from __future__ import annotations

from dataclasses import dataclass

import click

from roost._core import MAX_SHARES
from roost._launch.options import Number, option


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
        (), str, "A text file or a folder of them. May repeat.  [default: Python's source]", "PATH"
    )
    device: str = option(
        "auto", click.Choice(["auto", "cpu", "cuda"]), "cuda is AMD's GPUs too.  [auto: if any]"
    )
    dtype: str = option(
        "auto",
        click.Choice(["auto", "fp32", "bf16", "fp16"]),
        "Of the arithmetic; the weights are fp32.  [auto: bf16 on a GPU, else fp32]",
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
