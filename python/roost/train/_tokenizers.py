"""Turns text into tokens, and saves the tokenizer beside the model."""

from __future__ import annotations

import copy
import hashlib
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any, Protocol

import numpy as np
from numpy.typing import ArrayLike

from roost._common.options import InputError
from roost.train._sources import first_line

_IDS_OF_BYTES = {"<|begin_of_text|>": 256, "<|end_of_text|>": 257}
_SPECIAL_OF_BYTES = re.compile(r"(<\|(?:begin|end)_of_text\|>)")
_READS_SPECIAL = ", with special tokens"


class Tokenizer(Protocol):
    size: int
    bos: int | None
    eos: int | None
    opening: Sequence[int]
    """What it puts before a document."""
    reads_special: bool
    """Whether a special token that a text spells out becomes its id."""

    def encode(self, texts: list[str]) -> Sequence[ArrayLike]: ...
    def identity(self) -> str: ...
    def save(self, folder: Path) -> None: ...


def load_tokenizer(folder: Path | None, reads_special: bool = True) -> Tokenizer:
    return _Bytes(reads_special) if folder is None else _Pretrained(folder, reads_special)


class _Bytes:
    """A token is a byte of UTF-8."""

    size = 258
    bos: int | None = 256
    eos: int | None = 257

    opening: Sequence[int] = ()

    def __init__(self, reads_special: bool) -> None:
        self.reads_special = reads_special

    def encode(self, texts: list[str]) -> Sequence[ArrayLike]:
        return [self._encode(text) for text in texts]

    def _encode(self, text: str) -> ArrayLike:
        if not (self.reads_special and _SPECIAL_OF_BYTES.search(text)):
            return np.frombuffer(text.encode(), np.uint8)
        return np.concatenate(
            [
                [_IDS_OF_BYTES[part]] if part in _IDS_OF_BYTES else self._encode(part)
                for part in _SPECIAL_OF_BYTES.split(text)
            ]
        )

    def identity(self) -> str:
        return "bytes" + _READS_SPECIAL * self.reads_special

    def save(self, folder: Path) -> None:
        """As byte-level BPE without merges, which transformers can load."""
        import tokenizers
        from transformers import PreTrainedTokenizerFast

        # That format spells a byte as itself if it is visible, and else as the next from U+0100.
        visible = {*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)}
        stand_ins = iter(range(0x100, 0x200))
        vocabulary = {chr(b if b in visible else next(stand_ins)): b for b in range(256)}
        core = tokenizers.Tokenizer(tokenizers.models.BPE(vocabulary, []))
        core.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(
            add_prefix_space=False, use_regex=False
        )
        core.decoder = tokenizers.decoders.ByteLevel()
        bos, eos = _IDS_OF_BYTES
        core.add_special_tokens([bos, eos])
        wrapped = PreTrainedTokenizerFast(  # type: ignore[no-untyped-call]
            tokenizer_object=core,
            bos_token=bos,
            eos_token=eos,
            model_input_names=["input_ids", "attention_mask"],
        )
        wrapped.save_pretrained(folder)


class _Pretrained:
    def __init__(self, folder: Path, reads_special: bool) -> None:
        from transformers import AutoTokenizer

        try:
            self._inner: Any = AutoTokenizer.from_pretrained(folder, trust_remote_code=False)
        except Exception as error:  # transformers raises many kinds.
            raise InputError(
                f"cannot load the tokenizer in {folder}: {first_line(error)}"
            ) from None
        inner, self.reads_special = self._inner, reads_special
        self.size = max(inner.get_vocab().values()) + 1
        self.bos: int | None = inner.bos_token_id
        self.eos: int | None = inner.sep_token_id if inner.eos_token is None else inner.eos_token_id
        first = inner("a")["input_ids"][:1]
        self.opening: Sequence[int] = first if first == [self.bos] != [self.eos] else ()
        self._core = copy.deepcopy(getattr(inner, "backend_tokenizer", None))
        if self._core is not None:
            self._core.no_truncation()
            self._core.no_padding()
            self._core.encode_special_tokens = not reads_special  # True spells them out.

    def encode(self, texts: list[str]) -> Sequence[ArrayLike]:
        if self._core is None:
            options = {"add_special_tokens": False, "verbose": False}
            options["split_special_tokens"] = not self.reads_special
            return [self._inner.encode(text, **options) for text in texts]
        return [each.ids for each in self._core.encode_batch_fast(texts, add_special_tokens=False)]

    def identity(self) -> str:
        inner, core = self._inner, self._core
        rules = repr((inner, sorted(inner.get_vocab().items()))) if core is None else core.to_str()
        digest = hashlib.sha256(f"{rules}{self.opening}{self.eos}".encode()).hexdigest()
        return digest + _READS_SPECIAL * self.reads_special

    def save(self, folder: Path) -> None:
        self._inner.save_pretrained(folder)
