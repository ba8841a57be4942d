"""What a step computes, and what a GPU could."""

from __future__ import annotations

import resource
from typing import Any

import torch

# The makers' figures for dense bf16, in TFLOP/s. The first whose words are in a GPU's name counts.
_PEAKS = {
    "A100": 312,
    "H100 PCIe": 756,
    "H100 NVL": 835,
    "H100": 989,
    "H200 NVL": 835,
    "H200": 989,
    "GB200": 2500,
    "B200": 2250,
    "MI250X": 191.5,  # Each of its two dies is a GPU.
    "MI300X": 1307,
    "MI325X": 1307,
    "MI350X": 2300,
    "MI355X": 2500,
}


def flops_per_token(model: Any, seq_len: int) -> int:
    """Of the forward and backward passes of a dense model, without any that is repeated."""
    table, head = model.get_input_embeddings().weight, model.get_output_embeddings()
    is_tied = head is not None and head.weight is table
    multiplied = sum(each.numel() for each in model.parameters() if is_tied or each is not table)
    layers = getattr(model.config, "num_hidden_layers", 0)
    return int(6 * multiplied + 12 * layers * table.shape[1] * seq_len)


def peak_flops(device: torch.device, half: torch.dtype | None, given: float | None) -> float | None:
    if given is None and device.type == "cuda" and half is not None:
        name = torch.cuda.get_device_name(device)
        given = next((peak for words, peak in _PEAKS.items() if words in name), None)
    return given and given * 1e12


def peak_memory(device: torch.device) -> int:
    if device.type == "cuda":
        return torch.cuda.max_memory_allocated(device)
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024
