"""Tokenises a run's splits, and decides how many sequences it holds out."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from roost._common.errors import InputError
from roost.train._dataset.cache import TokenCache, TokenFile
from roost.train._dataset.files import DataFile, Dataset
from roost.train._dataset.tokenizers import Tokenizer
from roost.train._settings import TrainSettings

_DEFAULT_HELD_OUT = 64


class TokenizedDataset(NamedTuple):
    train: TokenFile
    validation: TokenFile | None
    held_out: int
    """The number of sequences that are held out: of `validation`, or without it, of `train`."""


def tokenize(dataset: Dataset, settings: TrainSettings, tokenizer: Tokenizer) -> TokenizedDataset:
    def tokens_of(files: Sequence[DataFile]) -> TokenFile:
        return TokenCache(settings.data_cache, files, settings.text_field, tokenizer).find_or_make()

    # The smaller split comes first, so that a mistake in it shows at once.
    wanted = settings.validation
    validation = tokens_of(dataset.validation) if dataset.validation and wanted != 0 else None
    train = tokens_of(dataset.train)
    if (sequences := (train.corpus.tokens - 1) // settings.seq_len) < 1:
        raise InputError(
            f"the data has {train.corpus.tokens} tokens, and one sequence needs "
            f"{settings.seq_len + 1}; give more text or a smaller --seq-len"
        )
    if validation is not None:
        if (targets := validation.corpus.tokens - 1) < 1:
            raise InputError("the validation split has less than two tokens; give --validation 0")
        held_out = min(wanted or _DEFAULT_HELD_OUT, max(targets // settings.seq_len, 1))
    else:
        held_out = min(_DEFAULT_HELD_OUT, sequences // 20) if wanted is None else wanted
        if held_out >= sequences:
            raise InputError(
                f"--validation {wanted} leaves none of the data's {sequences} sequences"
            )
    return TokenizedDataset(train, validation, held_out)
