"""Writes the trained model as a Hugging Face folder."""

from __future__ import annotations

import shutil
import tempfile
from pathlib import Path
from typing import Any

import torch

from roost._run.run_folder import flush
from roost.train._model import hollow_model
from roost.train._recipe import Recipe
from roost.train._tokenizers import load_tokenizer


@torch.no_grad()
def save(model: Any, recipe: Recipe) -> None:
    """On all ranks of a replica. Only the first holds the whole."""
    is_first = recipe.procs == 1 or torch.distributed.get_rank() == 0
    state = model.state_dict(keep_vars=True)
    wholes = {}
    for tensor in dict.fromkeys(state.values()):  # Tied ones stay so.
        whole = tensor.full_tensor() if hasattr(tensor, "full_tensor") else tensor
        wholes[tensor] = whole.detach().cpu() if is_first else None
    if not is_first or recipe.output.exists():  # Its writer may have died before it could say so.
        return
    draft = Path(tempfile.mkdtemp(dir=recipe.scratch), "model")
    plain = hollow_model(recipe.model)  # FSDP2 has changed the other's class.
    plain.load_state_dict({name: wholes[each] for name, each in state.items()}, assign=True)
    plain.save_pretrained(draft, max_shard_size="1000GB")
    shutil.copymode(draft / "config.json", draft / "model.safetensors")  # Else it is 0600.
    load_tokenizer(recipe.tokenizer).save(draft)
    flush(*draft.iterdir(), draft)
    draft.rename(recipe.output)
