"""The built-in sizes of Llama 3, as arguments of transformers' LlamaConfig."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any


def _llama3(
    width: int, layers: int, heads: tuple[int, int], ffn: int, vocab: int, tied: bool, rope: float
) -> dict[str, Any]:
    return {
        "hidden_size": width,
        "num_hidden_layers": layers,
        "num_attention_heads": heads[0],
        "num_key_value_heads": heads[1],
        "intermediate_size": ffn,
        "vocab_size": vocab,
        "tie_word_embeddings": tied,
        "rms_norm_eps": 1e-5,
        "max_position_embeddings": 131_072,
        "rope_parameters": {
            "rope_type": "llama3",
            "rope_theta": 500_000.0,
            "factor": rope,
            "low_freq_factor": 1.0,
            "high_freq_factor": 4.0,
            "original_max_position_embeddings": 8192,
        },
    }


# A vocabulary grows to the tokenizer's if that is larger.
PRESETS = {
    "llama3-tiny": _llama3(128, 2, (4, 2), 384, vocab=0, tied=False, rope=8.0),
    "llama3-1b": _llama3(2048, 16, (32, 8), 8192, vocab=128_256, tied=True, rope=32.0),
    "llama3-8b": _llama3(4096, 32, (32, 8), 14336, vocab=128_256, tied=False, rope=8.0),
}


def count_parameters(values: Mapping[str, Any]) -> int:
    """Counts them without building the model, so that the controller need not import torch."""
    width = values["hidden_size"]
    key_width = width // values["num_attention_heads"] * values["num_key_value_heads"]
    layer = width * (2 * width + 2 * key_width + 3 * values["intermediate_size"] + 2)
    embeddings = values["vocab_size"] * width * (1 if values["tie_word_embeddings"] else 2)
    return int(values["num_hidden_layers"] * layer + embeddings + width)
