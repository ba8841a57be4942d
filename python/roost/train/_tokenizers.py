"""Forwards to the modules that hold these names, until their importers name those."""

from roost.train._dataset.tokenizers import Tokenizer, load_tokenizer

__all__ = ["Tokenizer", "load_tokenizer"]
