"""Forwards to the modules that hold these names, until their importers name those."""

from roost.train._models.sources import (
    ModelSource,
    commit_of,
    folder_source,
    model_folder,
    preset_source,
    tokenizer_folder,
)

__all__ = [
    "ModelSource",
    "commit_of",
    "folder_source",
    "model_folder",
    "preset_source",
    "tokenizer_folder",
]
