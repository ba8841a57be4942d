"""Finds what `--model` and `--tokenizer` name, in the controller, before any process starts."""

from __future__ import annotations

import difflib
import json
import sys
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from roost._common.errors import InputError, first_line
from roost._common.options import user_path
from roost.train._models.presets import PRESETS, count_parameters

_SMALL_FILES = ["*.json", "*.txt", "*.model", "*.jinja"]
_WEIGHTS = (".safetensors", ".bin", ".pt", ".pth", ".ckpt", ".gguf", ".h5", ".msgpack", ".onnx")
_TOKENIZER_FILES = ["tokenizer.json", "tokenizer_config.json", "tokenizer.model", "vocab.json"]


@dataclass(frozen=True)
class ModelSource:
    """How a trainer builds the model: from a preset's values, or from a Hugging Face folder."""

    origin: dict[str, Any] | Path
    pretrained: bool
    module: str
    """The Python module with the model's code, which the warm template imports."""
    parameters: int
    vocabulary: int
    longest_sequence: int | None
    can_checkpoint: bool = True


def model_folder(name: str, with_weights: bool, commit: str | None = None) -> Path | None:
    """Returns the folder that --model names, or None for a preset."""
    files = ["model*.safetensors"] if with_weights else []
    return None if name in PRESETS else _folder("--model", name, list(PRESETS), files, commit)


def tokenizer_folder(
    name: str | None, of_model: Path | None, commit: str | None = None
) -> Path | None:
    """Returns the folder of --tokenizer or of the model's own, or None for that of bytes."""
    if name is None and of_model and any((of_model / file).is_file() for file in _TOKENIZER_FILES):
        return of_model
    if name is None or name == "bytes":
        return None
    folder = _folder("--tokenizer", name, ["bytes"], [], commit)
    if not any((folder / file).is_file() for file in _TOKENIZER_FILES):
        raise InputError(f"--tokenizer {name} has no tokenizer.json or the like")
    return folder


def commit_of(name: str | None, folder: Path | None) -> str | None:
    """Returns the commit of a download. The Hugging Face cache names its folders for those."""
    return folder.name if name and folder and not user_path(name).is_dir() else None


def preset_source(name: str, vocabulary: int, bos: int | None, eos: int | None) -> ModelSource:
    values = {**PRESETS[name], "bos_token_id": bos, "eos_token_id": eos}
    values["vocab_size"] = max(values["vocab_size"], vocabulary)
    return ModelSource(
        origin=values,
        pretrained=False,
        module="transformers.models.llama.modeling_llama",
        parameters=count_parameters(values),
        vocabulary=values["vocab_size"],
        longest_sequence=values["max_position_embeddings"],
    )


def stored_tensors(folder: Path) -> dict[str, Path]:
    """Maps the name of each tensor to its file, as transformers would choose it."""
    from safetensors import SafetensorError, safe_open

    file, index = folder / "model.safetensors", folder / "model.safetensors.index.json"
    files, stored = [file] if file.is_file() else [], {}
    try:
        if not files and (file := index).is_file():
            files = sorted(
                {folder / each for each in json.loads(index.read_bytes())["weight_map"].values()}
            )
        for file in files:
            with safe_open(file, "numpy") as tensors:
                stored.update(dict.fromkeys(tensors.keys(), file))
    except (SafetensorError, OSError, ValueError, KeyError, TypeError) as error:
        raise InputError(f"cannot read {file}: {first_line(error)}") from None
    return stored


def folder_source(name: str, folder: Path, with_weights: bool) -> ModelSource:
    if not (folder / "config.json").is_file():
        raise InputError(f"--model {name} has no config.json; give a Hugging Face model folder")
    is_local = user_path(name).is_dir()
    pretrained = not (with_weights or is_local) or bool(stored_tensors(folder))
    # Only a folder of the user's own, with no weights at all, asks for random ones.
    if not pretrained and (
        not is_local or any(each.suffix in _WEIGHTS for each in folder.iterdir())
    ):
        raise InputError(
            f"--model {name} has no model.safetensors, nor an index of parts; convert its weights"
        )

    import torch
    from transformers import MODEL_FOR_MASKED_LM_MAPPING, AutoConfig, AutoModelForCausalLM

    try:
        config = AutoConfig.from_pretrained(folder, trust_remote_code=False)
        with torch.device("meta"):
            model = AutoModelForCausalLM.from_config(config)  # type: ignore[no-untyped-call]
        model.tie_weights()  # Some versions do not tie them on the meta device.
    except Exception as error:  # transformers raises many kinds.
        raise InputError(
            f"--model {name} is no causal language model: {first_line(error)}"
        ) from None
    if type(config) in MODEL_FOR_MASKED_LM_MAPPING and not getattr(model.config, "is_decoder", 0):
        raise InputError(f"--model {name} is no causal language model: it sees the tokens ahead")
    return ModelSource(
        origin=folder,
        pretrained=pretrained,
        module=type(model).__module__,
        parameters=model.num_parameters(),
        vocabulary=model.get_input_embeddings().num_embeddings,
        longest_sequence=getattr(config.get_text_config(), "max_position_embeddings", None),
        can_checkpoint=model.supports_gradient_checkpointing,
    )


def _folder(
    flag: str, name: str, built_in: Sequence[str], more_files: Sequence[str], commit: str | None
) -> Path:
    """Returns the folder of that name, or else downloads it into the Hugging Face cache."""
    path = user_path(name)
    if name and path.is_dir():
        return path.absolute()
    is_path = name.startswith((".", "/", "~")) or name.count("/") > 1 or path.exists()
    if is_path or ("/" not in name and difflib.get_close_matches(name, built_in)):
        raise InputError(
            f"{flag} {name!r} is no folder; give one, a Hugging Face name, or {', '.join(built_in)}"
        )

    from huggingface_hub import snapshot_download, utils

    if not sys.stderr.isatty():
        utils.disable_progress_bars()  # type: ignore[attr-defined]
    try:
        files = [*_SMALL_FILES, *more_files]
        return Path(
            snapshot_download(name, revision=commit, allow_patterns=files, ignore_patterns="*/*")
        )
    except Exception as error:  # Its HTTP client's errors come through as they are.
        what = f"its commit {commit}, which the run began with" if commit else "it"
        raise InputError(
            f"{flag} {name!r} is no folder, and Hugging Face did not give {what}: {_reason(error)}"
        ) from None


def _reason(error: Exception) -> str:
    """Keeps the whole message, since the Hub's own reason is at its end, or only in its cause."""
    from huggingface_hub.errors import GatedRepoError, HfHubHTTPError

    reason = str(error) or repr(error)
    if isinstance(cause := error.__cause__, HfHubHTTPError) and str(cause) not in reason:
        reason += f" {cause}"
    if isinstance(error, GatedRepoError):
        reason += " Ask for access on the model's page, and set HF_TOKEN or run `hf auth login`."
    return " ".join(reason.split())
