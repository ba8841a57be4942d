"""The built-in tokenizer of bytes and those from Hugging Face, behind one interface."""

from __future__ import annotations

import copy
import hashlib
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any, Protocol

import numpy as np
from numpy.typing import ArrayLike

from roost._common.errors import InputError, first_line

_SPECIAL_IDS = {"<|begin_of_text|>": 256, "<|end_of_text|>": 257}
_SPECIAL_TOKEN = re.compile(r"(<\|(?:begin|end)_of_text\|>)")
_READS_SPECIAL = ", with special tokens"


class Tokenizer(Protocol):
    size: int
    bos: int | None
    eos: int | None
    prefix: Sequence[int]
    """The tokens that it puts before a document."""
    reads_special: bool
    """Whether a special token that a text spells out becomes its id. See `legacy`."""

    def encode(self, texts: list[str]) -> Sequence[ArrayLike]: ...
    def save(self, folder: Path) -> None: ...
    def identity(self) -> str:
        """Returns a text that differs whenever the tokens could."""


def load_tokenizer(folder: Path | None, reads_special: bool = True) -> Tokenizer:
    """Loads the tokenizer in that folder, or for None, the one of bytes."""
    return _Bytes(reads_special) if folder is None else _Pretrained(folder, reads_special)


class _Bytes:
    """A token is a byte of UTF-8."""

    size = 258
    bos: int | None = 256
    eos: int | None = 257
    prefix: Sequence[int] = ()

    def __init__(self, reads_special: bool) -> None:
        self.reads_special = reads_special

    def encode(self, texts: list[str]) -> Sequence[ArrayLike]:
        return [self._encode(text) for text in texts]

    def _encode(self, text: str) -> ArrayLike:
        if not (self.reads_special and _SPECIAL_TOKEN.search(text)):
            return np.frombuffer(text.encode(), np.uint8)
        return np.concatenate(
            [
                [_SPECIAL_IDS[part]] if part in _SPECIAL_IDS else self._encode(part)
                for part in _SPECIAL_TOKEN.split(text)
            ]
        )

    def identity(self) -> str:
        return "bytes" + _READS_SPECIAL * self.reads_special

    def save(self, folder: Path) -> None:
        """Saves it as byte-level BPE without merges, which transformers can load."""
        import tokenizers
        from transformers import PreTrainedTokenizerFast
        from transformers.convert_slow_tokenizer import bytes_to_unicode

        vocabulary = {letter: byte for byte, letter in bytes_to_unicode().items()}  # type: ignore[no-untyped-call]
        core = tokenizers.Tokenizer(tokenizers.models.BPE(vocabulary, []))
        core.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(
            add_prefix_space=False, use_regex=False
        )
        core.decoder = tokenizers.decoders.ByteLevel()
        bos, eos = _SPECIAL_IDS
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
        self.prefix: Sequence[int] = first if first == [self.bos] != [self.eos] else ()
        # The backend is faster. It is copied, so that these settings are not saved with the model.
        self._backend = copy.deepcopy(getattr(inner, "backend_tokenizer", None))
        if self._backend is not None:
            self._backend.no_truncation()
            self._backend.no_padding()
            self._backend.encode_special_tokens = not reads_special  # True spells them out.

    def encode(self, texts: list[str]) -> Sequence[ArrayLike]:
        if self._backend is None:
            options = {"add_special_tokens": False, "verbose": False}
            options["split_special_tokens"] = not self.reads_special
            return [self._inner.encode(text, **options) for text in texts]
        return [
            each.ids for each in self._backend.encode_batch_fast(texts, add_special_tokens=False)
        ]

    def identity(self) -> str:
        inner, fast = self._inner, self._backend
        rules = repr((inner, sorted(inner.get_vocab().items()))) if fast is None else fast.to_str()
        digest = hashlib.sha256(f"{rules}{self.prefix}{self.eos}".encode()).hexdigest()
        return digest + _READS_SPECIAL * self.reads_special

    def save(self, folder: Path) -> None:
        self._inner.save_pretrained(folder)
