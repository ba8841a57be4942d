"""The models of `steps.py`. Each comes with a function that gives its loss on a fixed batch."""

from __future__ import annotations

import itertools
from collections.abc import Callable
from typing import Any

import torch
from torch import nn

Workload = tuple[Any, Callable[[Any], torch.Tensor]]


def mlp(widths: list[int], rows: int) -> Workload:
    pairs = itertools.pairwise(widths)
    model = nn.Sequential(*(part for pair in pairs for part in (nn.Linear(*pair), nn.Tanh())))
    inputs = torch.randn(rows, widths[0])
    return model, lambda model: model(inputs).square().mean()


class Residual(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.norm, self.linear = nn.LayerNorm(width), nn.Linear(width, width)

    def forward(self, values: torch.Tensor) -> Any:
        return values + self.linear(self.norm(values))


def small_tensors() -> Workload:
    inputs = torch.randn(8, 64)
    return nn.Sequential(*(Residual(64) for _ in range(300))), lambda m: m(inputs).square().mean()


def from_config(task: str, kind: str, **sizes: Any) -> Any:
    import transformers

    config = transformers.AutoConfig.for_model(kind, **sizes)
    return getattr(transformers, f"AutoModelFor{task}").from_config(config).train()


def on_tokens(model: Any, length: int = 64) -> Workload:
    tokens = torch.randint(model.config.vocab_size, (1, length))
    return model, lambda model: model(input_ids=tokens, labels=tokens).loss


def on_images(model: Any, side: int) -> Workload:
    images, labels = torch.randn(4, 3, side, side), torch.arange(4) % 2
    return model, lambda model: model(pixel_values=images, labels=labels).loss


def decoder(kind: str, **sizes: Any) -> Any:
    usual = {"hidden_size": 384, "intermediate_size": 1024, "num_hidden_layers": 16}
    heads = {"num_attention_heads": 6, "num_key_value_heads": 2}
    return from_config("CausalLM", kind, vocab_size=8192, use_cache=False, **usual | heads | sizes)


class Adapted(nn.Module):
    def __init__(self, base: nn.Linear, rank: int = 8) -> None:
        super().__init__()
        self.base = base
        self.down = nn.Linear(base.in_features, rank, bias=False)
        self.up = nn.Linear(rank, base.out_features, bias=False)

    def forward(self, values: torch.Tensor) -> Any:
        return self.base(values) + self.up(self.down(values))


def lora() -> Workload:
    model = decoder("llama").requires_grad_(False)
    for module in list(model.model.layers.modules()):
        for name, child in module.named_children():
            if isinstance(child, nn.Linear):
                setattr(module, name, Adapted(child))
    return on_tokens(model)


class Experts(nn.Module):
    """Each token goes to one expert, so most have no gradient in a share."""

    def __init__(self, width: int, count: int) -> None:
        super().__init__()
        self.router = nn.Linear(width, count)
        self.experts = nn.ModuleList(
            nn.Sequential(nn.Linear(width, 2 * width), nn.GELU(), nn.Linear(2 * width, width))
            for _ in range(count)
        )

    def forward(self, tokens: torch.Tensor) -> torch.Tensor:
        weights, choices = self.router(tokens).softmax(-1).max(-1)
        for choice in choices.unique().tolist():
            rows = (choices == choice).nonzero()[:, 0]
            update = self.experts[choice](tokens[rows]) * weights[rows, None]
            tokens = tokens.index_add(0, rows, update)
        return tokens


def mixture() -> Workload:
    tokens = torch.randn(32, 128)
    return nn.Sequential(*(Experts(128, 32) for _ in range(8))), lambda m: m(tokens).square().mean()


def t5() -> Workload:
    sizes = {"d_model": 256, "d_ff": 1024, "num_heads": 4, "vocab_size": 8192}
    return on_tokens(from_config("Seq2SeqLM", "t5", decoder_start_token_id=0, **sizes))


def vit() -> Workload:
    sizes = {"hidden_size": 192, "intermediate_size": 768, "num_attention_heads": 3}
    return on_images(from_config("ImageClassification", "vit", image_size=64, **sizes), 64)


def in_bf16(workload: Workload) -> Workload:
    return workload[0].bfloat16(), workload[1]


SHAPES: dict[str, Callable[[], Workload]] = {
    "mlp": lambda: mlp([32, 64, 64, 1], 16),
    "tensors": small_tensors,
    "gpt2": lambda: on_tokens(from_config("CausalLM", "gpt2", n_layer=6, use_cache=False), 128),
    "llama": lambda: on_tokens(decoder("llama")),
    "resnet": lambda: on_images(from_config("ImageClassification", "resnet"), 64),
    "lora": lora,
    "mixture": mixture,
    "t5": t5,
    "vit": vit,
    "mobilenet": lambda: on_images(from_config("ImageClassification", "mobilenet_v2"), 64),
    "qwen-bf16": lambda: in_bf16(on_tokens(decoder("qwen2"))),
}
HAVE_UNUSED_PARAMETERS = {"mixture"}
